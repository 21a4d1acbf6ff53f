"""Helpers for the tests that run on every rank. TEST_DEVICE, cpu or cuda, places their tensors."""

import ctypes
import os

import pytest
import torch
from torch import nn

import halay.torch as hvd

ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"


def has_cuda_started():
    """Until cuInit, the driver refuses to count the GPUs."""
    count = ctypes.byref(ctypes.c_int())
    return torch.cuda.is_initialized() or (
        ON_GPU and ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) == 0
    )


CUDA_BEFORE_INIT = has_cuda_started()
hvd.init()
CUDA_AFTER_INIT = has_cuda_started()
RANK, SIZE = hvd.rank(), hvd.size()
LAST = SIZE - 1
TOTAL = SIZE * (SIZE + 1) // 2  # the sum of RANK + 1 over all ranks

DEVICE = torch.device(os.environ.get("TEST_DEVICE") or "cpu")
if ON_GPU:
    DEVICE = torch.device("cuda", torch.cuda.current_device())
    # By default cuDNN rounds float32 to 10 bits, and may sum in an order that changes.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="only for TEST_DEVICE=cuda")
needs_peers = pytest.mark.skipif(SIZE == 1, reason="only for several ranks")
needs_scaler = pytest.mark.skipif(
    not ON_GPU and not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales only on GPUs"
)


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def full(shape, value, **options):
    return torch.full(shape, value, device=DEVICE, **options)


def parameter(length, value=1.0, **options):
    return nn.Parameter(full((length,), value, **options))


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
    ).to(DEVICE)


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(5, 3, 3, 3, generator=generator).to(DEVICE)


def local_loss(model, step, rank=RANK):
    return model(batch(step, rank).to(next(model.parameters()).dtype)).float().square().mean()


def global_loss(model, step):
    return sum(local_loss(model, step, rank) for rank in range(SIZE)) / SIZE


def train(model, optimizer, loss, steps=range(3), **zeroing):
    for step in steps:
        optimizer.zero_grad(**zeroing)
        loss(model, step).backward()
        optimizer.step()


def same_weights(model, other, tolerance=2e-5):
    close(list(model.parameters()), list(other.parameters()), tolerance)


def matches_reference(model, ref_model, ref_optimizer, steps=range(3), loss=global_loss):
    """Trains ref_model as a single process would, and expects `model` to have the same weights."""
    train(ref_model, ref_optimizer, loss, steps)
    same_weights(model, ref_model)


def scaler():
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(DEVICE.type, init_scale=256.0)
    return torch.cuda.amp.GradScaler(init_scale=256.0)
