"""recovery_rank.py halay|torchrun FOLDER: trains at distilgpt2's size, and prints each step.

Both ways save once and then stop saving, so that a recovery is timed with no save under way.
"""

import itertools
import os
import sys
from pathlib import Path
from typing import Callable

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import halay.torch as hvd

SAVED_STEP = 2
way, folder = sys.argv[1], Path(sys.argv[2])
model = GPT2LMHeadModel(GPT2Config(n_layer=6))
tokens = torch.randint(50257, [1, 64])


def train(
    net: torch.nn.Module, optimizer: torch.optim.Optimizer, first: int, save: Callable[[], None]
) -> None:
    for step in itertools.count(first):
        optimizer.zero_grad()
        net(tokens, labels=tokens).loss.backward()
        optimizer.step()
        if step == SAVED_STEP:
            save()
        print(f"step {step} pid {os.getpid()}", flush=True)


def under_halayrun() -> None:
    hvd.init()
    optimizer = hvd.optim.AdamW(model.named_parameters())

    @hvd.elastic.run
    def run(state: hvd.elastic.TorchState) -> None:
        is_resumed = os.environ["HALAYRUN_RESTART_COUNT"] != "0"
        train(model, optimizer, SAVED_STEP + 1 if is_resumed else 1, state.commit)

    run(hvd.elastic.TorchState(model, optimizer))


def under_torchrun() -> None:
    """torchrun's store keeps the keys of the start before, so each start has a store of its own."""
    store = folder / f"store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store.as_uri(), rank=int(os.environ["RANK"]), world_size=2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    path = folder / "checkpoint.pt"
    if is_resumed := path.exists():
        saved = torch.load(path, mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    net = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def save() -> None:
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)

    train(net, optimizer, SAVED_STEP + 1 if is_resumed else 1, save)


under_halayrun() if way == "halay" else under_torchrun()
