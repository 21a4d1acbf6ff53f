"""When the bytes cross the network, counted at this host's eth0 in units of the whole gradient."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from common import RANK, SIZE, parameter
from either_optimizer import MEAN, backward, is_all
from torch.nn.utils import clip_grad_norm_

import halay.torch as hvd

pytestmark = pytest.mark.skipif(hvd.local_size() == SIZE, reason="only for several hosts")
LENGTH, COUNT = 1 << 18, 16
either_kind = pytest.mark.parametrize("is_fused", [True, False])


def sent():
    # The second barrier runs after all the work that the ranks submitted before the first.
    hvd.barrier()
    hvd.barrier()
    counts = Path("/proc/self/net/dev").read_text().split("eth0:")[1].split()
    hvd.barrier()
    return int(counts[8]) / (4 * LENGTH * COUNT)


def start(is_fused, unused=(), **options):
    weights = [parameter(LENGTH, 0.0) for _ in range(COUNT)]
    params = [param for weight in weights for param in (weight, *(parameter(n) for n in unused))]
    if is_fused:
        return weights, hvd.optim.SGD(params, lr=1, **options)
    return weights, hvd.DistributedOptimizer(torch.optim.SGD(params, lr=1), **options)


def traffic(optimizer, passes, finish=lambda: None):
    """Takes a step, and returns what was sent during the backward passes and after them."""
    optimizer.zero_grad()
    before = sent()
    passes()
    between = sent()
    finish()
    optimizer.step()
    return between - before, sent() - between


def all_hidden(share=1.0):
    return pytest.approx((share, 0), abs=0.1)


@either_kind
@pytest.mark.parametrize("unused", [(), (5,)])
@pytest.mark.parametrize("count", [1, 3])
def test_all_traffic_hides_from_the_second_step_on(is_fused, count, unused):
    weights, optimizer = start(is_fused, unused)

    def passes():
        for _ in range(count):
            backward(*weights[:: 1 if RANK else -1])

    assert traffic(optimizer, passes) == pytest.approx((0, 1), abs=0.1)
    assert traffic(optimizer, passes) == all_hidden()
    is_all(weights[0], -2 * count * MEAN)


@either_kind
def test_traffic_hides_in_a_loop_that_clips(is_fused):
    weights, optimizer = start(is_fused)
    loop = optimizer, lambda: backward(*weights), lambda: clip_grad_norm_(weights, 2048)
    assert traffic(*loop) == pytest.approx((0, 1), abs=0.1)
    assert traffic(*loop) == all_hidden()
    is_all(weights[0], -2)


@either_kind
def test_no_sync_hides_the_traffic_of_any_number_of_passes(is_fused):
    weights, optimizer = start(is_fused)

    def passes(count):
        for left in reversed(range(count)):
            with optimizer.no_sync() if left else nullcontext():
                backward(*weights)

    traffic(optimizer, lambda: passes(2))
    for count in (4, 1):
        assert traffic(optimizer, lambda count=count: passes(count)) == all_hidden()
    is_all(weights[0], -7 * MEAN)


@either_kind
def test_a_given_number_of_passes_hides_the_first_step(is_fused):
    weights, optimizer = start(is_fused, backward_passes_per_step=2)
    assert traffic(optimizer, lambda: (backward(*weights), backward(*weights))) == all_hidden()


@either_kind
def test_a_pass_that_every_step_drops_sends_nothing(is_fused):
    weights, optimizer = start(is_fused)

    def passes():
        backward(*weights, factor=100)
        optimizer.zero_grad()
        backward(*weights)

    traffic(optimizer, passes)
    assert traffic(optimizer, passes) == all_hidden()
    is_all(weights[0], -2 * MEAN)


def test_compression_halves_the_traffic():
    weights, optimizer = start(True, compression=hvd.Compression.bf16)
    assert optimizer.strategy == "hybrid"
    traffic(optimizer, lambda: backward(*weights))
    assert traffic(optimizer, lambda: backward(*weights)) == all_hidden(0.5)


def test_gradients_that_ranks_edit_differently_after_a_read_are_averaged():
    weights, optimizer = start(True)
    for _ in range(2):
        traffic(optimizer, lambda: backward(*weights), lambda: weights[3].grad.data.add_(RANK + 1))
    is_all(weights[3], -4 * MEAN)
