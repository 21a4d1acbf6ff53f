"""Fine-tunes distilgpt2 on a text file: halayrun -np 2 python finetune_gpt2.py book.txt

Needs torch and transformers.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import halay.torch as hvd


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="for each rank in a step")
    parser.add_argument("--lr", type=float, default=5e-5)
    return parser


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        # ASCII in a wider encoding is valid UTF-8 too, but is full of NULs.
        if "\0" not in text:
            return text
    except OSError as error:
        sys.exit(f"cannot read {path}: {error}")
    except UnicodeDecodeError:
        pass
    sys.exit(f"{path} is not UTF-8; save it in that encoding")


def read_rows(arguments: argparse.Namespace) -> torch.Tensor:
    text = read_text(arguments.text)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    if len(tokens) < arguments.tokens:
        sys.exit(f"{arguments.text} has {len(tokens)} tokens, but a row needs {arguments.tokens}")
    return torch.tensor(tokens).unfold(0, arguments.tokens, arguments.tokens)


def train(
    model: Any, optimizer: torch.optim.Optimizer, rows: torch.Tensor, steps: int
) -> Iterator[torch.Tensor]:
    """Yields this rank's loss after each step."""
    torch.manual_seed(hvd.rank())
    for step in range(steps):
        row = rows[(step * hvd.size() + hvd.rank()) % len(rows)][None]
        optimizer.zero_grad()
        loss = model(row, labels=row).loss
        loss.backward()
        optimizer.step()
        yield loss.detach()


def main() -> None:
    parser = make_parser()
    parser.add_argument("--output", help="a folder to save the model in")
    arguments = parser.parse_args()
    hvd.init()
    if arguments.output and hvd.rank() == 0:
        # save_pretrained would find a bad path only after the training, and may only log it.
        try:
            Path(arguments.output).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"cannot make the folder {arguments.output}: {error}")
    has_gpu = hvd.cuda_built() and torch.cuda.is_available()
    device = f"cuda:{hvd.local_rank() % torch.cuda.device_count()}" if has_gpu else "cpu"
    rows = read_rows(arguments).to(device)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
    optimizer = hvd.optim.AdamW(model.named_parameters(), lr=arguments.lr)
    for step, loss in enumerate(train(model, optimizer, rows, arguments.steps), 1):
        mean = hvd.allreduce(loss, name="loss")
        if hvd.rank() == 0:
            print(f"step={step} loss={mean:.4f}", flush=True)
    if arguments.output and hvd.rank() == 0:
        model.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
