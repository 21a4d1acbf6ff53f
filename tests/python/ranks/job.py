"""What the tests on every rank share."""

import pytest
import torch
from torch import nn

import halay.torch as hvd

hvd.init(device="cpu")
RANK, SIZE = hvd.rank(), hvd.size()
TOTAL = SIZE * (SIZE + 1) // 2  # of RANK + 1


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 4, 2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16, 300),
        nn.Tanh(),
        nn.Linear(300, 2),
    )


def batch(step, rank):
    return torch.randn(5, 3, 3, 3, generator=torch.Generator().manual_seed(100 * step + rank))


def own_loss(model, step, rank=RANK):
    return model(batch(step, rank).to(next(model.parameters()).dtype)).float().square().mean()


def whole_loss(model, step):
    return sum(own_loss(model, step, rank) for rank in range(SIZE)) / SIZE


def train(model, optimizer, loss, steps=range(3), **zeroing):
    for step in steps:
        optimizer.zero_grad(**zeroing)
        loss(model, step).backward()
        optimizer.step()


def same_weights(model, other, tolerance=2e-5):
    close(list(model.parameters()), list(other.parameters()), tolerance)


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=256.0)


needs_cpu_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales only on GPUs"
)
