"""hvd.weighted and hvd.average_metrics, against one process that has all the samples."""

import math

import pytest
import torch
from common import (
    DEVICE,
    LAST,
    RANK,
    SIZE,
    close,
    needs_peers,
    needs_scaler,
    parameter,
    same_weights,
    scaler,
    tensor,
)
from either_optimizer import LIMIT, backward, clip, is_all, pair
from torch.nn.utils import clip_grad_norm_

import halay.torch as hvd

pytest_plugins = ["either_optimizer"]


def micro_batches(step, rank):
    """Ranks have 0 to 2 micro-batches of 0 to 3 samples, but rank 0 always has some samples."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    counts = [(step + rank + i) % 4 for i in range((step + rank) % 3)] + [2] * (rank == 0)
    return [torch.randn(count, 3, 3, 3, generator=generator).to(DEVICE) for count in counts]


def mean_loss(model, samples):
    return model(samples).square().mean()


@pytest.mark.parametrize("clipping", [None, "function", "method"])
def test_unequal_ranks_and_micro_batches_give_the_mean_over_all_samples(make, clipping):
    model, optimizer, ref_model, theirs = pair(make)
    for step in range(5):
        optimizer.zero_grad()
        for samples in micro_batches(step, RANK):
            hvd.weighted(mean_loss(model, samples), tensor(len(samples))).backward()
        if clipping:
            clip(model, optimizer, clipping == "method")
        optimizer.step()
        theirs.zero_grad()
        everyones = [one for rank in range(SIZE) for one in micro_batches(step, rank)]
        mean_loss(ref_model, torch.cat(everyones)).backward()
        if clipping:
            clip_grad_norm_(ref_model.parameters(), LIMIT)
        theirs.step()
    same_weights(model, ref_model)


def weighted_backward(weight, value, count):
    hvd.weighted(weight.sum() * value, count).backward()


# Rank 0 has the gradient 1 over 3 tokens, and each other rank has 5 over 1 token.
OWN = (5, 1) if RANK else (1, 3)
TRUE_MEAN = (3 + 5 * LAST) / (3 + LAST)


def test_a_fused_step_needs_no_allreduce(reductions):
    weight = parameter(4, 0.0)
    optimizer = hvd.optim.SGD([weight], lr=1)
    weighted_backward(weight, *OWN)
    optimizer.step()
    is_all(weight, -TRUE_MEAN)
    assert not reductions


def test_a_rank_that_reads_alone_sees_the_true_mean(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    weighted_backward(weight, *OWN)
    if RANK == LAST:
        is_all(weight.grad.clone(), TRUE_MEAN)
    optimizer.step()
    is_all(weight, -TRUE_MEAN)


@pytest.mark.parametrize("by_module", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_dropped_gradients_take_their_counts_with_them(make, by_module, set_to_none):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    weighted_backward(weight, 7, 100)
    loss = hvd.weighted(weight.sum() * OWN[0], OWN[1])
    (torch.nn.ParameterList([weight]) if by_module else optimizer).zero_grad(set_to_none)
    loss.backward()
    optimizer.step()
    is_all(weight, -TRUE_MEAN)


def test_one_pass_may_reach_two_optimizers(make):
    first, second = parameter(4, 0.0), parameter(4, 0.0)
    optimizers = make([first]), make([second])
    weighted_backward(first + second, *OWN)
    for optimizer in optimizers:
        optimizer.step()
    is_all(torch.cat([first, second]), -TRUE_MEAN)


@pytest.mark.parametrize(
    "combine",
    [
        lambda loss, other: 2 * loss + other,
        lambda loss, other: loss.add_(other),
        lambda loss, other: torch.stack([hvd.weighted(other, 2), loss]).sum(),
        lambda loss, _: hvd.weighted(loss, 2),
    ],
)
def test_a_further_term_is_refused_but_a_sum_for_a_log_is_not(combine):
    weight = parameter(4, 0.0)
    optimizer = hvd.optim.SGD([weight], lr=1)
    with pytest.raises(ValueError, match="combined with another loss"):
        combine(hvd.weighted(weight.sum(), 3), weight.sum()).backward()
    optimizer.zero_grad()
    loss = hvd.weighted((weight.sum() + 1) * OWN[0], OWN[1])
    assert (loss + loss).item() == 2 * OWN[0] * OWN[1]
    (loss * 2).backward()
    optimizer.step()
    is_all(weight, -2 * TRUE_MEAN)


def test_a_count_of_0_runs_the_pass_but_adds_nothing(make):
    weight, passes = parameter(4, 0.0), []
    optimizer = make([weight])
    hidden = weight * 1
    hidden.register_hook(lambda _: passes.append(1))
    hvd.weighted(hidden.sum() / 0, 0).backward()
    weighted_backward(weight, *OWN)
    optimizer.step()
    is_all(weight, -TRUE_MEAN)
    assert passes == [1]


@needs_peers
def test_a_joined_rank_has_no_samples(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    if RANK == 0:
        weighted_backward(weight, 3, 2)
        optimizer.step()
        is_all(weight, -3)
    hvd.join()


@needs_scaler
@needs_peers
def test_a_rank_with_no_samples_keeps_the_same_loss_scale(make):
    weight, scaling = parameter(4, 0.0), scaler()
    optimizer = make([weight])
    for value in math.inf, 2:
        optimizer.zero_grad()
        loss = scaling.scale(hvd.weighted(weight.sum() * value, 3))
        if RANK == 0:
            loss.backward()
        scaling.step(optimizer)
        scaling.update()
    assert scaling.get_scale() == 128
    is_all(weight, -2)


def test_a_step_with_weighted_and_unweighted_passes_is_refused(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    weighted_backward(weight, *OWN)
    if RANK == LAST:
        backward(weight)
    with pytest.raises(ValueError, match=f"rank {LAST} ran a backward pass without"):
        optimizer.step()
    optimizer.zero_grad()
    weighted_backward(weight, *OWN)
    optimizer.step()
    is_all(weight, -TRUE_MEAN)


def test_adding_to_a_weighted_mean_is_refused(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    weighted_backward(weight, *OWN)
    optimizer.synchronize()
    with pytest.raises(RuntimeError, match=r"wrong with hvd\.weighted"):
        weighted_backward(weight, *OWN)


@pytest.mark.parametrize("count", [-1, math.nan, math.inf])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="must be finite and not negative"):
        hvd.weighted(tensor(1.0), count)


def test_metrics_are_averaged_by_weight():
    value, count = OWN
    metrics = {"loss": tensor(float(value), requires_grad=True), "rare": math.nan if RANK else 4}
    means = hvd.average_metrics(metrics, {"loss": tensor(count), "rare": RANK == 0})
    close(means, {"loss": TRUE_MEAN, "rare": 4.0})
    close(hvd.average_metrics({"loss": value}), {"loss": (1 + 5 * LAST) / SIZE})


@needs_peers
def test_a_metric_that_only_one_rank_has_is_named():
    with pytest.raises(hvd.HorovodInternalError, match="val_loss"):
        hvd.average_metrics({"loss": 1} | ({"val_loss": 1} if RANK == 0 else {}))
