"""Pretrains a small GPT on a text's bytes: halayrun -np 2 python pretrain_gpt.py book.txt

SIGTERM saves and stops the run, and the same command resumes it, on any number of ranks. To see the
curves: tensorboard --logdir run. Needs torch, tensorboard and tqdm.
"""

from __future__ import annotations

import argparse
import atexit
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import halay.torch as hvd

CONTEXT, WIDTH, PAD = 128, 128, 256


class GPT(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(PAD + 1, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout, "gelu", 1e-5, True, True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, PAD)
        self.register_buffer("mask", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1))

    def forward(self, rows: Tensor) -> tuple[Tensor, int]:
        """Returns the mean loss, and the number of tokens that it is over."""
        count, rows = int((rows[:, 1:] != PAD).sum()), rows.to(self.head.weight.device, torch.long)
        x = self.tokens(rows[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        logits = self.head(self.norm(x)).float().transpose(1, 2)
        return nn.functional.cross_entropy(logits, rows[:, 1:], ignore_index=PAD), count


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="in UTF-8")
parser.add_argument("--folder", type=Path, default="run", help="for checkpoints and curves")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch", type=int, default=32, help="rows in a step, on all ranks together")
parser.add_argument("--dropout", type=float, default=0)
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")


def main(args: argparse.Namespace) -> None:
    try:
        text = args.text.read_text("utf-8-sig").encode()
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {args.text} as UTF-8: {error}")
    # A row holds a paragraph or a part of one, so rows have unequal numbers of tokens.
    paragraphs = text.split(b"\n\n")
    parts = [b"\n" + p[i : i + CONTEXT] for p in paragraphs for i in range(0, len(p), CONTEXT)]
    if len(parts) < 20:
        sys.exit(f"{args.text} is too short: it gives {len(parts)} rows, and 20 are needed")
    rows = torch.tensor([[*p] + [PAD] * (CONTEXT + 1 - len(p)) for p in parts], dtype=torch.int16)
    train, held_out = rows[len(rows) // 20 :], rows[: len(rows) // 20]

    hvd.init()
    torch.manual_seed(hvd.rank())  # The optimizer gives all ranks rank 0's weights.
    device = "cuda" if hvd.cuda_built() and torch.cuda.is_available() else "cpu"
    model = GPT(args.dropout).to(device, getattr(torch, args.dtype))
    optimizer = hvd.optim.from_preset(
        "timm/lamb", model.named_parameters(), lr=0.02, skip_grad_norm=100,
        no_decay=["bias", "norm"], no_adapt=["bias", "norm"],
        grad_dtype=None if args.dtype == "float32" else torch.float32,
    )  # fmt: skip
    sampler = hvd.Sampler(train, args.batch)
    loader = hvd.DataLoader(train, sampler, num_workers=1)
    evaluation = hvd.DataLoader(held_out, hvd.Sampler(held_out, args.batch, shuffle=False))
    steps = args.epochs * len(loader)
    scheduler = hvd.optim.WarmupCosineLR(optimizer, steps - steps // 10, warmup_steps=steps // 10)
    others: dict[str, Any] = {"scheduler": scheduler, "sampler": sampler}
    checkpoints = hvd.Checkpoints(args.folder, model, optimizer, stops_on_signal=True, **others)
    checkpoints.require_same("settings", (zlib.crc32(text), args.epochs, args.batch))
    checkpoints.load()

    first = checkpoints.steps_taken
    bar = tqdm(total=steps, initial=first, disable=hvd.rank() > 0)
    if hvd.rank() == 0:
        writer = SummaryWriter(args.folder / "curves", purge_step=first + 1)
        atexit.register(writer.close)
        feed = optimizer.add_outfeed(filters="weight_trust_ratio", every_steps=10)

    def log(values: dict[str, float]) -> None:
        for record in [values, *feed.dequeue()] if hvd.rank() == 0 else []:
            for name, value in record.items():
                writer.add_scalar(name, value, checkpoints.steps_taken)

    while sampler.epoch < args.epochs:
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            total, tokens = torch.zeros((), device=device), 0
            try:
                for micro_batch in filter(len, batch.split(8)):
                    loss, count = model(micro_batch)
                    hvd.weighted(loss, count).backward()
                    total, tokens = total + loss.detach() * count, tokens + count
            except torch.cuda.OutOfMemoryError:
                optimizer.skip_batch()
            optimizer.step()
            scheduler.step()
            means = hvd.average_metrics({"loss": total / tokens}, tokens)
            log(means | optimizer.step_report._asdict() | {"lr": optimizer.param_groups[0]["lr"]})
            bar.set_postfix(means, refresh=False)
            bar.update()
            checkpoints.save_if_due()
            if checkpoints.should_stop:
                return
        model.eval()
        with torch.no_grad():
            results = [model(batch) for batch in evaluation if len(batch)]
        tokens = sum(count for _, count in results)
        mean = sum(float(loss) * count / tokens for loss, count in results)
        log(hvd.average_metrics({"held_out_loss": mean}, tokens))
        checkpoints.save()


if __name__ == "__main__":
    main(parser.parse_args())
