"""What a GPU can get wrong where a CPU cannot: mixed precision, streams, memory and waits."""

import copy
import gc
import os
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from common import (
    CUDA_AFTER_INIT,
    CUDA_BEFORE_INIT,
    DEVICE,
    LAST,
    ON_GPU,
    RANK,
    SIZE,
    TOTAL,
    batch,
    close,
    full,
    global_loss,
    local_loss,
    needs_gpu,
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
from halay._core import handles, operations, world
from halay._core.handles import ALLREDUCE
from halay._core.library import c
from halay._core.reductions import reduction_code

MOMENTUM = {"lr": 0.1, "momentum": 0.9}
plain = partial(torch.optim.SGD, **MOMENTUM)
fused = partial(hvd.optim.SGD, **MOMENTUM)


def wrapped(params):
    return hvd.DistributedOptimizer(plain(params))


both_optimizers = pytest.mark.parametrize("make", [wrapped, fused], ids=["wrapped", "fused"])


def calls_of(monkeypatch, owner, name):
    """Patches a function, and returns a list that records the arguments of each call."""
    calls, function = [], getattr(owner, name)

    def record(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(owner, name, record)
    return calls


@contextmanager
def no_wait_for_the_gpu():
    """Inside this context, PyTorch raises at any of its calls that would wait for the GPU."""
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")


# ---- The choice of a GPU.


def bound_gpu():
    return c.halay_gpu_index(world.current_context().handle)


@pytest.fixture
def restart():
    """Lets the test restart Halay, and restarts it again for the next test."""

    def start_again(**options):
        hvd.shutdown()
        hvd.init(**options)

    yield start_again
    start_again()


def test_init_starts_no_cuda():
    if CUDA_BEFORE_INIT:
        pytest.skip("something had started CUDA before hvd.init()")
    assert not CUDA_AFTER_INIT


@needs_gpu
def test_cuda_means_the_local_ranks_gpu():
    """No test has called set_device by now, so DEVICE is Halay's default."""
    assert DEVICE.index == hvd.local_rank() % torch.cuda.device_count()


@pytest.mark.parametrize(
    "first_use",
    [lambda: hvd.allreduce(tensor(1.0)), lambda: fused([parameter(1)]), hvd.join]
    + [lambda: hvd.DistributedOptimizer(torch.optim.SGD([parameter(1)], lr=1))] * (SIZE > 1),
)
def test_a_rank_binds_its_gpu_at_the_first_use(first_use, restart):
    """If a rank bound no GPU, the other tests could pass by copying tensors through the host."""
    restart()
    assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == SIZE
    assert bound_gpu() == -1
    first_use()
    assert bound_gpu() == (DEVICE.index if ON_GPU else -1)


@needs_gpu
def test_init_keeps_pytorchs_device_unless_it_is_given_one(restart):
    other = (DEVICE.index + 1) % torch.cuda.device_count()
    with torch.cuda.device(other):
        restart()
        assert hvd.allreduce(torch.ones((), device="cuda"), op=hvd.Sum) == SIZE
        assert bound_gpu() == torch.cuda.current_device() == other
        if other != DEVICE.index:
            with pytest.raises(ValueError, match=f"uses cuda:{other}"):
                hvd.allreduce(tensor(1.0))
        restart(device=DEVICE)
        assert bound_gpu() == torch.cuda.current_device() == DEVICE.index


@needs_gpu
@pytest.mark.parametrize(
    ("device", "cause"), [("cpu", "the device 'cpu'"), (None, "an optimizer on the CPU")]
)
def test_a_copy_through_the_host_warns_once_with_its_cause(device, cause, restart, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("HALAY_TRANSPORT", raising=False)  # A CPU context refuses nccl.
        restart(device=device)
    fused([nn.Parameter(torch.ones(1))])
    with pytest.warns(RuntimeWarning, match=f"through the host.*{cause}") as seen:
        results = [hvd.allgather(tensor([RANK])) for _ in range(2)]
    assert sum("through the host" in str(one.message) for one in seen) == 1
    close(results, [torch.arange(SIZE, device=DEVICE)] * 2)
    with pytest.raises(ValueError, match=f"Halay has no GPU.*{cause}"):
        fused([parameter(1)])


# ---- Outputs.


@pytest.mark.parametrize("start", [hvd.allgather_async, hvd.alltoall_async])
@pytest.mark.parametrize("row", [(), (3, 2), (0,)])
def test_the_library_writes_into_pytorchs_memory(start, row, monkeypatch):
    own = full((SIZE, *row), RANK, dtype=torch.int16)
    freed, free = [], handles._free

    def note_output(handle):
        freed.append(operations._result(handle, 0).output or 0)
        free(handle)

    monkeypatch.setattr(handles, "_free", note_output)
    handle = start(own)
    while not hvd.poll(handle):
        os.sched_yield()
    with no_wait_for_the_gpu():
        output = hvd.synchronize(handle)
    output, rows = (output[0], 1) if start == hvd.alltoall_async else (output, SIZE)
    assert freed == [output.data_ptr()]
    close(output, torch.cat([full((rows, *row), rank).short() for rank in range(SIZE)]))


def test_a_rank_with_no_room_for_an_output_fails_it_on_all(monkeypatch):
    def refuse(*_):
        raise RuntimeError("PyTorch is out of memory")

    with monkeypatch.context() as patch:
        if RANK == LAST:
            patch.setattr(hvd.collectives.adapter, "empty", refuse)
        with pytest.raises(
            (RuntimeError, MemoryError), match="PyTorch" if RANK == LAST else "rank"
        ):
            hvd.allgather(tensor([RANK]))
    assert hvd.allgather(tensor([RANK])).tolist() == list(range(SIZE))


def test_an_output_needs_no_cycle_collector_to_be_freed():
    gc.disable()
    try:
        output = weakref.ref(hvd.allgather(tensor([RANK])))
        assert output() is None
    finally:
        gc.enable()


def test_a_group_may_have_tensors_on_the_host_too():
    given = [torch.full((3,), RANK + 1.0), full((5,), RANK + 1.0)]
    close(hvd.grouped_allreduce(given, op=hvd.Sum), [torch.full_like(one, TOTAL) for one in given])


# ---- Mixed precision.


@needs_scaler
@both_optimizers
def test_autocast_with_a_scaler_that_skips_an_overflow(make):
    def loss(model, step, rank):
        with torch.autocast(DEVICE.type, torch.float16 if ON_GPU else torch.bfloat16):
            return local_loss(model, step, rank)

    model, ref_model, scaling = network(), network(), scaler()
    ours, theirs = make(model.parameters()), plain(ref_model.parameters())
    for step in range(3):
        ours.zero_grad()
        factor = 1e38 if (step, RANK) == (1, LAST) else 1
        scaling.scale(loss(model, step, RANK) * factor).backward()
        scaling.step(ours)
        scaling.update()
    for step in (0, 2):
        theirs.zero_grad()
        for rank in range(SIZE):
            (loss(ref_model, step, rank) * 256).backward()
        for param in ref_model.parameters():
            param.grad /= 256 * SIZE
        theirs.step()
    # The last bit of a weight can change how a 16-bit activation rounds.
    same_weights(model, ref_model, 1e-3)
    assert scaling.get_scale() == 128


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_are_the_rounding_of_float32_ones(dtype):
    weight, master = parameter(5001, dtype=dtype), parameter(5001)
    slope = torch.arange(5001, device=DEVICE) % 7 - 3
    ours, theirs = hvd.optim.AdamW([weight], 0.01), torch.optim.AdamW([master], 0.01)
    train(weight, ours, lambda w, step: (w * slope * (RANK + step)).sum())
    train(master, theirs, lambda w, step: (w * slope * (LAST / 2 + step)).sum())
    saved = ours.state_dict()["state"][0]["master_weights"].to(DEVICE)
    close(saved, master.detach())
    close(weight.detach(), saved.to(dtype), 0)


# ---- SyncBatchNorm.


def rows_by_rank(least):
    return [least + 3 * rank for rank in range(SIZE)] if SIZE > 1 else [4]


@pytest.mark.parametrize(
    ("least", "momentum", "mean", "tolerance"),
    [(2, 0.1, 0, 1e-4), (0, None, 0, 1e-4), (0, 0.1, 1e4, 0.1)],
    ids=["unequal batches", "an empty batch", "a large mean"],
)
@pytest.mark.parametrize("shape", [(3, 8), (1, 4, 2)])
def test_batch_norm_is_that_of_the_whole_batch(shape, least, momentum, mean, tolerance):
    """Near 1e4, float32 values are 1e-3 apart, and their squares 8 times the variance apart."""
    if mean and SIZE == 1:
        pytest.skip("only for several ranks")
    torch.manual_seed(0)
    sizes = rows_by_rank(least)
    kind = nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d
    exact = kind(shape[0], momentum=momentum).double()
    synced = hvd.SyncBatchNorm(shape[0], momentum=momentum).to(DEVICE)

    def same(ours, theirs):
        close(ours, theirs.to(DEVICE, ours.dtype), tolerance)

    for _ in range(2):
        whole = (torch.randn(sum(sizes), *shape) + mean).double().requires_grad_()
        weights = torch.randn_like(whole)
        own = whole.detach().split(sizes)[RANK].to(DEVICE, torch.float32).requires_grad_()
        expected, output = exact(whole), synced(own)
        (expected * weights).sum().backward()
        (output * weights.split(sizes)[RANK].to(output)).sum().backward()
        same(output, expected.split(sizes)[RANK])
        same(own.grad, whole.grad.split(sizes)[RANK])
    same(hvd.allreduce(synced.weight.grad), exact.weight.grad / SIZE)
    for name, value in synced.state_dict().items():
        same(value, exact.state_dict()[name])


@needs_peers
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm_makes_one_float32_sum_each_way_and_never_waits(dtype, monkeypatch):
    synced = hvd.SyncBatchNorm(3, momentum=None).to(DEVICE)
    own = batch(0, RANK).to(dtype).requires_grad_()
    submitted = calls_of(monkeypatch, hvd.collectives, "start_group")
    with no_wait_for_the_gpu(), torch.autocast(DEVICE.type, torch.bfloat16):
        output = synced(own)
        output.sum().backward()
    assert output.dtype == own.grad.dtype == dtype
    sent = [
        (options.kind, options.reduction, one.dtype)
        for options, group, *_ in submitted
        for one in group
    ]
    assert sent == [(ALLREDUCE, reduction_code(hvd.Sum), torch.float32)] * 2


# ---- Streams.


@contextmanager
def on_a_side_stream():
    """The side stream waits for the default stream, but the default stream does not wait for it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield side


def stall():
    """Blocks the current stream for about 30 ms, so that work that fails to wait runs too early."""
    torch.cuda._sleep(50_000_000)


@needs_gpu
@pytest.mark.parametrize("finishes_there", [True, False])
@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (partial(hvd.allreduce_async, op=hvd.Sum), [TOTAL] * SIZE),
        (lambda own: hvd.allreduce_async_(own[::2], op=hvd.Max), [SIZE] * ((SIZE + 1) // 2)),
        (partial(hvd.broadcast_async, root_rank=LAST), [SIZE] * SIZE),
        (partial(hvd.reducescatter_async, op=hvd.Sum), [TOTAL]),
        (lambda own: hvd.allgather_async(own[:1]), range(1, SIZE + 1)),
        (hvd.alltoall_async, range(1, SIZE + 1)),
    ],
    ids=["allreduce", "strided", "broadcast", "reducescatter", "allgather", "alltoall"],
)
def test_a_collective_waits_for_a_side_stream(start, expected, finishes_there):
    def finish(handle):
        result = hvd.synchronize(handle)
        return (result[0] if isinstance(result, tuple) else result).tolist()

    # The first round loads kernels and allocates, which waits for the GPU and would hide a fault.
    for factor in (1, 2):
        own = full((SIZE,), 0.0)
        with on_a_side_stream() as side:
            stall()
            handle = start(own.fill_(factor * (RANK + 1)))
        with torch.cuda.stream(side if finishes_there else None):
            assert finish(handle) == [factor * value for value in expected]
        side.synchronize()


@needs_gpu
def test_an_output_comes_from_the_pool_of_its_operations_stream():
    """PyTorch hands out memory that earlier work on the pool's stream may still be using."""
    with on_a_side_stream() as side:
        handle = hvd.allgather_async(tensor([RANK]))
    output = hvd.synchronize(handle)
    (stream,) = (
        segment["stream"]
        for segment in torch.cuda.memory_snapshot()
        if 0 <= output.data_ptr() - segment["address"] < segment["total_size"]
    )
    assert stream == side.cuda_stream


@needs_gpu
@pytest.mark.parametrize(
    "make",
    [wrapped, fused, partial(fused, backward_passes_per_step=1)],
    ids=["wrapped", "fused", "overlapped"],
)
def test_training_works_on_a_side_stream(make):
    model, ref_model = network(), network()
    ours = make(model.parameters())
    batches = [batch(step, RANK) for step in range(3)]
    # The stall makes each gradient late, so reading it on the wrong stream gives wrong weights.
    for param in model.parameters():
        param.register_hook(lambda _: stall())
    with on_a_side_stream() as side:
        train(model, ours, lambda m, step: m(batches[step]).square().mean())
        seen = copy.deepcopy(model.state_dict())
    side.synchronize()
    train(ref_model, plain(ref_model.parameters()), global_loss)
    close(seen, ref_model.state_dict(), 2e-5)


# ---- Where a fused optimizer keeps the weights.


def addresses(params):
    return [param.data_ptr() for param in params]


@pytest.mark.filterwarnings("error:RNN module weights are not part")
@both_optimizers
def test_an_rnns_weights_stay_in_cudnns_buffer(make):
    def loss(rnn, step, rank=RANK):
        return rnn(batch(step, rank)[0])[0].square().mean()

    # With these sizes, most weights in that buffer are not aligned to 16 bytes.
    torch.manual_seed(0)
    model, ref_model = nn.GRU(3, 5, 2).to(DEVICE), nn.GRU(3, 5, 2).to(DEVICE)
    ref_model.load_state_dict(model.state_dict())
    before = addresses(model.parameters())
    train(model, make(model.parameters()), loss)
    theirs = plain(ref_model.parameters())
    train(
        ref_model, theirs, lambda m, step: sum(loss(m, step, rank) for rank in range(SIZE)) / SIZE
    )
    same_weights(model, ref_model)
    assert addresses(model.parameters()) == before


def test_views_of_a_buffer_are_updated_where_they_lie():
    buffer = torch.arange(40.0, device=DEVICE)
    expected = buffer.clone()
    parts = [slice(1, 8), slice(8, 19), slice(20, 30, 2)]
    params = [nn.Parameter(buffer[part]) for part in parts]
    ours = hvd.optim.SGD(params, lr=1)
    with pytest.raises(ValueError, match=r"overlaps.*one Parameter in both places"):
        ours.add_param_group({"params": nn.Parameter(buffer[1:4])})
    train(params, ours, lambda *_: sum(param.sum() for param in params))
    for part in parts:
        expected[part] -= 3
    close(buffer, expected, 0)


@pytest.mark.skipif(ON_GPU, reason="only for CPUs")
@both_optimizers
@pytest.mark.parametrize("is_shared", [False, True])
def test_weights_at_an_odd_address_as_from_a_mapped_file(make, is_shared):
    weight = nn.Parameter(torch.frombuffer(bytearray(401), dtype=torch.float32, offset=1))
    view = weight.data if is_shared else None
    hvd.broadcast_parameters([weight], 0)
    train(weight, make([weight]), lambda w, _: w.sum(), range(2))
    close(view if is_shared else weight.data, full((100,), -0.29))
    assert weight.data_ptr() % 4 == (is_shared or make is wrapped)


def test_two_optimizers_may_alternate_on_a_parameter():
    weight = parameter(3, dtype=torch.bfloat16)
    first, second = (hvd.optim.SGD([weight], lr) for lr in (1, 2))
    for ours in (first, second, first):
        train(weight, ours, lambda w, _: w.sum(), [0])
    assert weight.tolist() == [-3] * 3


def test_an_earlier_optimizers_hooks_do_nothing():
    weight = parameter(3)
    _earlier = hvd.optim.SGD([weight], 1, backward_passes_per_step=1)
    train(weight, hvd.optim.SGD([weight], 2), lambda w, _: w.sum())
    assert weight.tolist() == [-5] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_in_place_marks_one_parameter_and_never_waits(dtype, monkeypatch):
    params = [parameter(3, dtype=dtype) for _ in range(3)]
    ours = hvd.optim.SGD(params, lr=1)
    marked = calls_of(monkeypatch, c, "halay_param_mark_written")
    with no_wait_for_the_gpu():
        for step in range(3):
            train(params, ours, lambda *_: sum(param.sum() for param in params), [step])
            with torch.no_grad():
                params[1].clamp_(min=0)
    assert marked == [(ours._step.bound.by_id[id(params[1])].handle,)] * 2
    assert [param[0].item() for param in params] == [-2, 0, -2]
