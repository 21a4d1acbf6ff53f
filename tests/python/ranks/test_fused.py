"""Compares halay.torch.optim with PyTorch's and timm's optimizers on the global batch."""

import copy
import gc

import pytest
import torch
from common import (
    DEVICE,
    LAST,
    ON_GPU,
    RANK,
    SIZE,
    close,
    global_loss,
    local_loss,
    matches_reference,
    needs_peers,
    needs_scaler,
    network,
    parameter,
    same_weights,
    scaler,
    train,
)

import halay.torch as hvd
from halay.torch import optim

# A large eps keeps the rounding of tiny gradients from deciding the update.
ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
CASES = [
    ("AdamW", ADAM),
    ("AdamW", ADAM | {"betas": (0.5, 0.9), "maximize": True}),
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Lamb", ADAM),
    ("Lamb", ADAM | {"bias_correction": False, "trust_clip": True, "max_grad_norm": None}),
    ("Adam", ADAM),
    ("Adam", ADAM | {"betas": (0.5, 0.9), "maximize": True}),
    ("Adam", {"eps": 1e-4}),
]


def reference_class(name):
    return getattr(pytest.importorskip("timm.optim") if name == "Lamb" else torch.optim, name)


def groups(model):
    weights = [param for param in model.parameters() if param.dim() > 1]
    biases = [param for param in model.parameters() if param.dim() == 1]
    return [{"params": weights}, {"params": biases, "lr": 0.02, "weight_decay": 0}]


def pair(name="AdamW", values=ADAM, **options):
    model, ref_model = network(RANK).to(memory_format=torch.channels_last), network()
    return (
        model,
        getattr(optim, name)(groups(model), **values, **options),
        ref_model,
        reference_class(name)(groups(ref_model), **values),
    )


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("name", "values"), CASES)
def test_it_matches_the_reference_under_a_scheduler(name, values, set_to_none):
    model, ours, ref_model, theirs = pair(name, values)
    for one, optimizer, loss in ((model, ours, local_loss), (ref_model, theirs, global_loss)):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(one, optimizer, loss, [step], set_to_none=set_to_none)
            scheduler.step()
    same_weights(model, ref_model)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_adam_with_decoupled_decay_is_adamw_in_every_group():
    _, _, ref_model, theirs = pair()
    model = network()
    ours = optim.Adam(groups(model), **ADAM, decoupled_weight_decay=True)
    with pytest.raises(ValueError, match="is not the constructor"):
        ours.add_param_group({"params": parameter(1), "decoupled_weight_decay": False})
    train(model, ours, local_loss)
    matches_reference(model, ref_model, theirs)


@pytest.mark.parametrize(
    "options", [{}, {"backward_passes_per_step": 2}, {"strategy": "replicated"}]
)
def test_accumulation_and_clipping(options):
    model, ours, ref_model, theirs = pair(max_grad_norm=0.1, **options)
    for step in range(4):
        local_loss(model, step).backward()
        global_loss(ref_model, step).backward()
        if step % 2:
            norm = torch.nn.utils.clip_grad_norm_(ref_model.parameters(), 0.1)
            for one, optimizer in ((model, ours), (ref_model, theirs)):
                optimizer.step()
                one.zero_grad()
            assert ours.grad_norm == pytest.approx(norm.item(), 1e-4)
    same_weights(model, ref_model)


@pytest.mark.parametrize(("name", "values"), [CASES[0], CASES[3], CASES[5], CASES[7]])
def test_state_goes_to_the_reference_and_back(name, values):
    model, ours, ref_model, theirs = pair(name, values)
    train(model, ours, local_loss)
    ref_model.load_state_dict(model.state_dict())
    theirs.load_state_dict(ours.state_dict())
    train(ref_model, theirs, global_loss, [3])
    model, ours, _, _ = pair(name, values | {"lr": 5})
    ours.load_state_dict(theirs.state_dict())
    model.load_state_dict(ref_model.state_dict())
    train(model, ours, local_loss, [4])
    unbroken, reference = pair(name, values)[2:]
    train(unbroken, reference, global_loss, range(5))
    same_weights(model, unbroken)


def test_state_that_the_root_alone_loaded_is_broadcast():
    model, ours, ref_model, theirs = pair()
    theirs.param_groups[0]["lr"] = 0.003
    train(ref_model, theirs, global_loss)
    if RANK == SIZE - 1:
        model.load_state_dict(ref_model.state_dict())
        ours.load_state_dict(theirs.state_dict())
    hvd.broadcast_parameters(model.state_dict(), SIZE - 1)
    hvd.broadcast_optimizer_state(ours, SIZE - 1)
    train(model, ours, local_loss, [3])
    matches_reference(model, ref_model, theirs, [3])


def test_bfloat16_keeps_small_updates_through_a_reload_and_follows_new_weights():
    def start():
        weight = parameter(3, dtype=torch.bfloat16)
        return weight, optim.SGD([weight], lr=2**-10)

    def descend(steps):
        train(weight, ours, lambda w, _: w.sum(), range(steps))

    weight, ours = start()
    descend(2)
    saved = ours.state_dict()
    weight, ours = start()
    ours.load_state_dict(saved)
    descend(1)
    assert weight.tolist() == [1 - 2**-8] * 3
    with torch.no_grad():
        weight.fill_(4)
    descend(1)
    assert weight.tolist() == [4] * 3
    hvd.allreduce_(weight, op=hvd.Sum, postscale_factor=2)
    descend(1)
    assert weight.tolist() == [8 * SIZE] * 3


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_and_weights_may_be_pointed_elsewhere(set_to_none):
    model, ours, ref_model, theirs = pair()
    changes = [lambda m: m.double().float(), torch.nn.Module.share_memory, lambda m: m]
    for step, change in enumerate(changes):
        for one, optimizer in ((model, ours), (ref_model, theirs)):
            optimizer.zero_grad(set_to_none)
            global_loss(one, step).backward()
            one[5].bias.grad.data = one[5].bias.grad.data.clamp(-0.01, 0.01)
            optimizer.step()
            change(one)
    same_weights(model, ref_model)


def test_a_type_that_cannot_be_trained_is_refused_once_it_is_unfrozen():
    wide = parameter(1, dtype=torch.float64).requires_grad_(False)
    ours = optim.SGD([wide, parameter(1)])
    wide.requires_grad_()
    with pytest.raises(ValueError, match="not dense float32"):
        ours.step()


def test_parameters_that_are_unused_frozen_replaced_or_added():
    def run(make, ranks):
        a, b, c, d = (parameter(3) for _ in range(4))
        empty = parameter(0)
        optimizer = make([a, b, c.requires_grad_(False), empty], **ADAM)
        for step in range(4):
            c.requires_grad_(step > 1)
            if step == 1:
                a.data = a.data * 2
            if step == 2:
                optimizer.add_param_group({"params": d.requires_grad_(), "lr": 0.5})
            optimizer.zero_grad()
            terms = [(a * c * d * (b if rank == 0 and step else 1)).sum() for rank in ranks]
            d.grad = None
            (sum(terms) / len(terms)).backward()
            optimizer.step()
        return a, b, c, d

    close(run(optim.AdamW, [RANK]), run(torch.optim.AdamW, range(SIZE)))


@needs_scaler
@pytest.mark.parametrize("unscales_first", [False, True])
def test_an_overflow_on_one_rank_makes_all_skip(unscales_first):
    model, ours, ref_model, theirs = pair()
    scaling = scaler()
    for step in range(3):
        ours.zero_grad()
        scaling.scale(
            local_loss(model, step) * (torch.inf if (step, RANK) == (1, 0) else 1)
        ).backward()
        if unscales_first:
            scaling.unscale_(ours)
        scaling.step(ours)
        scaling.update()
    matches_reference(model, ref_model, theirs, [0, 2])


def take_a_bad_step(model, optimizer, step):
    """The gradient is finite, so GradScaler lets it pass, but its square is not."""
    optimizer.zero_grad()
    (local_loss(model, 0) + model[3].bias[0] * (1e30 if RANK == LAST else 0)).backward()
    if ON_GPU:
        step()
    with pytest.raises(FloatingPointError, match="in step 2 the gradient of 'parameter 1 of g"):
        (optimizer.state_dict if ON_GPU else step)()


@pytest.mark.parametrize("passes", [None, 1])
def test_with_clipping_a_bad_batch_can_be_dropped(passes):
    model, ours, ref_model, theirs = pair(max_grad_norm=1e6, backward_passes_per_step=passes)
    train(model, ours, local_loss, [0])
    take_a_bad_step(model, ours, ours.step)
    train(model, ours, local_loss, [1])
    matches_reference(model, ref_model, theirs, [0, 1])


@needs_scaler
def test_a_step_that_fails_leaves_no_stale_scale():
    model, ours, ref_model, theirs = pair()
    scaling = scaler()
    scaling.scale(local_loss(model, 0)).backward()
    ours.param_groups[0]["amsgrad"] = True
    with pytest.raises(ValueError, match="amsgrad"):
        scaling.step(ours)
    ours.param_groups[0]["amsgrad"] = False
    scaling.step(ours)
    matches_reference(model, ref_model, theirs, [0])


def test_loading_model_and_optimizer_recovers_from_non_finite_weights():
    model, ours, ref_model, theirs = pair()
    train(model, ours, local_loss, [0])
    weights, state = copy.deepcopy(model.state_dict()), ours.state_dict()
    take_a_bad_step(model, ours, ours.step)
    model.load_state_dict(weights)
    for call in (ours.step, ours.state_dict):
        with pytest.raises(FloatingPointError, match="load a checkpoint of both"):
            call()
    ours.load_state_dict(state)
    train(model, ours, local_loss, [1])
    matches_reference(model, ref_model, theirs, [0, 1])


def test_a_joined_rank_keeps_stepping():
    model, ours, ref_model, theirs = pair()
    train(model, ours, local_loss, range(1 + (RANK == 0)))
    hvd.join()
    matches_reference(
        model,
        ref_model,
        theirs,
        range(2),
        lambda m, step: local_loss(m, 1, 0) / SIZE if step else global_loss(m, 0),
    )


def test_weights_outlive_the_optimizer_and_pass_to_the_next():
    model, ours, ref_model, theirs = pair("SGD", {"lr": 0.1})
    train(model, ours, local_loss)
    earlier = model.state_dict()
    ours.close()
    with pytest.raises(hvd.HorovodInternalError, match="closed"):
        ours.step()
    train(model, optim.SGD(groups(model), lr=0.1), local_loss, [3])
    gc.collect()
    close(earlier, model.state_dict(), 0)
    matches_reference(model, ref_model, theirs, range(4))


def test_what_cannot_work_is_refused_and_changes_nothing():
    model, ours, ref_model, theirs = pair()
    for call, message in [
        (lambda: optim.AdamW(network().parameters(), amsgrad=True), "no amsgrad"),
        (lambda: optim.AdamW(network().parameters(), lr=-1), "lr"),
        (lambda: optim.AdamW(network().double().named_parameters()), "'0.weight' is not dense"),
        (lambda: hvd.DistributedOptimizer(ours), "averages gradients already"),
        (lambda: ours.add_param_group({"params": network().double().parameters()}), "not dense"),
        (lambda: ours.load_state_dict(theirs.state_dict() | {"state": {0: {"x": 1}}}), "needs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    train(model, ours, local_loss)
    matches_reference(model, ref_model, theirs)


@needs_peers
def test_ranks_that_differ_get_an_error_and_can_go_on():
    with pytest.raises(hvd.HorovodInternalError, match="'weight'"):
        optim.AdamW(torch.nn.Linear(2, RANK + 1).to(DEVICE).named_parameters())
    model, ours, ref_model, theirs = pair()
    train(model, ours, local_loss, [0])
    with pytest.raises(
        hvd.HorovodInternalError, match="must call state_dict" if RANK == 0 else "rank 0"
    ):
        ours.state_dict() if RANK == 0 else ours.step()
    train(model, ours, local_loss, [1])
    matches_reference(model, ref_model, theirs, range(2))


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_tensor_lr_stays_the_programs_on_every_rank(is_fused):
    lr = torch.tensor(0.01)
    optimizer = (optim.Adam if is_fused else torch.optim.Adam)(network().parameters(), lr=lr)
    lr.mul_(RANK + 1)
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr.item() == pytest.approx(0.01)


def test_a_clip_to_infinity_still_gives_the_norm():
    weight = torch.nn.Parameter(torch.zeros(4, device=DEVICE))
    optimizer = hvd.optim.SGD([weight], lr=1.0)
    weight.sum().backward()
    norm = optimizer.clip_grad_norm_(float("inf"))
    optimizer.step()
    assert (norm.item(), weight.tolist()) == (2, [-1] * 4)


def test_a_state_without_clipping_leaves_the_constructors():
    saved = optim.Adam(network().parameters()).state_dict()
    optimizer = optim.Adam(network().parameters(), max_grad_norm=0.1)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["max_grad_norm"] == 0.1
