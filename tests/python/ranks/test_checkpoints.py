"""hvd.Checkpoints within one job. test_resuming.py resumes on other numbers of ranks."""

import json
import math
import random
import shutil
import signal
from collections import Counter, defaultdict, deque
from pathlib import Path

import pytest
import torch
from common import (
    DEVICE,
    LAST,
    RANK,
    SIZE,
    local_loss,
    needs_scaler,
    network,
    parameter,
    scaler,
    tensor,
    train,
)
from torch import nn

import halay.torch as hvd

OPTIMIZERS = {
    "fused": lambda params: hvd.optim.AdamW(params, lr=0.01),
    "wrapped": lambda params: hvd.DistributedOptimizer(torch.optim.AdamW(params, lr=0.01)),
}
either_kind = pytest.mark.parametrize("kind", OPTIMIZERS)


@pytest.fixture
def folder(tmp_path):
    return Path(hvd.broadcast_object(tmp_path)) / "run"


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def rich_network(seed, dtype=torch.float32):
    """Has buffers that differ by rank, dropout, extra state, tied weights and a frozen tensor."""
    model = network(seed)
    model.insert(1, nn.BatchNorm2d(4))
    model.extend([nn.Dropout(0.2), Counting(), nn.Linear(2, 2), nn.Linear(2, 2)])
    model[-1].weight = model[-2].weight
    model[0].bias.requires_grad_(False)
    return model.to(DEVICE, dtype, memory_format=torch.channels_last)


def noisy_loss(model, step):
    return local_loss(model, step) * (1 + random.random())


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def start(folder, kind, seed=0, **options):
    model = network(seed)
    optimizer = OPTIMIZERS[kind](list(model.parameters()))
    return model, optimizer, hvd.Checkpoints(folder, model, optimizer, **options)


def saved_run(folder, kind, **options):
    model, optimizer, checkpoints = start(folder, kind, **options)
    train(model, optimizer, local_loss, [0])
    checkpoints.save()
    checkpoints.wait()
    return model, optimizer, checkpoints


@pytest.mark.parametrize(
    ("kind", "dtype", "grad_dtype"),
    [
        ("fused", torch.float32, None),
        ("wrapped", torch.float32, None),
        ("fused", torch.bfloat16, None),
        ("fused", torch.bfloat16, torch.float32),
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one_on_every_rank(
    folder, kind, dtype, grad_dtype
):
    if grad_dtype and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("needs PyTorch 2.10")

    def run(seed, steps):
        model, loose = rich_network(seed, dtype), parameter(1, 1.0 + seed)
        for param in model.parameters() if grad_dtype else []:
            param.grad_dtype = grad_dtype
        optimizer = OPTIMIZERS[kind]([*model.parameters(), loose])
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
        average = torch.optim.swa_utils.AveragedModel(model[4])
        for seed_with in random.seed, torch.manual_seed:
            seed_with(10 * seed + RANK)
        checkpoints = hvd.Checkpoints(
            folder,
            model=model,
            optimizer=optimizer,
            scheduler=scheduler,
            average=average,
            none=None,
        )
        assert checkpoints.load() == bool(seed)
        assert checkpoints.steps_taken == steps[0]
        for step in steps:
            train(model, optimizer, lambda *given: noisy_loss(*given) * loose.sum(), [step])
            scheduler.step()
            average.update_parameters(model[4])
            if step == 1:
                checkpoints.save()
        return model.state_dict(), optimizer.state_dict()["state"], average.state_dict(), loose

    same_bits(run(0, range(5)), run(1, range(2, 5)))


@either_kind
def test_the_weights_are_under_the_models_names_and_each_tensor_is_saved_once(folder, kind):
    load_file = pytest.importorskip("safetensors.torch").load_file
    model, _, _ = saved_run(folder, kind)
    (checkpoint,) = folder.glob("checkpoint-*-step-1")
    files = {path.name: load_file(path, str(DEVICE)) for path in checkpoint.glob("*.safetensors")}
    weights = {
        key: (name, one[key])
        for name, one in files.items()
        if name.startswith("model")
        for key in one
    }
    same_bits({key: values for key, (_, values) in weights.items()}, dict(model.state_dict()))
    if SIZE > 1:
        index = json.loads((checkpoint / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {key: name for key, (name, _) in weights.items()}
        assert len(set(index["weight_map"].values())) == SIZE
    floats = sum(
        t.numel()
        for one in files.values()
        for t in one.values()
        if t.dim() and t.is_floating_point()
    )
    assert floats == 3 * sum(param.numel() for param in model.parameters())


def test_a_state_keeps_its_types_and_each_ranks_values(folder):
    large = torch.zeros(100_000, device=DEVICE)
    large[RANK * 2042] = 1
    plain = [None, True, 2**70, -math.inf, "é\n", b"\0", (1, [2]), {3}, {(4, 5): 6, "4": 7}]
    plain += [
        Counter([8]),
        deque([9], 3),
        defaultdict(list),
        torch.Size([1]),
        torch.float16,
        RANK,
    ]
    tensors = [
        large,
        large[1::2],
        large[1:],
        tensor([[1, 2], [3, 4]]).T,
        tensor([math.nan]),
        tensor([]),
        tensor(1j),
        torch.eye(2).to_sparse(),
    ]
    hvd.Checkpoints(folder, thing=Holder({"plain": plain, "tensors": tensors})).save()
    loaded = Holder()
    assert hvd.Checkpoints(folder, thing=loaded).load()
    assert repr(loaded.state["plain"]) == repr(plain)
    same_bits(loaded.state["tensors"], tensors)


def test_numpys_values_and_generator_are_saved(folder):
    np = pytest.importorskip("numpy")
    values, loaded = [np.float32(2), np.arange(6).reshape(2, 3).T], Holder()
    hvd.Checkpoints(folder, thing=Holder(values)).save()
    expected = np.random.rand()
    hvd.Checkpoints(folder, thing=loaded).load()
    assert (repr(loaded.state), np.random.rand()) == (repr(values), expected)


def test_what_only_a_pickle_could_hold_is_refused_at_the_start(folder):
    with pytest.raises(TypeError, match=r"thing.state_dict\(\)\['a'\]\[0\] is a PosixPath"):
        hvd.Checkpoints(folder, thing=Holder({"a": [folder]}))
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="100 levels of nesting"):
        hvd.Checkpoints(folder, thing=Holder(endless))
    with pytest.raises(TypeError, match="no option 'every_step'"):
        hvd.Checkpoints(folder, every_step=5)


@either_kind
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("shape", r"'5.weight' was saved as \[2, 300\], not \[3, 300\]"),
        ("buffer", "this run has 'extra'"),
        ("groups", "checkpoint has '0.weight' in group 0"),
        ("kind", "saved by .*AdamW, but is .*AdamW now"),
        ("object", "'thing' does not fit.*allow_changes with 'thing'"),
        ("sampler", "'sampler' does not fit.*seed 1"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(folder, kind, change, message):
    saved_run(folder, kind, sampler=hvd.Sampler(9, 3))
    model = network(1)
    if change == "shape":
        model[5] = nn.Linear(300, 3, device=DEVICE)
    if change == "buffer":
        model.register_buffer("extra", tensor(0))
    kind = next(one for one in OPTIMIZERS if (one == kind) != (change == "kind"))
    optimizer = OPTIMIZERS[kind](list(model.parameters())[change == "groups" :])
    others = {
        "sampler": hvd.Sampler(9, 3, seed=change == "sampler"),
        "thing": Holder() if change == "object" else None,
    }
    checkpoints = hvd.Checkpoints(folder, model, optimizer, **others)
    with pytest.raises(hvd.HorovodInternalError, match=message):
        checkpoints.load()
    same_bits(model[3].weight, network(1)[3].weight)
    assert (optimizer.state_dict()["state"], checkpoints.steps_taken) == ({}, 0)


@either_kind
def test_a_lost_object_or_a_changed_setting_fails_the_first_step_unless_allowed(folder, kind):
    _, _, checkpoints = saved_run(folder, kind, thing=Holder(1))
    checkpoints.require_same("data", "books")
    checkpoints.save()
    for allowed, message in (
        ([], "objects = model, optimizer, thing"),
        ("thing", "data = books"),
        (["thing", "data"], ""),
    ):
        model, optimizer, checkpoints = start(folder, kind, allow_changes=allowed)
        checkpoints.require_same("data", "news")
        checkpoints.load()
        if message:
            with pytest.raises(hvd.HorovodInternalError, match=message):
                train(model, optimizer, local_loss, [1])
    train(model, optimizer, local_loss, [1])
    assert checkpoints.steps_taken == 2


@either_kind
def test_a_compiled_model_loads_alone_beside_the_run(folder, kind):
    model, _, checkpoints = saved_run(folder, kind)
    copy = nn.Module()
    copy._orig_mod = network(1)  # as torch.compile wraps it
    assert hvd.Checkpoints(folder, copy, loads_only=True).load()
    same_bits(copy._orig_mod.state_dict(), model.state_dict())
    checkpoints.save()


@pytest.mark.parametrize("is_frozen_at_save", [False, True])
def test_a_parameter_may_be_frozen_in_only_one_of_two_runs(folder, is_frozen_at_save):
    def run(is_frozen, is_first):
        model = network(not is_first)
        model[3].requires_grad_(not is_frozen)
        optimizer = hvd.optim.AdamW(model.named_parameters())
        checkpoints = hvd.Checkpoints(folder, model, optimizer)
        if not checkpoints.load():
            train(model, optimizer, local_loss)
            checkpoints.save()
        train(model.requires_grad_(), optimizer, local_loss)
        return model.state_dict()

    same_bits(run(is_frozen_at_save, True), run(not is_frozen_at_save, False))


@needs_scaler
def test_two_optimizers_and_a_scaler_resume_together(folder):
    def run(seed):
        models, scaling = [network(seed), network(seed + 1)], scaler()
        optimizers = [hvd.optim.Lamb(one.parameters()) for one in models]
        checkpoints = hvd.Checkpoints(
            folder, models[0], optimizers[0], critic=models[1], its=optimizers[1], scaler=scaling
        )
        checkpoints.load()
        for step in range(checkpoints.steps_taken, 4):
            for model, optimizer in zip(models, optimizers):
                optimizer.zero_grad()
                scaling.scale(local_loss(model, step) * (step or math.inf)).backward()
                scaling.step(optimizer)
            scaling.update()
            if step == 1:
                checkpoints.save()
        return [one.state_dict() for one in models], scaling.get_scale()

    same_bits(run(0), run(5))


@either_kind
def test_saves_fall_due_and_one_rank_can_stop_all(folder, kind):
    model, optimizer, checkpoints = start(folder, kind, every_steps=2, keep=2)
    saves = []
    while not checkpoints.should_stop:
        if RANK == LAST and checkpoints.steps_taken == 4:
            checkpoints.request_stop()
        train(model, optimizer, local_loss, [0])
        saves.append(checkpoints.save_if_due())
    assert saves == [False, True, False, True, True]
    assert sorted(path.name for path in folder.glob("c*")) == [
        "checkpoint-000002-step-4",
        "checkpoint-000003-step-5",
    ]


@either_kind
def test_a_run_that_only_skips_can_be_stopped(folder, kind):
    _, optimizer, checkpoints = start(folder, kind)
    checkpoints.request_stop()
    for _ in range(2):
        optimizer.skip_batch()
        optimizer.step()
    assert (checkpoints.should_stop, checkpoints.save_if_due()) == (True, True)
    checkpoints.load()
    optimizer.step()
    assert not checkpoints.should_stop


def test_closing_gives_the_signals_back(folder):
    received = []
    before = signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    checkpoints = hvd.Checkpoints(folder, stops_on_signal=True)
    signal.raise_signal(signal.SIGUSR1)
    assert (checkpoints.save_if_due(), checkpoints.should_stop, received) == (True, True, [])
    checkpoints.close()
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert received == [1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_infinity_is_saved_in_a_buffer_but_not_in_trained_weights(folder, dtype):
    model = nn.Linear(300, 1, dtype=dtype, device=DEVICE)
    model.register_buffer("mask", tensor(-math.inf, dtype=dtype))
    checkpoints = hvd.Checkpoints(folder, model, OPTIMIZERS["wrapped"](model.parameters()))
    checkpoints.save()
    model.weight.data[0, 299] = math.inf
    checkpoints.save()
    with pytest.raises(FloatingPointError, match=r"weight'"):
        checkpoints.wait()


@either_kind
def test_a_nan_is_never_saved_and_a_damaged_checkpoint_is_passed_over(folder, kind):
    model, optimizer, checkpoints = saved_run(folder, kind)
    expected = [param.clone() for param in model.parameters()]
    train(model, optimizer, local_loss, [1])
    checkpoints.save()
    model[3].bias.data[0] = math.nan
    checkpoints.save()
    with pytest.raises(FloatingPointError, match=r"3\.bias"):
        checkpoints.wait()
    if RANK == 0:
        next(folder.glob("*-step-2/attachments*")).write_bytes(b"")
    assert checkpoints.load()
    same_bits(list(model.parameters()), expected)
    assert checkpoints.steps_taken == 1


def test_a_folder_is_never_trained_over(folder):
    _, _, earlier = saved_run(folder, "fused")
    model, optimizer, _ = start(folder, "wrapped")
    with pytest.raises(hvd.HorovodInternalError, match="another run's checkpoints"):
        train(model, optimizer, local_loss, [0])
    with pytest.raises(hvd.HorovodInternalError, match="has taken over its folder"):
        earlier.save()


def test_the_model_of_a_c_programs_checkpoint_loads(folder):
    load_file = pytest.importorskip("safetensors.torch").load_file
    source = Path(__file__).parents[2] / "checkpoints/format-1"
    if not source.exists():
        pytest.skip("only for the source tree")
    if RANK == 0:
        shutil.copytree(source, folder / "checkpoint-000001-step-3")
    expected = {k: v for path in source.glob("model-*") for k, v in load_file(path).items()}
    model = Holder()
    assert hvd.Checkpoints(folder, model).load()
    same_bits(model.state, expected)
