"""A use of the gradients that cannot give one process's weights is an error."""

import gc
from contextlib import nullcontext

import pytest
import torch
from common import (
    RANK,
    SIZE,
    TOTAL,
    needs_peers,
    needs_scaler,
    parameter,
    scaler,
    tensor,
    train,
)
from either_optimizer import (
    LIMIT,
    MEAN,
    backward,
    begins_either_way,
    is_all,
    only_fused,
    only_wrapped,
    started,
)
from torch.nn.utils import clip_grad_norm_

import halay.torch as hvd

pytest_plugins = ["either_optimizer"]


@needs_peers
@only_fused
@begins_either_way
def test_a_pass_between_the_fused_clip_and_the_step_is_refused(make, begins_with_new):
    weight, new = parameter(4, 0.0), parameter(4, 0.0)
    optimizer = make([weight, new])
    backward(weight)
    norm = optimizer.clip_grad_norm_(1)
    with pytest.raises(RuntimeError, match="clip after the last pass"):
        backward(weight, *[new] * begins_with_new)
    with pytest.raises(RuntimeError, match="never computed"):
        norm.item()
    train(weight, optimizer, lambda *_: weight.sum(), [0])
    is_all(weight, -1)


@needs_peers
@only_wrapped
@begins_either_way
def test_adding_to_a_sum_that_was_read_is_refused(make, begins_with_new):
    weight, new = parameter(4, 0.0), parameter(4, 0.0)
    optimizer = make([weight, new], op=hvd.Sum)
    backward(weight)
    is_all(weight.grad, TOTAL)
    with pytest.raises(RuntimeError, match=r"op=hvd.Sum.*only after the last pass"):
        backward(weight, *[new] * begins_with_new)
    train(weight, optimizer, lambda *_: weight.sum(), [0])
    is_all(weight, -SIZE)


@needs_peers
def test_adding_to_what_was_read_during_a_join_is_refused(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    if RANK == 0:
        backward(weight)
        weight.grad.norm()
        with pytest.raises(RuntimeError, match=r"hvd.join.*only after the last pass"):
            backward(weight)
        train(weight, optimizer, lambda *_: weight.sum(), [0])
    hvd.join()
    is_all(hvd.broadcast(weight.detach(), 0), -1 / SIZE)


@needs_peers
@pytest.mark.parametrize(
    "spoil",
    [
        lambda weight, _: weight.grad.mul_(2),
        lambda _, optimizer: optimizer.zero_grad(),
    ],
    ids=["changed", "dropped"],
)
def test_a_lone_reader_must_leave_the_gradients_to_the_next_pass(make, spoil):
    weight, optimizer = started(make)
    if RANK == 0:
        weight.grad.norm()
        spoil(weight, optimizer)
    hvd.barrier()
    error = pytest.raises(RuntimeError, match=r"changed or dropped.*on every rank")
    with error if RANK == 0 else nullcontext():
        backward(weight)
    train(weight, optimizer, lambda *_: weight.sum(), [0])
    is_all(weight, -1)


@needs_peers
def test_a_lone_readers_edit_is_found_in_any_gradient(make):
    weights = [parameter(2) for _ in range(3)]
    optimizer = make(weights)
    backward(*weights)
    if RANK == 0:
        weights[1].grad.mul_(2)
    hvd.barrier()
    with pytest.raises(RuntimeError, match="changed or dropped") if RANK == 0 else nullcontext():
        backward(*weights)
    train(weights, optimizer, lambda *_: weights[0].sum(), [0])
    is_all(weights[0], 0)


def test_one_rank_may_read_gradients_that_share_a_version_counter(make):
    weights = [parameter(2, 0.0) for _ in range(3)]
    optimizer = make(weights)
    for _ in range(2):
        (torch.cat(weights) * (RANK + 1)).sum().backward()
        if RANK == 0:
            weights[1].grad.norm()
        hvd.barrier()
    optimizer.step()
    is_all(torch.cat(weights), -2 * MEAN)


@needs_peers
def test_a_lone_read_fails_at_once_if_another_rank_waits_in_its_backward_pass(make):
    weight, optimizer = started(make)
    hidden = weight * 1
    hidden.register_hook(lambda grad: hvd.allreduce(grad, name="in the pass"))
    with pytest.raises(hvd.HorovodInternalError, match=r"inside backward.*on every rank"):
        backward(hidden) if RANK else weight.grad.norm()
    if RANK == 0:
        backward(hidden)
    train(weight, optimizer, lambda *_: weight.sum(), [0])
    is_all(weight, -1)


@needs_peers
@pytest.mark.parametrize("reads_again", [False, True])
def test_a_clip_that_came_before_another_ranks_last_pass_is_refused(make, reads_again):
    def program():
        if RANK:
            clip_grad_norm_([weight], LIMIT)
        else:
            weight.grad.norm()
            backward(weight)
            if reads_again:
                weight.grad.norm()
        optimizer.step()

    weight, optimizer = started(make)
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 changed or dropped.*synchronize"):
        program()
    train(weight, optimizer, lambda *_: weight.sum(), [0])
    is_all(weight, -1)


@needs_peers
def test_ranks_that_step_different_optimizers_are_stopped(make):
    (first, ours), (second, others) = started(make), started(make)
    with pytest.raises(hvd.HorovodInternalError, match=r"another optimizer.*together"):
        (others if RANK else ours).step()
    ours.step()
    others.step()
    is_all(torch.cat([first, second]), -MEAN)


@needs_peers
def test_reading_for_an_optimizer_that_another_rank_has_dropped_is_an_error():
    weight, optimizer = started(lambda some: hvd.DistributedOptimizer(torch.optim.SGD(some, 1)))
    if RANK:
        del optimizer
        gc.collect()
    with pytest.raises(hvd.HorovodInternalError, match="an optimizer that another rank does not"):
        hvd.allreduce(tensor(1.0), name="meanwhile") if RANK else weight.grad.norm()
    if RANK == 0:
        hvd.allreduce(tensor(1.0), name="meanwhile")
    hvd.barrier()


@needs_peers
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_an_averaged_gradient_cannot_be_differentiated(make):
    weight = parameter(4)
    optimizer = make([weight])
    (weight.pow(3).sum() * (RANK + 1)).backward(create_graph=True)
    is_all(weight.grad, 3 * MEAN)
    with pytest.raises(RuntimeError, match=r"create_graph=True.*torch.autograd.grad"):
        weight.grad.square().sum().backward()
    optimizer.zero_grad()


@needs_peers
@needs_scaler
@only_fused
@pytest.mark.parametrize("unscales", [False, True])
def test_unequal_loss_scales_are_refused(make, unscales):
    weight, scaling = parameter(4, 0.0), scaler()
    optimizer = make([weight])
    if RANK == 0:
        scaling.load_state_dict(scaling.state_dict() | {"scale": 1024.0})
    scaling.scale(weight.sum()).backward()
    if unscales:
        scaling.unscale_(optimizer)
    with pytest.raises(hvd.HorovodInternalError, match=r"scale.* rank \d"):
        scaling.step(optimizer)
    is_all(weight, 0)


@needs_peers
@only_fused
def test_saving_on_one_rank_before_a_barrier_fails_at_once(make):
    weight, optimizer = started(make)
    optimizer.step()
    if RANK == 0:
        with pytest.raises(hvd.HorovodInternalError, match="All ranks must call state_dict"):
            optimizer.state_dict()
    hvd.barrier()
    train(weight, optimizer, lambda *_: weight.sum(), [0])
    is_all(weight, -MEAN - 1)
