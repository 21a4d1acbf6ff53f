"""What training programs habitually do with an optimizer must give one process's results."""

import copy
import gc
import io
import math
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from common import (
    DEVICE,
    LAST,
    ON_GPU,
    RANK,
    SIZE,
    TOTAL,
    close,
    full,
    local_loss,
    needs_peers,
    needs_scaler,
    network,
    parameter,
    scaler,
    tensor,
    train,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import halay.torch as hvd
from halay.torch._reducer import Reducer

# A large eps keeps the rounding of tiny gradients from deciding the update.
SETTINGS = {"AdamW": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}, "SGD": {"lr": 0.1}}
needs_grad_dtype = pytest.mark.skipif(
    not hasattr(torch.Tensor, "grad_dtype"), reason="only for a PyTorch with grad_dtype"
)
allows_create_graph = pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")


class Job:
    """A program runs once as the "reference", which is one process, and once as another kind."""

    def __init__(self, kind):
        self.kind = kind
        self.ranks = range(SIZE) if kind == "reference" else [RANK]

    def optimizer(self, params, name="AdamW", **changes):
        module = hvd.optim if self.kind == "fused" else torch.optim
        optimizer = getattr(module, name)(params, **SETTINGS.get(name, {}) | changes)
        return hvd.DistributedOptimizer(optimizer) if self.kind == "wrapped" else optimizer

    def start(self, name="AdamW", steps=0, **changes):
        model = network()
        optimizer = self.optimizer(model.parameters(), name, **changes)
        self.train(model, optimizer, range(steps))
        return model, optimizer

    def average(self, term):
        return sum(map(term, self.ranks)) / len(self.ranks)

    def loss(self, model, step):
        return self.average(partial(local_loss, model, step))

    def train(self, model, optimizer, steps=range(5, 7)):
        train(model, optimizer, self.loss, steps)
        return list(model.parameters())


FUSED, WRAPPED, REFERENCE = Job("fused"), Job("wrapped"), Job("reference")


@pytest.fixture(params=[FUSED, WRAPPED], ids=lambda job: job.kind)
def job(request):
    return request.param


def compare(program, job):
    # A fused optimizer's state_dict is on the CPU, wherever the model is.
    ours, theirs = program(job), program(REFERENCE)
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-5, check_device=False)


def cases(name, **values):
    return pytest.mark.parametrize(name, values.values(), ids=values)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


# ---- Gradients that the program changes.


def clamp_through_data(params):
    for param in params:
        param.grad.data.clamp_(-0.01, 0.01)


def clamp_if_large(params):
    if params[-1].grad.norm() > 5:
        clamp_through_data(params)


def squash(params):
    for param in params:
        param.grad = (param.grad * 30).tanh() / 30


@cases(
    "change",
    norm=partial(clip_grad_norm_, max_norm=0.05),
    norm_one_by_one=partial(clip_grad_norm_, max_norm=0.05, foreach=False),
    greatest_element=partial(clip_grad_norm_, max_norm=0.01, norm_type=math.inf),
    some_parameters=lambda params: clip_grad_norm_(params[2:4], 0.01),
    value=partial(clip_grad_value_, clip_value=0.01),
    data=clamp_through_data,
    rarely=clamp_if_large,
    replacement=squash,
)
def test_clipping_acts_on_the_average(job, change):
    def program(job):
        model, optimizer = job.start("SGD")
        for step, factor in enumerate([1, 1, 500, 1]):
            optimizer.zero_grad()
            (job.loss(model, step) * factor).backward()
            change(list(model.parameters()))
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 10
        return list(model.parameters())

    compare(program, job)


@cases("keep", itself=lambda grad: grad, data=lambda grad: grad.data, clone=torch.clone)
def test_gradients_of_two_batches_may_be_combined(job, keep):
    def program(job):
        model, optimizer = job.start("SGD")
        for step in range(3):
            optimizer.zero_grad()
            job.loss(model, 10 + step).backward()
            previous = {param: keep(param.grad) for param in model.parameters()}
            optimizer.zero_grad()
            job.loss(model, step).backward()
            for param, other in previous.items():
                param.grad.copy_(torch.maximum(param.grad, other))
            optimizer.step()
        return list(model.parameters())

    compare(program, job)


def test_gradients_that_the_program_assigns_are_averaged(job):
    def program(job):
        model, optimizer = job.start()
        params = list(model.parameters())
        for step in range(2):
            for param, grad in zip(params, torch.autograd.grad(job.loss(model, step), params)):
                param.grad = grad
            optimizer.step()
        return params

    compare(program, job)


def test_sharpness_aware_steps_climb_along_the_average(job):
    def program(job):
        model, optimizer = job.start("SGD")
        for step in range(2):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            offsets = [0.05 * param.grad / param.grad.norm() for param in model.parameters()]
            with torch.no_grad():
                torch._foreach_add_(list(model.parameters()), offsets)
            optimizer.zero_grad()
            job.loss(model, step).backward()
            with torch.no_grad():
                torch._foreach_sub_(list(model.parameters()), offsets)
            optimizer.step()
        return list(model.parameters())

    compare(program, job)


def test_a_gradient_penalty_through_autograd_grad(job):
    def program(job):
        def penalized(rank):
            loss = local_loss(model, 0, rank)
            (slope,) = torch.autograd.grad(loss, model[5].weight, create_graph=True)
            return loss + 0.01 * slope.square().sum()

        model, optimizer = job.start("SGD")
        train(model, optimizer, lambda *_: job.average(penalized))
        return list(model.parameters())

    compare(program, job)


@needs_peers
@allows_create_graph
def test_a_penalty_on_averaged_gradients_is_refused(job):
    model, optimizer = job.start()
    local_loss(model, 0).backward(create_graph=True)
    penalty = model[5].weight.grad.abs().sum()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="create_graph"):
        penalty.backward()


@needs_peers
@allows_create_graph
def test_a_second_order_optimizer_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).to(DEVICE)
    hvd.broadcast_parameters(model.state_dict(), 0)
    inner = pytest.importorskip("timm.optim").Adahessian(model.parameters())
    optimizer = hvd.DistributedOptimizer(inner)
    model(full((2,), RANK + 1.0)).sum().backward(create_graph=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        optimizer.step()


def test_a_parameter_without_a_gradient_does_not_decay(job):
    def program(job):
        model, idle, rare = network(), parameter(2), parameter(2)
        optimizer = job.optimizer([idle, *model.parameters(), rare])
        for step in range(4):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            if step == 1 and LAST in job.ranks:
                (rare.sum() / len(job.ranks)).backward()
            optimizer.step()
            assert idle.grad is None
            assert (rare.grad is None) == (step != 1)
        return [idle, rare, *model.parameters()]

    compare(program, job)


def test_sparse_tables_that_only_some_steps_and_ranks_use():
    def program(job):
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(SIZE + 4, 2, sparse=True) for _ in range(3)).to(DEVICE)
        optimizer = job.optimizer(list(tables.parameters()), "SparseAdam", lr=0.1)

        def loss(step, rank):
            table = tables[int(step > 1 and rank == LAST)]
            return table(tensor([rank, step])).square().sum()

        train(tables, optimizer, lambda _, step: job.average(partial(loss, step)), range(4))
        return list(tables.parameters())

    compare(program, WRAPPED)


@pytest.mark.filterwarnings("ignore:optimizer.step.. called without optimizer.skip_synchronize")
@cases(
    "reduce",
    synchronize=lambda _, optimizer: optimizer.synchronize(),
    twice=lambda _, optimizer: (optimizer.synchronize(), optimizer.synchronize()),
    read=lambda weight, _: weight.grad.item(),
    lone_read=lambda weight, _: RANK or weight.grad.item(),
)
def test_a_sum_is_taken_only_once(reduce):
    weight = parameter(1, 0.0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    (weight * (RANK + 1)).backward()
    reduce(weight, optimizer)
    optimizer.step()
    assert weight.item() == -TOTAL


@pytest.mark.parametrize("clips", [False, True])
def test_optimizers_may_share_parameters(job, clips):
    def program(job):
        model = network()
        parts = [model, model[:4], model[3:]]
        optimizers = [job.optimizer(part.parameters()) for part in parts]
        for step, index in enumerate([1, 0, 2, 2, 1, 0]):
            model.zero_grad()
            job.loss(model, step).backward()
            if clips:
                clip_grad_norm_(parts[index].parameters(), 0.05)
            optimizers[index].step()
        return list(model.parameters())

    compare(program, job)


def test_one_clip_may_cover_two_optimizers(job):
    def program(job):
        model = network()
        optimizers = [job.optimizer(part.parameters(), "SGD") for part in (model[:2], model[2:])]
        for step in range(2):
            model.zero_grad()
            job.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.05)
            for optimizer in optimizers:
                optimizer.step()
        return list(model.parameters())

    compare(program, job)


def test_the_fused_step_names_a_gradient_that_is_not_finite():
    model = network()
    optimizer = hvd.optim.SGD(model.named_parameters(), max_grad_norm=1)
    (local_loss(model, 0) + model[3].bias[7] * (math.nan if RANK == LAST else 0)).backward()
    if ON_GPU:
        optimizer.step()
    with pytest.raises(FloatingPointError, match=r"'3\.bias'"):
        optimizer.grad_norm if ON_GPU else optimizer.step()
    close(model.state_dict(), network().state_dict(), 0)


@needs_grad_dtype
@pytest.mark.parametrize("reads", [False, True])
def test_gradients_keep_their_grad_dtype(job, reads):
    weight = parameter(4, 0.0)
    weight.grad_dtype = torch.float64
    optimizer = job.optimizer([weight], "SGD", lr=1)
    if RANK == 0:
        (weight.double().sum() * SIZE).backward()
        if reads:
            close(weight.grad, full((4,), 1.0, dtype=torch.float64))
    optimizer.step()
    assert weight.grad.dtype is torch.float64
    assert weight.tolist() == [-1] * 4


@needs_grad_dtype
def test_float32_gradients_of_bfloat16_weights_are_not_rounded():
    weight = parameter(1, 1.0, dtype=torch.bfloat16)
    weight.grad_dtype = torch.float32
    optimizer = hvd.optim.SGD([weight], lr=1)
    weight.grad = tensor([1 + 2**-10])
    optimizer.step()
    assert weight.item() == -(2**-10)


# ---- Weights that the program holds or changes.


def test_a_step_invalidates_graphs_that_saved_the_weights(job):
    model, optimizer = job.start()
    loss = local_loss(model, 0)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_the_weights_that_a_step_updates_get_a_new_version(job):
    used, rare, idle, frozen = params = [parameter(2) for _ in range(4)]
    frozen.requires_grad_(False)
    optimizer = job.optimizer(params)
    before = [param._version for param in params]
    (used * (rare if RANK == LAST else 1)).sum().backward()
    optimizer.state_dict()
    assert [param._version for param in params] == before
    optimizer.step()
    assert [p._version > old for p, old in zip(params, before)] == [True, True, False, False]
    assert idle.tolist() == [1, 1]


@cases(
    "hold",
    state_dict=lambda model: list(model.state_dict().values()),
    data=lambda model: [param.data for param in model.parameters()],
    views=lambda model: [param.detach().view(-1)[1:] for param in model.parameters()],
)
def test_tensors_taken_before_the_optimizer_follow_the_weights(job, hold):
    def program(job):
        model = network()
        held = hold(model)
        job.train(model, job.optimizer(model.parameters()))
        return held

    compare(program, job)


def test_parameters_that_are_views_of_one_vector(job):
    def program(job):
        model = network()
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(vector, model.parameters())
        return [vector, *job.train(model, job.optimizer(model.parameters()))]

    compare(program, job)


def test_a_saved_parameter_takes_only_its_own_size(job):
    model, _ = job.start(steps=1)
    assert saved_and_loaded(model[5].bias.detach()).untyped_storage().nbytes() == 8


@cases(
    "put",
    assignment=lambda param, value: setattr(param, "data", value),
    copy=lambda param, value: param.data.copy_(value),
)
def test_a_checkpoint_while_an_average_is_swapped_in(job, put):
    def program(job):
        model, optimizer = job.start(steps=2)
        own = [param.detach().clone() for param in model.parameters()]
        for param, first in zip(model.parameters(), network().parameters()):
            put(param, (param.data + first.data) / 2)
        weights, state = saved_and_loaded((model.state_dict(), optimizer.state_dict()))
        for param, value in zip(model.parameters(), own):
            put(param, value)
        return weights, state["state"], job.train(model, optimizer)

    compare(program, job)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@cases("where", everywhere=slice(None), one_element=slice(1000, 1001))
def test_weights_written_through_data_stay_written(job, dtype, where):
    weight, expected = parameter(5000, 2.0, dtype=dtype), full((5000,), 2.0, dtype=dtype)
    optimizer = job.optimizer([weight], "SGD", lr=0.25)
    for _ in range(3):
        train(weight, optimizer, lambda *_: weight.float().sum(), [0])
        expected -= 0.25
        close(weight.detach(), expected, 0)
        for values in (weight.data, expected):
            values[where].clamp_(max=0.5)


# ---- Memory.


@pytest.fixture
def quick_collection():
    """Hides PyTorch's own objects from gc.collect(), which would take a second over them."""
    gc.freeze()
    yield
    gc.unfreeze()


def bytes_per_rank():
    """The proportional set size counts a page that the ranks share only once."""
    gc.collect()
    hvd.barrier()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    own = next(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))
    return sum(hvd.allgather_object(own)) / SIZE


BIG = 10 << 20  # elements, so that the C library maps and unmaps each tensor by itself
only_on_cpu = pytest.mark.skipif(ON_GPU, reason="only for the CPU, whose memory /proc shows")


@only_on_cpu
@pytest.mark.usefixtures("quick_collection")
def test_frozen_parameters_take_no_more_memory(job):
    job.start(steps=1)
    frozen, trained = parameter(BIG).requires_grad_(False), parameter(1)
    before = bytes_per_rank()
    optimizer = job.optimizer([frozen, trained])
    train(None, optimizer, lambda *_: trained * frozen[0])
    assert bytes_per_rank() - before < 2 * BIG
    assert frozen.grad is None
    assert frozen not in optimizer.state


@only_on_cpu
@pytest.mark.usefixtures("quick_collection")
def test_dropped_fused_optimizers_give_their_memory_back():
    def trial():
        weight = parameter(BIG)
        train(None, FUSED.optimizer([weight], "SGD", momentum=0.9), lambda *_: weight.sum(), [0])
        return bytes_per_rank()

    held = [trial() for _ in range(4)]
    assert held[-1] - held[1] < 4 * BIG / SIZE


@pytest.mark.usefixtures("quick_collection")
def test_a_dropped_optimizer_leaves_the_model_as_it_was(job):
    model, optimizer = job.start(steps=1)
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None
    model.zero_grad()
    (model[5].bias.sum() * RANK).backward()
    assert model[5].bias.grad.tolist() == [RANK] * 2
    assert model[5].weight.grad is None


def test_a_model_may_be_copied_and_saved_whole_between_backward_and_step(job):
    def program(job):
        model, optimizer = job.start(steps=1)
        job.loss(model, 1).backward()
        twin = copy.deepcopy(model)
        torch.save(model, io.BytesIO())
        optimizer.step()
        return [*twin.parameters(), *model.parameters()]

    compare(program, job)


# ---- Optimizer.state.


def test_state_reads_as_pytorchs(job):
    def program(job):
        model, optimizer = job.start()
        assert not optimizer.state
        job.train(model, optimizer)
        assert len(optimizer.state) == 6
        assert set(optimizer.state[model[0].bias]) == {"step", "exp_avg", "exp_avg_sq"}
        return [dict(optimizer.state[param]) for param in model.parameters()]

    compare(program, job)


def move_entries(state, _):
    for entry in state.values():
        for key, value in entry.items():
            entry[key] = value.cpu().to(value.device, copy=True)


def replace_entry(state, param):
    moments = {key: torch.full_like(param, 0.1) for key in ("exp_avg", "exp_avg_sq")}
    state[param] = {"step": torch.tensor(7.0), **moments}


@cases(
    "edit",
    pop=lambda state, param: state.pop(param),
    delete=lambda state, param: state.__delitem__(param),
    clear_entry=lambda state, param: state[param].clear(),
    empty_entry=lambda state, param: state.update({param: {}}),
    clear=lambda state, _: state.clear(),
    scale=lambda state, param: state[param]["exp_avg"].mul_(-3),
    mask=lambda state, param: state[param]["exp_avg"][::2].zero_(),
    assign=lambda state, param: state[param].update(exp_avg_sq=torch.ones_like(param)),
    rewind=lambda state, param: state[param]["step"].zero_(),
    pop_and_restore=lambda state, param: state.update({param: state.pop(param)}),
    move=move_entries,
    replace=replace_entry,
)
def test_edits_of_the_state_take_effect(job, edit):
    def program(job):
        model, optimizer = job.start(steps=3)
        edit(optimizer.state, model[3].weight)
        return job.train(model, optimizer), optimizer.state_dict()["state"]

    compare(program, job)


def test_the_whole_state_may_be_replaced(job):
    def program(job):
        model, optimizer = job.start("SGD", steps=2, momentum=0.9, dampening=0.5)
        optimizer.state = type(optimizer.state)(dict)
        return job.train(model, optimizer)

    compare(program, job)


def test_a_programs_own_entries_survive_steps_and_reloads(job):
    model, optimizer = job.start(steps=1)
    optimizer.state[model[0].bias]["anchor"] = full((4,), 3.0)
    job.train(model, optimizer)
    model, resumed = job.start()
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    job.train(model, resumed)
    close(resumed.state[model[0].bias]["anchor"], full((4,), 3.0))
    assert resumed.state[model[0].bias]["step"] == 5


@pytest.mark.parametrize("saves", [False, True])
def test_lookahead(job, saves):
    lookahead = pytest.importorskip("timm.optim").Lookahead

    def program(job):
        model, inner = job.start()
        optimizer = lookahead(inner, k=2)
        job.train(model, optimizer, range(3))
        if saves:
            saved_and_loaded(optimizer.state_dict())
        return job.train(model, optimizer, range(3, 7))

    compare(program, job)


@pytest.mark.parametrize("steps", [0, 2])
def test_pytorchs_distributed_checkpoint(job, steps):
    helpers = pytest.importorskip("torch.distributed.checkpoint.state_dict")

    def program(job):
        model, optimizer = job.start(steps=steps)
        optimizer.zero_grad()
        weights, state = copy.deepcopy(helpers.get_state_dict(model, optimizer))
        other, resumed = job.start()
        helpers.set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state)
        return job.train(model, optimizer), job.train(other, resumed)

    compare(program, job)


def test_the_constructors_clipping_applies_after_a_resume():
    weight = parameter(2, 0.0)
    optimizer = hvd.optim.SGD([weight], lr=1, max_grad_norm=1.3)
    optimizer.load_state_dict(torch.optim.SGD([weight], lr=2).state_dict())
    (weight @ tensor([5.0, 12.0])).backward()
    optimizer.step()
    close(weight.detach(), tensor([-1.0, -2.4]))


# ---- Groups.


def replace_head(model, optimizer):
    model[5] = nn.Linear(300, 3).to(DEVICE)
    optimizer.param_groups[0]["params"][-2:] = model[5].parameters()


def append_layer(model, optimizer):
    model.append(nn.Linear(2, 2).to(DEVICE))
    optimizer.param_groups[0]["params"].extend(model[-1].parameters())


def split_group(_, optimizer):
    first = optimizer.param_groups[0]
    optimizer.param_groups.append(first | {"params": [first["params"].pop()], "lr": 0.1})


def start_groups_anew(model, optimizer):
    optimizer.param_groups.clear()
    optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.003})


@cases(
    "edit",
    replace=replace_head,
    append=append_layer,
    split=split_group,
    anew=start_groups_anew,
    remove=lambda _, optimizer: optimizer.param_groups[0]["params"].pop(0),
    reverse=lambda _, optimizer: optimizer.param_groups[0]["params"].reverse(),
)
def test_edits_of_the_groups_take_effect(job, edit):
    def program(job):
        model, optimizer = job.start(steps=2)
        edit(model, optimizer)
        return job.train(model, optimizer)

    compare(program, job)


def test_a_clip_covers_a_parameter_that_has_just_entered_a_group(job):
    def program(job):
        model, optimizer = job.start("SGD", steps=1)
        append_layer(model, optimizer)
        model.zero_grad()
        job.loss(model, 1).backward()
        clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        return list(model.parameters())

    compare(program, job)


def test_param_names_are_kept_and_saved(job):
    model = network()
    if job is WRAPPED and torch.__version__ < "2.6":
        pytest.skip("only for a PyTorch with param_names")
    optimizer = job.optimizer(model[:4].named_parameters())
    optimizer.add_param_group({"params": model[4:].named_parameters()})
    job.train(model, optimizer)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    for groups in (optimizer.param_groups, saved["param_groups"]):
        assert [group["param_names"] for group in groups] == [
            ["0.weight", "0.bias", "3.weight", "3.bias"],
            ["5.weight", "5.bias"],
        ]


# ---- Hooks.


def test_each_hook_runs_once_and_in_order(job):
    model, optimizer = job.start()
    calls = []
    methods = ("step", "state_dict", "load_state_dict")
    names = [f"{method}_{when}" for method in methods for when in ("pre", "post")]
    handles = [
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
        for name in names
    ]
    for _ in range(2):
        job.train(model, optimizer, [0])
        optimizer.load_state_dict(optimizer.state_dict())
        assert calls == names
        for handle in handles:
            handle.remove()


def test_global_step_hooks_run_once(job):
    calls = []
    before = register_optimizer_step_pre_hook(lambda *_: calls.append("pre"))
    with before, register_optimizer_step_post_hook(lambda *_: calls.append("post")):
        job.start(steps=1)
    assert calls == ["pre", "post"]


def test_step_hooks_may_change_gradients_and_weights(job):
    def program(job):
        def clip(*_):
            clip_grad_norm_(model.parameters(), 0.05)

        def project(*_):
            model[3].weight.data.clamp_(-0.1, 0.1)

        model, optimizer = job.start("SGD")
        optimizer.register_step_pre_hook(clip)
        optimizer.register_step_post_hook(project)
        return job.train(model, optimizer)

    compare(program, job)


def test_a_closure_may_clip(job):
    def program(job):
        def closure():
            job.loss(model, 0).backward()
            return clip_grad_norm_(model.parameters(), 0.05)

        model, optimizer = job.start("SGD")
        return optimizer.step(closure), list(model.parameters())

    compare(program, job)


def drop_odd_entries(_, saved):
    return saved | {"state": {i: entry for i, entry in saved["state"].items() if i % 2 == 0}}


def halve_rate(_, saved):
    saved["param_groups"][0]["lr"] /= 2


def negate_moments(optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"].neg_()


@pytest.mark.parametrize(
    ("when", "hook"),
    [
        ("state_dict_pre", negate_moments),
        ("state_dict_post", drop_odd_entries),
        ("load_state_dict_pre", drop_odd_entries),
        ("load_state_dict_pre", halve_rate),
        ("load_state_dict_post", negate_moments),
    ],
)
def test_hooks_may_edit_what_is_saved_and_loaded(job, when, hook):
    def program(job):
        model, optimizer = job.start(steps=3)
        getattr(optimizer, f"register_{when}_hook")(hook)
        optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
        return job.train(model, optimizer)

    compare(program, job)


# ---- GradScaler.


def scaled_backward(job, scaling, model, step, bad_steps=(1,)):
    overflows = step in bad_steps and step % SIZE in job.ranks
    scaling.scale(job.loss(model, step) * (math.inf if overflows else 1)).backward()


@needs_scaler
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("recipe", ["plain", "unscale", "clip", "clip by method"])
def test_all_ranks_keep_one_scale_and_one_schedule(job, recipe):
    def program(job):
        model, optimizer = job.start("SGD", momentum=0.9)
        scaling, scales = scaler(), []
        scaling.set_growth_interval(2)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        for step in range(7):
            optimizer.zero_grad()
            scaled_backward(job, scaling, model, step, bad_steps=(0, 3, 4))
            scales.append(scaling.get_scale())
            if recipe != "plain":
                scaling.unscale_(optimizer)
            if recipe == "clip by method" and job is not REFERENCE:
                optimizer.clip_grad_norm_(0.05)
            elif recipe.startswith("clip"):
                clip_grad_norm_(model.parameters(), 0.05)
            scaling.step(optimizer)
            scaling.update()
            if scaling.get_scale() >= scales[-1]:
                scheduler.step()
        assert scales == [256, 128, 128, 256, 128, 64, 64]
        return list(model.parameters()), scheduler.get_last_lr()

    compare(program, job)


@needs_scaler
def test_a_scale_is_shared_with_a_rank_whose_pass_missed_the_overflow(job):
    shared, rare = parameter(1), parameter(1)
    optimizer, scaling = job.optimizer([shared, rare], "SGD"), scaler()
    scaling.scale(shared + (rare * math.inf if RANK == LAST else 0)).backward()
    scaling.step(optimizer)
    scaling.update()
    assert (scaling.get_scale(), shared.item(), rare.item()) == (128, 1, 1)


@needs_scaler
def test_only_the_optimizer_that_overflowed_skips(job):
    good, bad = parameter(1), parameter(1)
    optimizers, scaling = [job.optimizer([one], "SGD", lr=1) for one in (good, bad)], scaler()
    scaling.scale(good + bad * (math.inf if RANK == LAST else 1)).backward()
    for optimizer in optimizers:
        scaling.step(optimizer)
    scaling.update()
    close((scaling.get_scale(), good.item(), bad.item()), (128.0, 0.0, 1.0))


@needs_scaler
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_norm_is_unscaled_and_not_finite_after_a_skip(unscales):
    model, optimizer = FUSED.start("SGD", max_grad_norm=0.05)
    ref_model, theirs = REFERENCE.start("SGD")
    scaling = scaler()
    for step in range(3):
        optimizer.zero_grad()
        scaled_backward(FUSED, scaling, model, step)
        if unscales:
            scaling.unscale_(optimizer)
        scaling.step(optimizer)
        scaling.update()
        if step == 1:
            assert not math.isfinite(optimizer.grad_norm)
            continue
        theirs.zero_grad()
        REFERENCE.loss(ref_model, step).backward()
        close(optimizer.grad_norm, clip_grad_norm_(ref_model.parameters(), 0.05).item())
        theirs.step()
    close(list(model.parameters()), list(ref_model.parameters()))


@needs_scaler
def test_the_scalers_step_stays_on_the_fused_path(monkeypatch):
    monkeypatch.setattr(Reducer, "run", lambda *_: pytest.fail("the gradients were allreduced"))

    def program(job):
        (model, optimizer), scaling = job.start(), scaler()
        for step in range(3):
            optimizer.zero_grad()
            scaled_backward(job, scaling, model, step)
            scaling.step(optimizer)
            scaling.update()
        return list(model.parameters()), scaling.get_scale()

    compare(program, FUSED)
