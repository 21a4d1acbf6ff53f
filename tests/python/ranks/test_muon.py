"""hvd.optim.Muon beside torch.optim.Muon and AdamW in one process, on the whole batch."""

import copy
import platform
import shutil
import tempfile

import pytest
import torch
from common import (
    DEVICE,
    ON_GPU,
    RANK,
    SIZE,
    close,
    global_loss,
    local_loss,
    needs_scaler,
    network,
    same_weights,
    scaler,
    train,
)
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import halay.torch as hvd
from halay.torch._trainers import convert_optimizer

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")
EXACT = {"ns_dtype": torch.float32}


@pytest.fixture
def float32_pytorch(monkeypatch):
    """PyTorch's Muon has no option for its precision."""
    module = torch.optim._muon
    iterate = module._zeropower_via_newtonschulz

    def in_float32(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "bfloat16", torch.float32)
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            return iterate(*arguments)

    monkeypatch.setattr(module, "_zeropower_via_newtonschulz", in_float32)


def matrices(model):
    return [(name, param) for name, param in model.named_parameters() if param.ndim == 2]


def others(model):
    return [(name, param) for name, param in model.named_parameters() if param.ndim != 2]


def both(model, **options):
    groups = [{"params": others(model), "use_muon": False, "lr": 1e-3}, {"params": matrices(model)}]
    return hvd.optim.Muon(groups, lr=0.02, **options)


def train_reference(model, steps=range(3), max_norm=torch.inf, **options):
    muon = torch.optim.Muon(matrices(model), lr=0.02, **options)
    adamw = torch.optim.AdamW(others(model), weight_decay=options.get("weight_decay", 0.1))
    for step in steps:
        model.zero_grad()
        global_loss(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        muon.step()
        adamw.step()


@pytest.mark.usefixtures("float32_pytorch")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 3, "eps": 0.1},
    ],
)
def test_muon_and_adamw_share_one_clip(options):
    model, ref_model = network(), network()
    train(model, both(model, max_grad_norm=0.05, **EXACT, **options), local_loss)
    train_reference(ref_model, max_norm=0.05, **options)
    same_weights(model, ref_model)


@pytest.mark.usefixtures("float32_pytorch")
def test_one_scheduler_cycles_muons_momentum_and_adamws_beta1():
    def train_in_one_cycle(model, optimizers, loss):
        schedulers = [OneCycleLR(one, 0.01, total_steps=10) for one in optimizers]
        for step in range(4):
            model.zero_grad()
            loss(model, step).backward()
            for one in *optimizers, *schedulers:
                one.step()

    model, ref_model = network(), network()
    train_in_one_cycle(model, [both(model, weight_decay=0.01, **EXACT)], local_loss)
    muon = torch.optim.Muon(matrices(ref_model), weight_decay=0.01)
    train_in_one_cycle(ref_model, [muon, torch.optim.AdamW(others(ref_model))], global_loss)
    same_weights(model, ref_model)


def full_rank_loss(model, step, rank=RANK):
    """The iteration magnifies rounding errors in the directions that a gradient lacks."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    return model(torch.randn(200, 24, generator=generator).to(DEVICE)).square().mean()


def mean_full_rank_loss(model, step):
    return sum(full_rank_loss(model, step, rank) for rank in range(SIZE)) / SIZE


def linear():
    torch.manual_seed(0)
    return nn.Linear(24, 70, bias=False).to(DEVICE)


def test_either_precision_is_within_bfloat16s_error_of_pytorch():
    ref_model = linear()
    train(ref_model, torch.optim.Muon(ref_model.parameters(), lr=0.02), mean_full_rank_loss)
    change = (ref_model.weight - linear().weight).norm()
    models = {dtype: linear() for dtype in (None, torch.bfloat16, torch.float32)}
    for dtype, model in models.items():
        train(model, hvd.optim.Muon(model.parameters(), lr=0.02, ns_dtype=dtype), full_rank_loss)
        assert (model.weight - ref_model.weight).norm() < 0.03 * change
    has_mkl = platform.machine() == "x86_64" and torch.backends.mkl.is_available()
    if torch.cuda.get_device_capability()[0] >= 8 if ON_GPU else has_mkl:
        assert not models[torch.bfloat16].weight.equal(models[torch.float32].weight)


@pytest.mark.usefixtures("float32_pytorch")
def test_a_transposed_matrix_keeps_its_own_rows_and_columns():
    model, ref_model = linear(), linear()
    model.weight = nn.Parameter(model.weight.detach().t().contiguous().t())
    train(model, hvd.optim.Muon(model.parameters(), lr=0.02, **EXACT), full_rank_loss)
    train(ref_model, torch.optim.Muon(ref_model.parameters(), lr=0.02), mean_full_rank_loss)
    same_weights(model, ref_model)


@pytest.mark.usefixtures("float32_pytorch")
def test_state_moves_to_and_from_pytorch():
    model, ref_model = linear(), linear()
    ref_optimizer = torch.optim.Muon(ref_model.parameters(), lr=0.02, momentum=0.9)
    train(ref_model, ref_optimizer, mean_full_rank_loss, [0])
    model.load_state_dict(ref_model.state_dict())
    optimizer = hvd.optim.from_preset("muon", model.parameters(), **EXACT)
    optimizer.load_state_dict(ref_optimizer.state_dict())
    train(model, optimizer, full_rank_loss, [1])
    back = torch.optim.Muon(model.parameters())
    back.load_state_dict(optimizer.state_dict())
    optimizer.close()
    train(model, back, mean_full_rank_loss, [2])
    train(ref_model, ref_optimizer, mean_full_rank_loss, [1, 2])
    same_weights(model, ref_model)


def test_both_algorithms_resume_from_a_state_dict_and_from_a_checkpoint():
    folder = hvd.broadcast_object(tempfile.mkdtemp(dir=".") if RANK == 0 else None)
    model = network()
    optimizer = both(model, ns_steps=4)
    checkpoints = hvd.Checkpoints(folder, model=model, optimizer=optimizer)
    train(model, optimizer, local_loss, [0])
    checkpoints.save()
    checkpoints.close()
    weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    assert set(state["state"][0]) == {"step", "exp_avg", "exp_avg_sq"}
    assert set(state["state"][4]) == {"step", "momentum_buffer"}
    train(model, optimizer, local_loss, [1, 2])
    for uses_folder in False, True:
        resumed = network(seed=1)
        optimizer = both(resumed, strategy="replicated")
        if uses_folder:
            assert hvd.Checkpoints(folder, resumed, optimizer, loads_only=True).load()
        else:
            resumed.load_state_dict(weights)
            optimizer.load_state_dict(state)
        train(resumed, optimizer, local_loss, [1, 2])
        same_weights(resumed, model, 0)
    hvd.barrier()
    if RANK == 0:
        shutil.rmtree(folder)


@needs_scaler
@pytest.mark.usefixtures("float32_pytorch")
def test_an_overflow_in_one_algorithms_tensor_skips_both():
    model, ref_model, own_scaler = network(), network(), scaler()
    optimizer = both(model, **EXACT)
    for step in range(3):
        optimizer.zero_grad()
        spike = torch.inf if (step, RANK) == (1, 0) else 0
        own_scaler.scale(local_loss(model, step) + spike * model[5].bias.sum()).backward()
        own_scaler.step(optimizer)
        own_scaler.update()
    train_reference(ref_model, [0, 2])
    same_weights(model, ref_model)


@pytest.mark.usefixtures("float32_pytorch")
def test_groups_that_come_later_get_their_own_algorithm():
    model, ref_model = network(), network()
    model[3].weight.requires_grad_(False)
    optimizer = hvd.optim.Muon(matrices(model), lr=0.02, **EXACT)
    with pytest.raises(ValueError, match=r"'0.weight' has the shape \[4, 3, 2, 2\].*use_muon"):
        optimizer.add_param_group({"params": others(model)})
    with pytest.raises(ValueError, match="adjust_lr_fn is 'rms'"):
        optimizer.add_param_group({"params": [], "adjust_lr_fn": "rms"})
    optimizer.add_param_group({"params": others(model), "use_muon": False, "lr": 1e-3})
    model[3].weight.requires_grad_(True)
    train(model, optimizer, local_loss)
    train_reference(ref_model)
    same_weights(model, ref_model)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"betas": (0.9, 0.95)}, "betas is for AdamW"),
        ({"ns_steps": 100}, "ns_steps is 100"),
        ({"ns_coefficients": (3, -4)}, "3 values"),
        ({"ns_dtype": torch.float16}, "ns_dtype is torch.float16"),
        ({"use_muon": False, "amsgrad": True}, "amsgrad"),
    ],
)
def test_bad_options_are_named(group, message):
    with pytest.raises(ValueError, match=message):
        hvd.optim.Muon([{"params": linear().parameters(), **group}])


def test_a_group_cannot_change_its_algorithm():
    optimizer = both(network())
    optimizer.param_groups[1]["use_muon"] = False
    with pytest.raises(ValueError, match="use_muon cannot change"):
        optimizer.step()


def test_adam_refuses_the_decoupled_decay_of_halays_own_adamw():
    state = hvd.optim.AdamW(linear().parameters()).state_dict()
    with pytest.raises(ValueError, match="load an AdamW's state into AdamW"):
        hvd.optim.Adam(linear().parameters()).load_state_dict(state)


def test_a_trainer_fuses_pytorchs_muon():
    model, ref_model = linear(), linear()
    optimizer = torch.optim.Muon(model.parameters(), lr=0.02)
    convert_optimizer(optimizer, model)
    assert type(optimizer) is hvd.optim.Muon
    train(model, optimizer, full_rank_loss)
    train(ref_model, hvd.optim.Muon(ref_model.parameters(), lr=0.02), full_rank_loss)
    close(model.weight, ref_model.weight, 0)
