"""torch.distributed on the "halay" back end."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from common import (
    DEVICE,
    LAST,
    RANK,
    SIZE,
    TOTAL,
    close,
    full,
    local_loss,
    matches_reference,
    needs_peers,
    network,
    tensor,
    train,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import halay.torch as hvd
from halay._core import handles, world


@pytest.fixture(scope="module", autouse=True)
def default_group():
    dist.init_process_group("halay")
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (RANK, SIZE, "halay")
    yield
    dist.destroy_process_group()
    # Other tests add process sets of the same ranks.
    for process_set in list(world.current_context().process_sets.values()):
        hvd.remove_process_set(process_set)


def by_rank(length=2):
    return [full((length,), rank + 1.0) for rank in range(SIZE)]


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("SUM", TOTAL),
        ("AVG", TOTAL / SIZE),
        ("MIN", 1),
        ("MAX", SIZE),
        ("PRODUCT", [1, 2, 6, 24][LAST]),
    ],
)
def test_allreduce_and_reduce(op, expected):
    values = full((3, 2), RANK + 1.0).t()
    dist.all_reduce(values, getattr(dist.ReduceOp, op))
    close(values, full((2, 3), float(expected)))
    values = full((2,), RANK + 1.0)
    dist.reduce(values, LAST, getattr(dist.ReduceOp, op))
    close(values, full((2,), float(expected if RANK == LAST else RANK + 1)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_broadcast_and_the_allgathers(mode, dtype):
    with mode():
        parts = [part.to(dtype) for part in by_rank()]
        own, outputs = parts[RANK].clone(), [torch.zeros_like(part) for part in parts]
        stacked = torch.zeros_like(torch.stack(parts))
        dist.all_gather(outputs, own)
        work = dist.all_gather_into_tensor(stacked, own, async_op=True)
    work.get_future().wait()
    with mode():
        dist.broadcast(own, LAST)
    close([outputs, stacked, own], [parts, torch.stack(parts), parts[LAST]])


def test_an_allgather_of_unequal_tensors():
    parts = [full((rank, 2), float(rank)) for rank in range(SIZE)]
    outputs = [torch.zeros_like(part) for part in parts]
    dist.all_gather(outputs, parts[RANK])
    close(outputs, parts)


def test_reduce_scatter():
    parts = [part * (RANK + 1) for part in by_rank()]
    outputs = full((2,), 0.0), full((2,), 0.0)
    dist.reduce_scatter(outputs[0], parts)
    dist.reduce_scatter_tensor(outputs[1], torch.cat(parts))
    close(list(outputs), [by_rank()[RANK] * TOTAL] * 2)


def test_alltoall_gather_and_scatter():
    sent = torch.cat([full((rank + 1, 2), RANK + 1.0) for rank in range(SIZE)])
    received = full((SIZE * (RANK + 1), 2), 0.0)
    dist.all_to_all_single(received, sent, [RANK + 1] * SIZE, list(range(1, SIZE + 1)))
    close(received.flatten(), torch.cat(by_rank(2 * (RANK + 1))))
    received = full((SIZE,), 0.0)
    dist.all_to_all_single(received, full((SIZE,), RANK + 1.0))
    close(received, torch.cat(by_rank(1)))
    gathered = [full((2,), 0.0) for _ in range(SIZE)] if RANK == LAST else None
    dist.gather(by_rank()[RANK], gathered, LAST)
    close(gathered, by_rank() if RANK == LAST else None)
    own = full((2,), 0.0)
    dist.scatter(own, gathered, LAST)
    close(own, by_rank()[RANK])


def test_objects():
    pytest.importorskip("numpy", reason="PyTorch unpickles objects through NumPy")
    everyones, roots = [None] * SIZE, ["x" * RANK]
    dist.all_gather_object(everyones, "x" * RANK)
    dist.broadcast_object_list(roots, LAST)
    assert (everyones, roots) == (["x" * rank for rank in range(SIZE)], ["x" * LAST])


def test_a_wait_or_a_poll_completes_the_earlier_operations_too():
    for finish in ("wait", "is_completed"):
        outputs = [full((2,), 0.0) for _ in range(SIZE)]
        dist.all_gather(outputs, by_rank()[RANK], async_op=True)
        work = dist.barrier(async_op=True)
        while not getattr(work, finish)():
            pass
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        close(outputs, by_rank())


def test_an_operation_sees_the_output_of_an_earlier_one():
    for _ in range(20):
        gathered = full((SIZE,), 0.0)
        dist.all_gather_into_tensor(gathered, full((1,), 1.0), async_op=True)
        dist.all_reduce(gathered, async_op=True)
        dist.all_reduce(gathered)
        close(gathered, full((SIZE,), float(SIZE**2)))


def test_callbacks_of_futures_may_call_collectives():
    def allreduce(values):
        return dist.all_reduce(values, async_op=True).get_future()

    for _ in range(10):
        firsts = (allreduce(full((1,), 10.0**i)) for i in range(4))
        chains = [one.then(lambda done: allreduce(done.value()[0]).wait()[0]) for one in firsts]
        close(torch.cat([one.wait() for one in chains]), SIZE**2 * tensor([1.0, 10, 100, 1000]))


def test_a_signal_handler_may_call_a_collective_during_a_wait(monkeypatch):
    outer, inner = full((1,), 1.0), full((1,), 2.0)

    def interrupted(handle):
        monkeypatch.undo()
        dist.all_reduce(inner)
        return handles.synchronize(handle)

    monkeypatch.setattr(handles, "synchronize", interrupted)
    dist.all_reduce(outer)
    assert (outer.item(), inner.item()) == (SIZE, 2 * SIZE)


@needs_peers
def test_groups_may_leave_ranks_out_share_ranks_and_run_in_any_order():
    ranks = list(range(1, SIZE))
    groups = [dist.new_group(ranks), dist.new_group(ranks)]
    if RANK in ranks:
        values = [tensor([float(RANK)]), tensor([10.0 * RANK])]
        order = [0, 1] if RANK % 2 else [1, 0]
        works = [dist.all_reduce(values[i], group=groups[i], async_op=True) for i in order]
        for work in works:
            work.wait()
        close(torch.cat(values), tensor([1.0, 10.0]) * sum(ranks))
        own = tensor([RANK])
        dist.broadcast(own, LAST, groups[0])
        assert (own.item(), dist.get_rank(groups[0])) == (LAST, RANK - 1)


def test_a_gloo_group_works_beside_it(monkeypatch):
    if hvd.local_size() < SIZE:
        pytest.skip("only for one host")
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    values = torch.ones(1)
    dist.all_reduce(values, group=dist.new_group(backend="gloo"))
    assert values.item() == SIZE


@needs_peers
def test_what_cannot_work_is_an_error():
    with pytest.raises(hvd.HorovodInternalError, match="distributed's group 0"):
        dist.all_reduce(full((RANK + 1,), 1.0))
    with pytest.raises(RuntimeError, match="distributed's group 0"):
        dist.all_reduce(full((RANK + 1,), 1.0), async_op=True).get_future().wait()
    with pytest.raises(ValueError, match=f"the result has {SIZE} elements"):
        dist.all_gather_into_tensor(full((SIZE + 1,), 0.0), full((1,), 1.0))
    with pytest.raises(ValueError, match=r"no ReduceOp\.BAND"):
        dist.all_reduce(tensor([1]), dist.ReduceOp.BAND)
    with pytest.raises(NotImplementedError, match="no send or recv"):
        dist.send(tensor([1]), (RANK + 1) % SIZE)
    with pytest.raises(ValueError, match="call new_group on every rank"):
        dist.new_group([RANK], use_local_synchronization=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001},
        {"find_unused_parameters": True},
        {"static_graph": True},
        None,
    ],
)
def test_ddp_matches_one_process(options):
    model, reference = DistributedDataParallel(network(seed=RANK), **options or {}), network()
    if options is None:
        model.register_comm_hook(None, allreduce_hook)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), local_loss)
    matches_reference(model, reference, torch.optim.SGD(reference.parameters(), lr=0.1))


@needs_peers
def test_ddps_backward_pass_goes_on_while_a_bucket_waits():
    """Rank 0 reaches the first layer before the others start, or else the barrier fails."""
    model, other_group = DistributedDataParallel(network(), bucket_cap_mb=0.001), dist.new_group()
    # DDP cuts its buckets anew after the first pass.
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), local_loss, range(2))
    loss = local_loss(model, 0)
    if RANK == 0:
        model.module[0].weight.register_hook(lambda _: dist.barrier(other_group))
    else:
        dist.barrier(other_group)
    loss.backward()
    grad = model.module[-1].weight.grad
    close(grad, hvd.broadcast(grad, 0), 0)


def test_power_sgd_keeps_the_ranks_alike():
    pytest.importorskip("numpy", reason="PowerSGDState imports NumPy")
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), local_loss, range(6))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    close(weights, hvd.broadcast(weights, 0), 0)


def test_ddp_with_sparse_gradients():
    torch.manual_seed(0)
    reference = nn.Embedding(9, 2, sparse=True).to(DEVICE)
    model = DistributedDataParallel(copy.deepcopy(reference))
    model(tensor([0, RANK])).square().sum().backward()
    (reference(tensor([[0, rank] for rank in range(SIZE)])).square().sum() / SIZE).backward()
    close(model.module.weight.grad.to_dense(), reference.weight.grad.to_dense())


def test_ddp_resumes_from_rank_0s_state():
    reference = network()
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    train(model, optimizer, local_loss, range(2))
    saved = hvd.broadcast_object([model.module.state_dict(), optimizer.state_dict()], 0)
    model = DistributedDataParallel(network(seed=1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model.module.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, local_loss, range(2, 4))
    plain = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    matches_reference(model, reference, plain, range(4))
