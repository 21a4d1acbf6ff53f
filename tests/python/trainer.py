"""A rank for the tests of launchers. It trains, and checks its weights against one process's.

The first argument, if any, is Python code that runs before each step, with `step` and `rank` set.
"""

import copy
import os
import sys
import time

import torch

import halay.torch as hvd


def train(before_step="", steps=5):
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(64, 64), torch.randn(size, 4, 64)
    alone = copy.deepcopy(model)
    runs = [
        (model, hvd.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), batch[rank]),
        (alone, torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9), batch),
    ]
    for step in range(steps):
        exec(
            before_step,
            {"os": os, "sys": sys, "time": time, "hvd": hvd, "rank": rank, "step": step},
        )
        for network, optimizer, inputs in runs:
            optimizer.zero_grad()
            network(inputs).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.weight, alone.weight)
    sys.stdout.write(f"trained {rank} of {size} with {hvd.local_size()} here\n")


if __name__ == "__main__":
    train(*sys.argv[1:])
