"""Fixtures and helpers that run a test with a fused optimizer and with a wrapped one.

Tests import this plugin before pytest loads it, which PYTEST_DONT_REWRITE allows.
"""

import pytest
import torch
from common import (
    RANK,
    SIZE,
    TOTAL,
    close,
    network,
    parameter,
)
from torch.nn.utils import clip_grad_norm_

import halay.torch as hvd
from halay.torch._reducer import Reducer

MEAN = TOTAL / SIZE  # of RANK + 1
MOMENTUM = {"lr": 0.1, "momentum": 0.9}
LIMIT = 0.05  # below the norm of any of the network's gradients
only_fused = pytest.mark.parametrize("make", ["fused", "fused-overlap"], indirect=True)
only_wrapped = pytest.mark.parametrize("make", ["wrapped", "wrapped-overlap"], indirect=True)
only_overlap = pytest.mark.parametrize("make", ["fused-overlap", "wrapped-overlap"], indirect=True)
clips_either_way = pytest.mark.parametrize("by_method", [False, True])
# The second pass's first gradient may be one that the first pass did not make.
begins_either_way = pytest.mark.parametrize("begins_with_new", [False, True])


@pytest.fixture(params=["fused", "fused-overlap", "wrapped", "wrapped-overlap"])
def make(request, monkeypatch):
    """Makes an SGD. With overlap, it guesses that each step has `passes` backward passes."""
    overlaps = request.param.endswith("overlap")
    monkeypatch.setattr("halay.torch._overlap.is_worthwhile", lambda _: overlaps)

    def make_optimizer(params, settings=None, passes=1, **options):
        settings = settings or {"lr": 1}
        if overlaps:
            options["backward_passes_per_step"] = passes
        if request.param.startswith("fused"):
            return hvd.optim.SGD(params, **settings, **options)
        return hvd.DistributedOptimizer(torch.optim.SGD(params, **settings), groups=3, **options)

    return make_optimizer


@pytest.fixture
def reductions(monkeypatch):
    """Gets an entry whenever the gradients are allreduced."""
    calls, run = [], Reducer.run
    monkeypatch.setattr(Reducer, "run", lambda *arguments: (calls.append(1), run(*arguments))[1])
    return calls


def pair(make, **options):
    model, ref_model = network(), network()
    theirs = torch.optim.SGD(ref_model.parameters(), **MOMENTUM)
    return model, make(model.parameters(), MOMENTUM, **options), ref_model, theirs


def backward(*weights, factor=1.0):
    """Adds factor * (RANK + 1) to each element of the gradients."""
    (sum(weight.sum() for weight in weights) * factor * (RANK + 1)).backward()


def started(make, **options):
    """Returns a weight of zeros and its optimizer, after a backward pass."""
    weight = parameter(4, 0.0)
    optimizer = make([weight], **options)
    backward(weight)
    return weight, optimizer


def is_all(values, expected):
    close(values.detach(), torch.full_like(values, expected))


def clip(model, optimizer, by_method):
    if by_method:
        return optimizer.clip_grad_norm_(LIMIT)
    return clip_grad_norm_(model.parameters(), LIMIT)


def clipped_step(model, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = clip_grad_norm_(model.parameters(), LIMIT)
    optimizer.step()
    return norm
