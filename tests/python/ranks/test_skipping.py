"""skip_batch, skip_grad_norm and step_report."""

import math

import pytest
import torch
from common import (
    LAST,
    RANK,
    close,
    local_loss,
    matches_reference,
    needs_scaler,
    parameter,
    scaler,
    train,
)
from either_optimizer import MEAN, backward, is_all, only_fused, only_wrapped, pair, started
from torch.nn.utils import clip_grad_norm_

import halay.torch as hvd

pytest_plugins = ["either_optimizer"]


def run_out_of_memory(_):
    raise torch.cuda.OutOfMemoryError


@pytest.mark.parametrize("others_read", [False, True])
@pytest.mark.parametrize("fault", ["before the pass", "in the pass", "NaN", "NaN, then zero_grad"])
def test_one_rank_drops_a_batch_for_all(make, fault, others_read):
    model, optimizer, ref_model, theirs = pair(make)
    train(model, optimizer, local_loss, [0])
    optimizer.zero_grad()
    if RANK != LAST:
        hvd.weighted(local_loss(model, 9), 5).backward()
        if others_read:
            clip_grad_norm_(model.parameters(), 1e-3)
    elif fault == "in the pass":
        with model[0].weight.register_hook(run_out_of_memory), pytest.raises(RuntimeError):
            local_loss(model, 9).backward()
    elif "NaN" in fault:
        (local_loss(model, 9) * math.nan).backward()
    if RANK == LAST:
        optimizer.skip_batch()
        if "zero_grad" in fault:
            optimizer.zero_grad()
    optimizer.step()
    assert optimizer.step_report.skipped
    train(model, optimizer, local_loss, [1, 2])
    assert not optimizer.step_report.skipped
    matches_reference(model, ref_model, theirs)


def test_a_rank_may_skip_after_all_have_synchronized(make):
    weight, optimizer = started(make)
    optimizer.synchronize()
    if RANK == LAST:
        optimizer.skip_batch()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert optimizer.step_report.skipped
    is_all(weight, 0)


def test_a_closure_may_skip(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    optimizer.step(lambda: optimizer.skip_batch() if RANK == LAST else backward(weight))
    is_all(weight, 0)


@needs_scaler
@pytest.mark.parametrize("unscales", [False, True])
def test_the_report_under_a_scaler_whose_scale_only_an_overflow_lowers(make, unscales):
    weight, scaling = parameter(4, 0.0), scaler()
    optimizer = make([weight])
    reports = []
    for value, skips in (math.inf if RANK == 0 else 1, False), (1, RANK == LAST), (1, False):
        optimizer.zero_grad()
        scaling.scale(weight.sum() * value).backward()
        if skips:
            optimizer.skip_batch()
        if unscales:
            scaling.unscale_(optimizer)
        scaling.step(optimizer)
        scaling.update()
        reports.append((optimizer.step_report.skipped, optimizer.step_report.loss_scale))
    assert reports == [(True, 256), (True, 128), (False, 128)]
    is_all(weight, -1)


@needs_scaler
def test_a_skip_that_meets_an_overflow_costs_only_one_batch(make):
    model, scaling = torch.nn.ParameterList([parameter(4, 0.0)]), scaler()
    optimizer = make(model.parameters())
    assert not optimizer.step_report.skipped
    for value in math.nan, 1:
        model.zero_grad()
        scaling.scale(model[0].sum() * value).backward()
        if value != 1:
            optimizer.skip_batch()
        scaling.step(optimizer)
        scaling.update()
    is_all(model[0], -1)


@needs_scaler
def test_the_report_of_an_optimizer_that_skips_an_overflow_itself():
    weight, scaling = parameter(4), scaler()
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW([weight], fused=True))
    for value in math.inf, 1:
        optimizer.zero_grad()
        scaling.scale(weight.sum() * value).backward()
        scaling.step(optimizer)
        scaling.update()
        assert optimizer.step_report.skipped == (value != 1)


@only_fused
@pytest.mark.parametrize("max_grad_norm", [None, 1e3])
def test_a_limit_skips_spikes_and_nans(make, max_grad_norm):
    weight = parameter(4, 0.0)
    optimizer = make([weight], skip_grad_norm=100, max_grad_norm=max_grad_norm)
    for factor, is_skipped in (1e3, True), (math.nan, True), (1, False):
        optimizer.zero_grad()
        backward(weight, factor=factor)
        optimizer.step()
        torch.testing.assert_close(
            tuple(optimizer.step_report),
            (is_skipped, 2 * MEAN * factor, 1.0),
            equal_nan=True,
            rtol=1e-6,
            atol=0,
        )
    is_all(weight, -MEAN)


@only_wrapped
def test_a_wrapped_optimizer_reports_the_norm_that_it_clipped(make):
    _, optimizer = started(make)
    optimizer.clip_grad_norm_(1)
    optimizer.step()
    close(optimizer.step_report.grad_norm, 2 * MEAN)
