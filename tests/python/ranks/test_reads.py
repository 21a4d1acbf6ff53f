"""A gradient is averaged when the program first reads it, whatever the other ranks are doing."""

import copy
import gc

import pytest
import torch
from common import (
    DEVICE,
    LAST,
    RANK,
    SIZE,
    TOTAL,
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
    tensor,
    train,
)
from either_optimizer import (
    LIMIT,
    MEAN,
    backward,
    clip,
    clipped_step,
    clips_either_way,
    is_all,
    only_fused,
    only_wrapped,
    pair,
    started,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import halay.torch as hvd

pytest_plugins = ["either_optimizer"]


# ---- What is a read.

READS = {
    "item": lambda grad: grad[0].item(),
    "tolist": lambda grad: grad.tolist()[0],
    "numpy": lambda grad: pytest.importorskip("numpy").asarray(grad.cpu())[0],
    "data": lambda grad: grad.data.max(),
    "detach": lambda grad: grad.detach().clone()[0],
    "alias of an alias": lambda grad: grad.data.detach().min(),
    "norm": lambda grad: grad.norm() / 2,
    "view": lambda grad: grad.view(2, 2)[1, 1],
    "right operand": lambda grad: (full((4,), 0.0) + grad)[0],
    "keyword": lambda grad: torch.add(full((4,), 0.0), other=grad)[0],
    "list": lambda grad: torch.cat([grad, grad])[5],
    "foreach": lambda grad: torch._foreach_norm([grad])[0] / 2,
    "iteration": lambda grad: sum(grad) / 4,
    "printing": lambda grad: repr(grad).split("[")[1].split(",")[0],
    "deepcopy": lambda grad: copy.deepcopy(grad)[0],
    "collective": lambda grad: hvd.allreduce(grad, op=hvd.Max)[0],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("make", ["fused", "wrapped"], indirect=True)
def test_a_read_gives_the_average(make, read):
    weight, optimizer = started(make)
    grad = weight.grad
    assert float(read(grad)) == pytest.approx(MEAN)
    assert weight.grad is grad
    assert type(grad) is torch.Tensor
    optimizer.step()
    is_all(weight, -MEAN)


@needs_peers
def test_only_the_first_read_reduces(make, reductions):
    first, second = parameter(2), parameter(3)
    optimizer = make([first, second])
    backward(first, second)
    is_all(first.grad, MEAN)
    is_all(second.grad, MEAN)
    optimizer.step()
    assert len(reductions) == 1


# Each goes with the number of backward passes that the gradient holds afterwards.
NOT_READS = {
    "is None": (lambda model, _: model[0].grad is None, 1),
    "metadata": (
        lambda model, _: (model[0].grad.shape, model[0].grad.dtype, len(model[0].grad)),
        1,
    ),
    "zeros_like": (lambda model, _: torch.zeros_like(model[0].grad), 1),
    "backward": (lambda model, _: backward(model[0]), 2),
    "autograd.grad": (lambda model, _: torch.autograd.grad(model[0].sum(), model[0]), 1),
    "Module.to": (lambda model, _: RANK == 0 and model.to(DEVICE), 1),
    "Module.double": (lambda model, _: RANK == 0 and model.double().float(), 1),
    "zero_grad": (lambda _, optimizer: optimizer.zero_grad(), 0),
    "zero_grad in place": (lambda _, optimizer: optimizer.zero_grad(set_to_none=False), 0),
    "Module.zero_grad": (lambda model, _: model.zero_grad(), 0),
    "Module.zero_grad in place": (lambda model, _: model.zero_grad(set_to_none=False), 0),
    "zero_": (lambda model, _: model[0].grad.zero_(), 0),
    "data.zero_": (lambda model, _: model[0].grad.data.zero_(), 0),
    "detach.zero_": (lambda model, _: model[0].grad.detach().zero_(), 0),
}


@pytest.mark.parametrize(("action", "passes"), NOT_READS.values(), ids=NOT_READS)
def test_what_needs_no_values_reduces_nothing(make, reductions, action, passes):
    weight, optimizer = started(make)
    action(nn.ParameterList([weight]), optimizer)
    backward(weight)
    assert not reductions
    optimizer.step()
    is_all(weight, -MEAN * (passes + 1))


def test_a_hook_in_the_backward_pass_sees_this_ranks_gradient(make):
    weight, optimizer = started(make)
    seen = []
    weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad[0].item()))
    backward(weight)
    optimizer.step()
    assert seen == [2 * (RANK + 1)]
    is_all(weight, -2 * MEAN)


@pytest.mark.parametrize(
    "double",
    [
        lambda weight: weight.grad.mul_(2),
        lambda weight: weight.grad.data.mul_(2),
        lambda weight: setattr(weight, "grad", weight.grad * 2),
        lambda weight: setattr(weight.grad, "data", weight.grad.data * 2),
    ],
    ids=["in place", "through data", "new gradient", "new data"],
)
def test_the_step_uses_a_changed_gradient(make, double):
    weight, optimizer = started(make)
    double(weight)
    optimizer.step()
    is_all(weight, -2 * MEAN)


# ---- One rank reads alone.


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda: None,
        lambda: is_all(hvd.allreduce(tensor(RANK + 1.0)), MEAN),
        lambda: hvd.synchronize(hvd.allreduce_async(tensor(1.0))),
        lambda: hvd.allgather_object(RANK),
        lambda: hvd.broadcast(tensor(1.0), 0),
        hvd.barrier,
    ],
    ids=["step", "allreduce", "synchronize", "allgather_object", "broadcast", "barrier"],
)
def test_the_other_ranks_serve_a_read_from_their_next_call(make, meanwhile):
    weight, optimizer = started(make)
    if RANK == LAST:
        is_all(weight.grad, MEAN)
    meanwhile()
    optimizer.step()
    is_all(weight, -MEAN)


def test_the_other_ranks_serve_a_read_from_another_optimizers_step(make):
    (first, ours), (second, others) = started(make), started(make)
    if RANK == 0:
        is_all(second.grad, MEAN)
    ours.step()
    others.step()
    is_all(torch.cat([first, second]), -MEAN)


def test_two_ranks_may_read_different_optimizers(make):
    (first, ours), (second, others) = started(make), started(make)
    is_all((second if RANK else first).grad, MEAN)
    ours.step()
    others.step()
    is_all(torch.cat([first, second]), -MEAN)


def test_joined_ranks_serve_a_read(make):
    weight = parameter(4, 0.0)
    optimizer = make([weight])
    if RANK == 0:
        backward(weight)
        is_all(weight.grad, 1 / SIZE)
        optimizer.step()
    hvd.join()
    is_all(hvd.broadcast(weight.detach(), 0), -1 / SIZE)


def test_one_rank_may_read_after_every_micro_batch(make):
    weight, optimizer = started(make)
    for _ in range(2):
        if RANK == 0:
            weight.grad.norm()
        backward(weight)
    optimizer.step()
    is_all(weight, -3 * MEAN)


@clips_either_way
def test_all_ranks_clip_after_one_has_read_between_micro_batches(make, by_method):
    model, ours, ref_model, theirs = pair(make)
    local_loss(model, 0).backward()
    if RANK == 0:
        model[5].bias.grad.norm()
    local_loss(model, 1).backward()
    norm = clip(model, ours, by_method)
    ours.step()
    loss = global_loss(ref_model, 0) + global_loss(ref_model, 1)
    expected = clipped_step(ref_model, theirs, loss)
    same_weights(model, ref_model)
    close(norm, expected)


def test_all_ranks_may_read_after_every_micro_batch(make):
    weight, optimizer = started(make)
    for passes in (1, 2):
        is_all(weight.grad, passes * MEAN)
        backward(weight)
    optimizer.step()
    is_all(weight, -3 * MEAN)


# ---- Clipping when the ranks' batches differ.


@clips_either_way
def test_clipping_while_other_ranks_have_joined(make, by_method):
    model, ours, ref_model, theirs = pair(make)
    for step in range(3 if RANK == LAST else 1):
        ours.zero_grad()
        local_loss(model, step).backward()
        clip(model, ours, by_method)
        ours.step()
    hvd.join()
    if not isinstance(ours, hvd.optim.FusedOptimizer):
        hvd.broadcast_parameters(model.state_dict(), LAST)
    clipped_step(ref_model, theirs, global_loss(ref_model, 0))
    for step in (1, 2):
        clipped_step(ref_model, theirs, local_loss(ref_model, step, LAST) / SIZE)
    same_weights(model, ref_model)


@clips_either_way
@pytest.mark.parametrize("set_to_none", [True, False])
def test_clipping_while_a_rank_has_no_batch(make, by_method, set_to_none):
    model, ours, ref_model, theirs = pair(make)
    for step, workers in enumerate([[0], range(SIZE), [LAST]]):
        ours.zero_grad(set_to_none)
        if RANK in workers:
            local_loss(model, step).backward()
        clip(model, ours, by_method)
        ours.step()
        loss = sum(local_loss(ref_model, step, rank) for rank in workers) / SIZE
        clipped_step(ref_model, theirs, loss)
    same_weights(model, ref_model)


@clips_either_way
def test_clipping_covers_gradients_that_only_other_ranks_have(make, by_method):
    shared, rare, unused = model = nn.ParameterList(parameter(1, 0.0) for _ in range(3))
    optimizer = make(model.parameters())
    (3 * shared + (4 * SIZE * rare if RANK == LAST else 0)).backward()
    norm = clip(model, optimizer, by_method)
    optimizer.step()
    close(norm, tensor(5.0))
    close(torch.cat([shared, rare, unused]), tensor([-0.6, -0.8, 0]) * LIMIT)
    assert unused.grad is None


@clips_either_way
def test_clipping_after_unequal_numbers_of_micro_batches(make, by_method):
    model, ours, ref_model, theirs = pair(make, passes=2)
    for step in range(RANK + 1):
        local_loss(model, step).backward()
    norm = clip(model, ours, by_method)
    ours.step()
    losses = [local_loss(ref_model, step, rank) for rank in range(SIZE) for step in range(rank + 1)]
    close(norm, clipped_step(ref_model, theirs, sum(losses) / SIZE))
    same_weights(model, ref_model)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by_module", [False, True])
def test_clipping_covers_an_optimizer_that_this_ranks_pass_missed(make, by_module, set_to_none):
    rare, shared = model = nn.ParameterList(parameter(1, 0.0) for _ in range(2))
    optimizers = make([shared]), make([rare])
    for users in ([0], range(SIZE), [LAST]):
        for one in [model] if by_module else optimizers:
            one.zero_grad(set_to_none)
        (3 * shared + (4 * SIZE / len(users) * rare if RANK in users else 0)).backward()
        close(clip_grad_norm_(model.parameters(), 1), tensor(5.0))
        for optimizer in optimizers:
            optimizer.step()
    close(torch.cat([shared, rare]), tensor([-1.8, -2.4]))


@only_wrapped
def test_a_pass_leaves_alone_what_another_optimizer_has_stepped_with(make):
    first, ours = started(make, op=hvd.Sum)
    ours.step()
    _, others = started(make)
    is_all(first.grad, TOTAL)
    others.step()


def test_a_new_optimizer_takes_over_unread_gradients(make):
    weight, _earlier = started(make)
    weight.grad.zero_()
    optimizer = make([weight])
    if RANK == 0:
        backward(weight, factor=SIZE)
    clip_grad_norm_([weight], 1)
    optimizer.step()
    is_all(weight, -0.5)


def test_a_rank_without_a_batch_clips_a_gradient_that_it_never_had(make):
    shared, late = parameter(1, 0.0), parameter(1, 0.0).requires_grad_(False)
    optimizer = make([shared, late])
    backward(shared)
    shared.grad.zero_()
    late.requires_grad_()
    if RANK == 0:
        ((3 * shared + 4 * late) * SIZE).backward()
    clip_grad_norm_([shared, late], 1)
    optimizer.step()
    close(torch.cat([shared, late]), tensor([-0.6, -0.8]))


def test_ranks_clip_to_the_same_bits_though_only_one_knows_of_the_unused_parameters(make):
    weights = [parameter(3) for _ in range(24)]
    optimizer = make(weights)
    generator = torch.Generator().manual_seed(RANK)
    for _ in range(8):
        optimizer.zero_grad()
        (torch.cat(weights[::2]) @ torch.randn(36, generator=generator).to(DEVICE)).backward()
        if RANK == 0:
            weights[0].grad.norm()
        clip_grad_norm_(weights, 1)
        optimizer.step()
    own = torch.cat(weights).detach()
    close(own, hvd.broadcast(own, 0), 0)


# ---- Old gradients.


def test_after_the_step_all_ranks_read_the_average(make):
    weight, optimizer = started(make)
    optimizer.step()
    is_all(weight.grad, MEAN)


def test_a_gradient_that_is_never_zeroed_keeps_accumulating(make):
    weight, optimizer = started(make)
    optimizer.step()
    backward(weight)
    optimizer.step()
    is_all(weight, -3 * MEAN)


@pytest.mark.parametrize("keep", [lambda grad: grad, torch.Tensor.detach], ids=["itself", "alias"])
def test_a_gradient_kept_over_zero_grad_is_the_average(make, keep):
    weight, optimizer = started(make)
    kept = keep(weight.grad)
    optimizer.zero_grad()
    backward(weight, factor=3)
    is_all(kept, MEAN)
    optimizer.step()
    is_all(weight, -3 * MEAN)


def test_after_the_step_all_ranks_read_a_gradient_that_only_one_made(make):
    shared, rare = parameter(2), parameter(2)
    optimizer = make([shared, rare])
    backward(shared) if RANK else backward(shared, rare)
    optimizer.step()
    is_all(rare.grad, 1 / SIZE)


@only_fused
def test_only_a_fused_step_clips_without_changing_the_gradient(make):
    weight, optimizer = started(make)
    optimizer.clip_grad_norm_(1)
    optimizer.step()
    is_all(weight, -0.5)
    is_all(weight.grad, MEAN if SIZE > 1 and isinstance(optimizer, hvd.optim.SGD) else 0.5)


@needs_peers
def test_one_rank_alone_cannot_read_a_gradient_kept_over_zero_grad(make):
    weight, optimizer = started(make)
    kept = weight.grad
    optimizer.zero_grad()
    backward(weight)
    if RANK == 0:
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 is in step.*on every rank"):
            kept.norm()
    optimizer.step()
    is_all(weight, -MEAN)


@needs_peers
@only_fused
def test_one_rank_alone_cannot_read_after_a_fused_step(make):
    weight, optimizer = started(make)
    optimizer.step()
    if RANK == 0:
        with pytest.raises(hvd.HorovodInternalError, match=r"before step\(\).*on every rank"):
            weight.grad.norm()
    hvd.barrier()
    is_all(weight.grad, MEAN)


@needs_peers
@only_fused
def test_ranks_cannot_read_different_gradients_after_a_fused_step(make):
    weights = [parameter(2), parameter(2)]
    optimizer = make(weights)
    (weights[0] + 3 * weights[1]).sum().backward()
    optimizer.step()
    with pytest.raises(hvd.HorovodInternalError, match="of another parameter"):
        weights[RANK % 2].grad.norm()
    is_all(weights[1].grad, 3)


def test_all_ranks_may_read_after_the_step_what_one_has_read_before_it(make):
    weight, optimizer = started(make)
    if RANK == 0:
        weight.grad.norm()
    optimizer.step()
    is_all(weight.grad, MEAN)
    hvd.barrier()


@only_wrapped
def test_one_rank_alone_may_read_after_a_wrapped_step(make):
    weight, optimizer = started(make)
    optimizer.step()
    if RANK == 0:
        is_all(weight.grad, MEAN)


# ---- The optimizer's own clip_grad_norm_.


@pytest.mark.parametrize("readers", [[0], range(SIZE)], ids=["one", "all"])
@pytest.mark.parametrize("moment", ["before the step", "after the step", "at the end"])
def test_the_norm_may_be_read_at_any_time(make, moment, readers):
    model, ours, ref_model, theirs = pair(make)
    norms, expected = [], []
    for step in range(3):
        expected.append(clipped_step(ref_model, theirs, global_loss(ref_model, step)))
        ours.zero_grad()
        local_loss(model, step).backward()
        norms.append(ours.clip_grad_norm_(LIMIT))
        if RANK in readers and moment == "before the step":
            close(norms[-1], expected[-1])
        ours.step()
        if RANK in readers and moment == "after the step":
            close(norms[-1], expected[-1])
    if RANK in readers:
        close(norms, expected)
    same_weights(model, ref_model)


@pytest.mark.parametrize("make", ["fused"], indirect=True)
def test_the_norm_outlives_its_optimizer(make):
    weight, optimizer = started(make)
    norm = optimizer.clip_grad_norm_(1)
    optimizer.step()
    del optimizer
    gc.collect()
    make([weight])
    close(norm, tensor(2 * MEAN))


@only_fused
def test_a_fused_clip_needs_no_allreduce_and_lasts_one_step(make, reductions):
    weight, optimizer = started(make)
    norm = optimizer.clip_grad_norm_(1)
    optimizer.step()
    train(weight, optimizer, lambda *_: weight.sum() * (RANK + 1), [0])
    close(norm, tensor(2 * MEAN))
    is_all(weight, -0.5 - MEAN)
    assert not reductions


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda weight, _: weight.grad.mul_(3), -1.5),
        (lambda _, optimizer: close(optimizer.clip_grad_norm_(0.5), tensor(1.0)), -0.25),
        (lambda weight, _: weight.grad.zero_(), 0),
        (lambda weight, _: setattr(weight, "grad", full((4,), 7.0)), -7),
    ],
    ids=["scaled", "clipped again", "zeroed", "replaced"],
)
def test_what_follows_a_clip_acts_on_the_clipped_gradient(make, then, expected):
    weight, optimizer = started(make)
    norm = optimizer.clip_grad_norm_(1)
    then(weight, optimizer)
    optimizer.step()
    is_all(weight, expected)
    close(norm, tensor(2 * MEAN))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by_module", [False, True])
def test_a_clip_is_dropped_with_its_batch(make, by_module, set_to_none):
    weight, optimizer = started(make)
    optimizer.clip_grad_norm_(1)
    (nn.ParameterList([weight]) if by_module else optimizer).zero_grad(set_to_none)
    backward(weight)
    optimizer.step()
    is_all(weight, -MEAN)


# ---- Checkpointing, which nests backward passes.


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("span", [(0, 3), (3, 6), (0, 6)], ids=str)
def test_checkpointed_layers(make, span, is_reentrant):
    model, ours, ref_model, theirs = pair(make)
    start, end = span

    def forward(inputs):
        hidden = model[:start](inputs.requires_grad_())
        return model[end:](checkpoint(model[start:end], hidden, use_reentrant=is_reentrant))

    forward.parameters = model.parameters
    for step in range(2):
        norm = clipped_step(model, ours, local_loss(forward, step))
        close(norm, clipped_step(ref_model, theirs, global_loss(ref_model, step)))
    train(forward, ours, local_loss, [2])
    matches_reference(model, ref_model, theirs, [2])


def test_a_weight_that_two_reentrant_checkpoints_share(make):
    weight = parameter(4)
    optimizer = make([weight])
    hidden = full((4,), RANK + 1.0, requires_grad=True)
    for _ in range(2):
        hidden = checkpoint(weight.mul, hidden, use_reentrant=True)
    hidden.sum().backward()
    optimizer.step()
    is_all(weight, 1 - 2 * MEAN)


# ---- Gradients that the optimizer's own passes did not make.


@needs_peers
def test_clipping_parameters_of_no_optimizer_is_refused(make):
    trained, other = parameter(1, 0.0), parameter(1, 0.0)
    optimizer = make([trained])
    backward(trained, other)
    with pytest.raises(ValueError, match=r"in no Halay optimizer.*freeze"):
        clip_grad_norm_([other, trained], 0.5)
    clip_grad_norm_([trained], 0.5)
    optimizer.step()
    is_all(trained, -0.5)


def test_a_gradient_that_is_replaced_after_a_read_is_averaged(make):
    weight, optimizer = started(make)
    weight.grad.norm()
    weight.grad = full((4,), 2.0 * (RANK + 1))
    optimizer.step()
    is_all(weight, -2 * MEAN)


@clips_either_way
def test_a_gradient_that_is_replaced_after_a_read_is_averaged_before_a_clip(make, by_method):
    weight, optimizer = started(make)
    weight.grad.norm()
    weight.grad = full((4,), 2.0 * (RANK + 1))
    if not by_method:
        optimizer.synchronize()
    norm = clip(nn.ParameterList([weight]), optimizer, by_method)
    with optimizer.skip_synchronize():
        optimizer.step()
    close(norm, tensor(4 * MEAN))
    is_all(weight, -LIMIT / 2)


@pytest.mark.parametrize(
    "halve",
    [
        lambda param: param.grad.mul_(0.5),
        lambda param: setattr(param, "grad", param.grad / 2),
        lambda param: nn.utils.clip_grad_value_(param, 0.5),
    ],
)
def test_a_gradient_is_none_only_if_no_rank_has_it(make, halve):
    unused, rare, common = weights = [parameter(2) for _ in range(3)]
    optimizer = make(weights, {"lr": 1, "weight_decay": 0.25})
    (common.sum() + (SIZE * rare.sum() if RANK == LAST else 0)).backward()
    for param in [param for param in weights if param.grad is not None]:
        halve(param)
    optimizer.step()
    assert unused.grad is None
    assert {type(param) for param in weights} == {nn.Parameter}
    close(torch.stack(weights)[:, 0], tensor([1, 0.25, 0.25]))


@needs_scaler
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_scaler_with_an_unused_parameter(make, reductions, unscales_first):
    unused, used = parameter(1), parameter(1)
    optimizer, scaling = make([unused, used]), scaler()
    scaling.scale(used.sum()).backward()
    if unscales_first:
        scaling.unscale_(optimizer)
    scaling.step(optimizer)
    assert (unused.item(), used.item()) == (1, 0)
    assert bool(reductions) == (
        SIZE > 1 and (unscales_first or type(optimizer) is not hvd.optim.SGD)
    )


@needs_peers
def test_a_lone_reader_that_zeroes_through_data_is_refused(make):
    weights = [parameter(2), parameter(2)]
    optimizer = make(weights)
    backward(*weights)
    if RANK == 0:
        weights[0].grad.norm()
    hvd.barrier()
    for weight in weights:
        weight.grad.data.zero_()
    with pytest.raises(RuntimeError, match="changed or dropped"):
        backward(*weights)
    train(weights, optimizer, lambda *_: weights[0].sum(), [0])
    is_all(weights[0], 0)


def test_horovods_recipe_for_clipping(make):
    weight, optimizer = started(make)
    optimizer.synchronize()
    clip_grad_norm_([weight], 1)
    with optimizer.skip_synchronize():
        optimizer.step()
    is_all(weight, -0.5)


@pytest.mark.skipif(SIZE < 3, reason="only for three ranks or more")
def test_a_lone_read_in_a_process_set():
    members = hvd.add_process_set([0, LAST])
    weight = parameter(4, 0.0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), process_set=members)
    if members.included():
        backward(weight)
        if RANK == 0:
            is_all(weight.grad, (1 + SIZE) / 2)
        hvd.barrier(members)
        optimizer.step()
        is_all(weight, -(1 + SIZE) / 2)
    hvd.remove_process_set(members)
