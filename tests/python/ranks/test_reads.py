"""A gradient is averaged when the program first reads it, whatever the other ranks are doing."""

import copy
import gc
from contextlib import nullcontext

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
    network,
    parameter,
    same_weights,
    scaler,
    tensor,
    train,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import halay.torch as hvd
from halay.torch._reducer import Reducer

MEAN = TOTAL / SIZE  # of RANK + 1
MOMENTUM = {"lr": 0.1, "momentum": 0.9}
LIMIT = 0.05  # below the norm of any of the network's gradients
only_fused = pytest.mark.parametrize("make", ["fused", "fused-overlap"], indirect=True)
only_wrapped = pytest.mark.parametrize("make", ["wrapped", "wrapped-overlap"], indirect=True)
only_overlap = pytest.mark.parametrize("make", ["fused-overlap", "wrapped-overlap"], indirect=True)
clips_either_way = pytest.mark.parametrize("by_method", [False, True])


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


# ---- What cannot be right is an error.


@needs_peers
@only_fused
def test_a_pass_between_the_fused_clip_and_the_step_is_refused(make):
    weight, optimizer = started(make)
    norm = optimizer.clip_grad_norm_(1)
    with pytest.raises(RuntimeError, match="clip after the last pass"):
        backward(weight)
    with pytest.raises(RuntimeError, match="never computed"):
        norm.item()
    train(weight, optimizer, lambda *_: weight.sum(), [0])
    is_all(weight, -1)


@needs_peers
@only_wrapped
def test_adding_to_a_sum_that_was_read_is_refused(make):
    weight, optimizer = started(make, op=hvd.Sum)
    is_all(weight.grad, TOTAL)
    with pytest.raises(RuntimeError, match=r"op=hvd.Sum.*only after the last pass"):
        backward(weight)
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
    with pytest.raises(hvd.HorovodInternalError, match=r"changed or dropped.*synchronize"):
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


# ---- Overlap, when the guess of the last pass is wrong.


@only_overlap
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("guess", [1, 2, 3])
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
def test_overlap_with_parameters_that_come_and_go(make):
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
        run(lambda weights: make(weights, settings), [RANK]),
        run(lambda weights: torch.optim.SGD(weights, **settings), range(SIZE)),
    )


@needs_scaler
@only_overlap
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("guess", [1, 2])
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
