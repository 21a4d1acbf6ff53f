"""Overlap gives the right weights when its guess of the last backward pass is wrong."""

import gc

import pytest
import torch
from common import (
    LAST,
    RANK,
    SIZE,
    close,
    full,
    global_loss,
    local_loss,
    matches_reference,
    needs_peers,
    needs_scaler,
    parameter,
    same_weights,
    scaler,
)
from either_optimizer import MEAN, MOMENTUM, backward, clip, is_all, only_overlap, pair, started

import halay.torch as hvd
from halay._core import world

pytest_plugins = ["either_optimizer"]


@only_overlap
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("guess", [None, 1, 2, 3])
def test_overlap_with_any_numbers_of_passes(make, guess, set_to_none):
    model, ours, ref_model, theirs = pair(make, passes=guess)
    for count in (lambda _: 2, lambda rank: rank, lambda rank: 3 - rank % 3, lambda _: 1):
        ours.zero_grad(set_to_none)
        theirs.zero_grad(set_to_none)
        for step in range(count(RANK)):
            local_loss(model, step).backward()
        for rank in range(SIZE):
            for step in range(count(rank)):
                (local_loss(ref_model, step, rank) / SIZE).backward()
        ours.step()
        theirs.step()
    same_weights(model, ref_model)


@only_overlap
@pytest.mark.parametrize("skippers", [[0], range(SIZE)], ids=["one", "all"])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by_module", [False, True])
def test_overlap_with_a_skipped_batch(make, by_module, set_to_none, skippers):
    model, ours, ref_model, theirs = pair(make)
    for step in range(2):
        if RANK in skippers:
            local_loss(model, 9).backward()
        (model if by_module else ours).zero_grad(set_to_none)
        local_loss(model, step).backward()
        ours.step()
    matches_reference(model, ref_model, theirs, range(2))


@only_overlap
def test_overlap_with_a_checkpoint_after_a_batch_that_one_rank_skipped(make):
    weight, optimizer = started(make)
    optimizer.step()
    if RANK == LAST:
        backward(weight)
    optimizer.zero_grad()
    own, weight.data = weight.data, weight.data / 2
    optimizer.state_dict()
    weight.data = own
    backward(weight)
    backward(weight)
    optimizer.step()
    is_all(weight, -3 * MEAN)


@only_overlap
@pytest.mark.parametrize("guess", [None, 1])
def test_overlap_with_parameters_that_come_and_go(make, guess):
    def run(make_optimizer, ranks):
        weights = [parameter(3) for _ in range(6)]
        optimizer = make_optimizer(weights)
        for step in range(4):
            optimizer.zero_grad()
            weights[0].requires_grad_(step != 2)
            for rank in ranks:
                used = [*weights[:2], weights[2 + (step + rank) % 3]]
                (torch.cat(used).square().sum() * (rank + 1) / len(ranks)).backward()
            optimizer.step()
        return weights

    settings = MOMENTUM | {"weight_decay": 0.1}
    close(
        run(lambda weights: make(weights, settings, guess), [RANK]),
        run(lambda weights: torch.optim.SGD(weights, **settings), range(SIZE)),
    )


@needs_scaler
@only_overlap
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("guess", [None, 1, 2])
def test_overlap_under_a_scaler(make, guess, unscales):
    model, ours, ref_model, theirs = pair(make, passes=guess)
    scaling = scaler()
    for step in range(4):
        ours.zero_grad()
        for factor in (0.5, torch.inf if (step, RANK) == (1, LAST) else 0.5):
            scaling.scale(local_loss(model, step) * factor).backward()
        if unscales:
            scaling.unscale_(ours)
        scaling.step(ours)
        scaling.update()
    matches_reference(model, ref_model, theirs, [0, 2, 3])
    assert scaling.get_scale() == 128


@only_overlap
@pytest.mark.parametrize("has_spare_pass", [False, True])
def test_overlap_around_a_join(make, has_spare_pass):
    weight = parameter(4, 0.0)
    optimizer = make([weight])

    def descend():
        optimizer.zero_grad()
        backward(weight)
        optimizer.step()

    descend()
    if RANK == 0:
        descend()
    elif has_spare_pass:
        backward(weight, factor=100)
        optimizer.zero_grad()
    hvd.join()
    hvd.broadcast_(weight.data, 0)
    descend()
    is_all(weight, -2 * MEAN - 1 / SIZE)


@only_overlap
def test_overlap_when_ranks_freeze_different_parameters(make):
    weights = [parameter(2, 0.0) for _ in range(6)]
    optimizer = make(weights)
    for index, weight in enumerate(weights):
        weight.requires_grad_(index % 2 == RANK % 2)
    sum(index * weight.sum() for index, weight in enumerate(weights)).backward()
    optimizer.step()
    for index, weight in enumerate(weights):
        is_all(weight, -index * len(range(index % 2, SIZE, 2)) / SIZE)


@only_overlap
@pytest.mark.parametrize("guess", [None, 1])
def test_overlap_when_only_some_steps_clip(make, guess):
    model, ours, ref_model, theirs = pair(make, passes=guess)
    for step, clips in enumerate([1, 1, 1, 0, 0, 1, 0, 1, 1, 0]):
        for net, optimizer, loss in (model, ours, local_loss), (ref_model, theirs, global_loss):
            optimizer.zero_grad()
            loss(net, step).backward()
            if clips:
                clip(net, optimizer, by_method=False)
            optimizer.step()
    same_weights(model, ref_model)


@only_overlap
def test_overlap_around_a_join_in_which_the_others_begin_to_clip(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight], passes=None)

    def descend(reads):
        optimizer.zero_grad()
        backward(weight)
        if reads:
            weight.grad.norm()
        optimizer.step()

    descend(False)
    for _ in range(3 if RANK == 0 else 0):
        descend(True)
    hvd.join()
    hvd.broadcast_(weight.data, 0)
    descend(False)
    descend(True)
    is_all(weight, -3 * MEAN - 3 / SIZE)


@only_overlap
@pytest.mark.parametrize("assigns", [False, True])
def test_overlap_with_a_later_hook_that_edits_through_data(make, assigns):
    weight = parameter(4, 0.0)
    optimizer = make([weight])

    def edit(param):
        hvd.barrier()  # By now the gradient has travelled.
        if assigns:
            param.grad.data = param.grad * 2
        else:
            param.grad.data.mul_(2)

    weight.register_post_accumulate_grad_hook(edit)
    backward(weight)
    optimizer.step()
    is_all(weight, -2 * MEAN)


@only_overlap
def test_overlap_fills_gradients_that_are_views_of_the_programs_buffer(make):
    weight, buffer = parameter(4, 0.0), full((4,), 0.0)
    optimizer = make([weight])
    weight.grad = buffer.view(4)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        backward(weight)
        optimizer.synchronize()
        is_all(buffer, MEAN)
        with optimizer.skip_synchronize():
            optimizer.step()


@only_overlap
def test_overlap_with_a_write_through_the_programs_buffer(make):
    weight, buffer = parameter(4, 0.0), full((4,), 0.0)
    optimizer = make([weight])
    weight.grad = buffer.view(4)
    backward(weight)
    hvd.barrier()
    buffer.data.mul_(0.5)
    optimizer.step()
    is_all(weight, -MEAN / 2)


@only_overlap
def test_overlap_with_a_join_after_new_parameters_and_moved_weights(make):
    weight, optimizer = started(make)
    added = parameter(1 << 16, 0.0)
    optimizer.step()
    optimizer.add_param_group({"params": [added]})
    optimizer.zero_grad()
    backward(weight, added)
    if RANK == 0:
        optimizer.step()
    weight.data = weight.data.clone()
    hvd.join()
    hvd.broadcast_parameters({"weight": weight, "added": added}, 0)
    optimizer.zero_grad()
    backward(weight, added)
    is_all(added.grad, MEAN)
    optimizer.step()
    is_all(weight, -2 * MEAN - 1 / SIZE)


@pytest.mark.parametrize("make", ["fused-overlap"], indirect=True)
def test_withdrawn_gradients_leave_the_last_norm(make):
    weight, optimizer = started(make, max_grad_norm=100)
    optimizer.step()
    backward(weight)
    optimizer.add_param_group({"params": [parameter(1)]})
    assert optimizer.grad_norm == pytest.approx(2 * MEAN)


@only_overlap
def test_overlap_with_a_broadcast_of_moved_weights_before_the_step(make):
    weight, optimizer = started(make)
    weight.data = full((4,), float(RANK))
    hvd.broadcast_parameters({"weight": weight}, 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    optimizer.step()
    is_all(weight, -MEAN)


@needs_peers
@pytest.mark.parametrize("make", ["wrapped-overlap"], indirect=True)
def test_the_next_optimizer_frees_the_buckets_of_a_dropped_one(make):
    pending = world.current_context().pending
    earlier = set(pending)
    optimizer = started(make)[1]
    (handle,) = set(pending) - earlier
    while not hvd.poll(handle):
        pass
    del optimizer
    gc.collect()
    make([parameter(1)])
    assert handle not in pending
