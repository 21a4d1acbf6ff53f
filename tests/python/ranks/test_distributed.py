"""Compares DistributedOptimizer with the plain optimizer in one process, on the global batch."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from common import (
    DEVICE,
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
    network,
    parameter,
    same_weights,
    scaler,
    tensor,
    train,
)
from torch import nn

import halay.torch as hvd

MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def pair(make=MOMENTUM, build=network, **options):
    model, ref_model = build(), build()
    return (
        model,
        hvd.DistributedOptimizer(make(model.parameters()), model.named_parameters(), **options),
        ref_model,
        make(ref_model.parameters()),
    )


class Doubling:
    compress = staticmethod(lambda grad: (grad * 2, 2))
    decompress = staticmethod(lambda grad, factor: grad / factor)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": 2},
        {"groups": 99},
        {"gradient_predivide_factor": 4.0},
        {"compression": Doubling},
    ],
)
def test_it_matches_one_process_on_the_global_batch(options, set_to_none):
    model, ours, ref_model, theirs = pair(
        build=lambda: network().to(memory_format=torch.channels_last), **options
    )
    assert isinstance(ours, torch.optim.SGD)
    train(model, ours, local_loss, set_to_none=set_to_none)
    matches_reference(model, ref_model, theirs)


@needs_peers
def test_compression_rounds_and_a_sum_is_a_sum():
    model, ours, ref_model, _ = pair(compression=hvd.Compression.fp16, op=hvd.Sum)
    local_loss(model, 0).backward()
    ours.synchronize()
    (SIZE * global_loss(ref_model, 0)).backward()
    close(model[5].bias.grad, ref_model[5].bias.grad, 2e-3)
    close(model[5].bias.grad, model[5].bias.grad.half().float(), 0)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_state_schedulers_and_step_hooks_carry_over():
    model, ref_model = network(), network()
    ours, theirs = MOMENTUM(model.parameters()), MOMENTUM(ref_model.parameters())
    calls = []
    ours.register_step_post_hook(lambda *_: calls.append(1))
    train(model, ours, global_loss, [0])
    train(ref_model, theirs, global_loss, [0])
    schedulers = [torch.optim.lr_scheduler.StepLR(one, 1) for one in (ours, theirs)]
    ours = hvd.DistributedOptimizer(ours)
    hvd.broadcast_optimizer_state(ours, 0)
    assert type(copy.deepcopy(ours)) is torch.optim.SGD

    for step in (1, 2):
        train(model, ours, local_loss, [step])
        train(ref_model, theirs, global_loss, [step])
        for scheduler in schedulers:
            scheduler.step()
    same_weights(model, ref_model)
    assert len(calls) == 3


@needs_peers
def test_accumulation_and_clipping():
    model, ours, ref_model, theirs = pair(backward_passes_per_step=2)
    for step in range(2):
        local_loss(model, step).backward()
        global_loss(ref_model, step).backward()
    ours.synchronize()
    for one in (model, ref_model):
        nn.utils.clip_grad_norm_(one.parameters(), 0.1)
    with ours.skip_synchronize():
        ours.step()
    theirs.step()
    same_weights(model, ref_model)


@needs_peers
def test_misuse_is_reported():
    model, ours, _, _ = pair()
    local_loss(model, 0).backward()
    ours.synchronize()
    with pytest.warns(UserWarning, match=r"^optimizer.step\(\) called without optimizer.skip_sync"):
        ours.step()
    for options, message in [
        ({"named_parameters": list(model.named_parameters())[1:]}, "lacks parameter 0"),
        ({"named_parameters": [("w", p) for p in model.parameters()]}, "repeats"),
        ({"named_parameters": model.parameters()}, "pairs"),
        ({"groups": 0}, "groups must be"),
        ({"backward_passes_per_step": 0}, "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(MOMENTUM(model.parameters()), **options)


def test_unused_frozen_and_tied_parameters():
    def build():
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(4))
        layers[1].weight = layers[0].weight
        layers[3].requires_grad_(False)
        return layers.to(DEVICE)

    def loss(layers, step, rank=RANK):
        layers[3].requires_grad_(step > 0)
        hidden = layers[3](layers[1](layers[0](full((2,), rank + 1.0))))
        return (layers[2](hidden) if rank == 0 else hidden).sum()

    model, ours, ref_model, theirs = pair(build=build)
    train(model, ours, loss)
    train(
        ref_model, theirs, lambda m, step: sum(loss(m, step, rank) for rank in range(SIZE)) / SIZE
    )
    same_weights(model, ref_model)


def test_a_new_optimizer_takes_over_from_one_that_is_still_alive():
    model, _earlier, ref_model, theirs = pair()
    train(model, hvd.DistributedOptimizer(MOMENTUM(model.parameters())), local_loss)
    matches_reference(model, ref_model, theirs)


def test_dividing_first_keeps_a_sum_in_range():
    weight = parameter(1)
    ours = hvd.DistributedOptimizer(MOMENTUM([weight]), gradient_predivide_factor=SIZE)
    (weight * 2.0**127).backward()
    ours.synchronize()
    close(weight.grad, tensor([2.0**127]))


@needs_scaler
def test_a_rank_with_no_gradient_unscales_the_average_too():
    weight, other = parameter(1, 0.0), parameter(1, 0.0)
    ours, scaling = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1)), scaler()
    for factor in (torch.inf, SIZE):
        weight.grad = None
        scaling.scale(other if RANK else weight * factor).backward()
        scaling.step(ours)
        scaling.update()
    assert weight.item() == -1


def test_two_optimizers_may_use_the_same_names():
    first, ours, ref_model, theirs = pair()
    second, others, _, _ = pair()
    (local_loss(first, 0) + local_loss(second, 0)).backward()
    ours.step()
    others.step()
    train(ref_model, theirs, global_loss, [0])
    same_weights(first, ref_model)
    same_weights(second, ref_model)


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_gradients(sparse_as_dense):
    def build():
        torch.manual_seed(0)
        return nn.Embedding(SIZE + 5, 2, sparse=True).to(DEVICE)

    model, ours, ref_model, theirs = pair(
        lambda params: torch.optim.SparseAdam(list(params)), build, sparse_as_dense=sparse_as_dense
    )
    train(model, ours, lambda m, _: m(tensor([RANK, SIZE])).square().sum())
    matches_reference(
        model,
        ref_model,
        theirs,
        loss=lambda m, _: m(tensor([*range(SIZE), *[SIZE] * SIZE])).square().sum() / SIZE,
    )


def test_an_optimizer_that_needs_a_closure():
    model, ours, ref_model, theirs = pair(
        partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    )

    def evaluate(one, optimizer, loss):
        optimizer.zero_grad()
        value = loss(one, 0)
        value.backward()
        return value.detach()

    ours.step(partial(evaluate, model, ours, local_loss))
    theirs.step(partial(evaluate, ref_model, theirs, global_loss))
    same_weights(model, ref_model, 1e-3)


@needs_scaler
@pytest.mark.filterwarnings("error:.*skip_synchronize")
@pytest.mark.parametrize("recipe", ["plain", "unscale first", "horovod's"])
def test_an_overflow_on_one_rank_makes_all_scalers_skip(recipe):
    model, ours, ref_model, theirs = pair()
    scaling = scaler()
    for step in range(3):
        ours.zero_grad()
        scaling.scale(
            local_loss(model, step) * (torch.inf if (step, RANK) == (1, LAST) else 1)
        ).backward()
        if recipe == "horovod's":
            ours.synchronize()
        if recipe != "plain":
            scaling.unscale_(ours)
        with ours.skip_synchronize() if recipe == "horovod's" else nullcontext():
            scaling.step(ours)
        scaling.update()
    matches_reference(model, ref_model, theirs, [0, 2])
    assert scaling.get_scale() == 128


def test_ranks_with_fewer_batches_join():
    model, ours, ref_model, theirs = pair()
    train(model, ours, local_loss, range(1 + (RANK == LAST)))
    hvd.broadcast_parameters(model.state_dict(), hvd.join())
    matches_reference(
        model,
        ref_model,
        theirs,
        range(2),
        lambda m, step: local_loss(m, 1, LAST) / SIZE if step else global_loss(m, 0),
    )
