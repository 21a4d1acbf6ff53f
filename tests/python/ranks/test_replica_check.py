"""DistributedOptimizer's replica check finds ranks whose weights differ."""

import pytest
import torch
from common import DEVICE, LAST, RANK, SIZE, close, full, needs_peers, train
from torch import nn

import halay.torch as hvd


def wrapped_layer(seed=0, lr=0.01):
    torch.manual_seed(seed)
    layer = nn.Linear(2, 2).to(DEVICE)
    inner = torch.optim.SGD(layer.parameters(), lr)
    return layer, hvd.DistributedOptimizer(inner, layer.named_parameters())


def train_layer(layer, optimizer, steps):
    train(layer, optimizer, lambda *_: layer(full((2,), RANK + 1.0)).square().sum(), range(steps))


def ranks_differ(cure, rank=LAST):
    pattern = rf"rank {rank} differ.*'(weight|bias)'.*{cure}"
    return pytest.raises(hvd.HorovodInternalError, match=pattern)


@needs_peers
def test_a_forgotten_broadcast_is_found():
    with ranks_differ("Broadcast the parameters"):
        train_layer(*wrapped_layer(seed=int(RANK == LAST)), 16)


def test_a_broadcast_after_the_first_step_is_in_time():
    layer, optimizer = wrapped_layer(seed=RANK)
    train_layer(layer, optimizer, 1)
    hvd.broadcast_parameters(layer.state_dict(), 0)
    train_layer(layer, optimizer, 16)
    close(layer.weight.detach(), hvd.broadcast(layer.weight.detach(), 0), 0)


@needs_peers
@pytest.mark.parametrize("equal_steps", [0, 3])
def test_unequal_rates_are_found(equal_steps):
    layer, optimizer = wrapped_layer()
    train_layer(layer, optimizer, equal_steps)
    optimizer.param_groups[0]["lr"] *= 1 + (RANK == LAST)
    with ranks_differ("equal learning rates"):
        train_layer(layer, optimizer, 16)


@needs_peers
def test_drift_after_a_join_is_found():
    layer, optimizer = wrapped_layer()
    train_layer(layer, optimizer, 20 if RANK == LAST else 3)
    hvd.join()
    with ranks_differ(r"after hvd\.join"):
        train_layer(layer, optimizer, 16)


@needs_peers
def test_the_replica_check_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("HALAY_REPLICA_CHECK", "off")
    layer, optimizer = wrapped_layer(seed=RANK)
    train_layer(layer, optimizer, 16)
    assert len(set(hvd.allgather_object(layer.bias[0].item()))) == SIZE
