import gc
import inspect
import os
import random
from concurrent.futures import ThreadPoolExecutor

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
    needs_peers,
    network,
    same_weights,
    tensor,
)
from torch.utils.data import DataLoader

import halay.torch as hvd

BASE = torch.arange(1.0, 2 * SIZE + 1, device=DEVICE)
OWN = BASE * (RANK + 1)
MEAN = TOTAL / SIZE


def test_arguments_are_in_horovods_order():
    def names(function):
        return " ".join(inspect.signature(function).parameters)

    scales = "prescale_factor postscale_factor"
    assert names(hvd.allreduce) == f"tensor average name compression op {scales} process_set"
    assert names(hvd.grouped_allreduce_async_) == f"tensors average name op {scales} process_set"
    assert names(hvd.reducescatter) == f"tensor name compression op process_set {scales}"
    assert (hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product) == (0, 1, 2, 3, 4, 5)


def test_the_queries():
    assert (hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()) == (
        RANK,
        SIZE,
        0,
        1,
    )
    assert (hvd.mpi_built(), hvd.mpi_threads_supported(), hvd.gloo_built()) == (True, True, False)


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float32", "float64", "uint8", "int8", "int32", "int64"]
)
def test_every_form_of_allreduce(name):
    # The sums are small enough to be exact in every type.
    parts = [((BASE + rank) % 5).to(getattr(torch, name)) for rank in range(SIZE)]
    own, expected = parts[RANK], sum(parts)
    close(hvd.allreduce(own, op=hvd.Sum), expected)
    close(hvd.synchronize(hvd.allreduce_async(own, average=False)), expected)
    close(hvd.grouped_allreduce([own, own[:0]], op=hvd.Sum), [expected, own[:0]])
    close(hvd.synchronize(hvd.grouped_allreduce_async([own], op=hvd.Sum)), (expected,))
    copies = [own.clone() for _ in range(4)]
    assert hvd.allreduce_(copies[0], op=hvd.Sum) is copies[0]
    assert hvd.synchronize(hvd.allreduce_async_(copies[1], op=hvd.Sum)) is copies[1]
    hvd.grouped_allreduce_(copies[2:3], op=hvd.Sum)
    hvd.synchronize(hvd.grouped_allreduce_async_(copies[3:], op=hvd.Sum))
    close(copies, [expected] * 4)


def test_reductions_scales_and_compression():
    close(hvd.allreduce(OWN), BASE * MEAN)
    close(hvd.allreduce(OWN, op=hvd.Min), BASE)
    close(hvd.allreduce(BASE, op=hvd.Product), BASE**SIZE)
    close(hvd.allreduce(OWN, op=hvd.Sum, prescale_factor=2, postscale_factor=3), BASE * TOTAL * 6)
    close(hvd.allreduce(OWN, prescale_factor=0), BASE * 0)
    fine = tensor([1 + 2.0**-9, 1 + 2.0**-12])
    assert hvd.allreduce(fine, compression=hvd.Compression.fp16).tolist() == [1 + 2**-9, 1]
    assert hvd.allreduce(fine, compression=hvd.Compression.bf16).tolist() == [1, 1]
    assert hvd.allreduce(tensor(70000), compression=hvd.Compression.fp16) == 70000


def test_ranks_may_lay_a_tensor_out_differently():
    whole = torch.arange(48.0, device=DEVICE).view(2, 3, 4, 2)
    own = whole.clone(memory_format=torch.channels_last if RANK else torch.contiguous_format)
    strides = own.stride()
    close(hvd.allreduce_(own), whole)
    assert own.stride() == strides
    close(hvd.allreduce(whole[..., 0].mT), whole[..., 0].mT)


def test_a_name_may_come_again_with_another_tensor():
    ones = full((2, 3), 1.0)
    for one in (
        ones,
        ones.clone(),
        ones.t().clone(),
        ones.int(),
        ones[0].clone(),
        ones[0].clone(),
    ):
        for op, factor in ((hvd.Sum, SIZE), (hvd.Sum, SIZE), (hvd.Max, 1)):
            expected = one * factor
            assert hvd.synchronize(hvd.allreduce_async_(one, name="again", op=op)) is one
            close(one, expected)


def test_allgather_broadcast_alltoall_and_reducescatter():
    gathered = hvd.allgather(full((RANK, 2), RANK))
    assert gathered.tolist() == [[rank] * 2 for rank in range(SIZE) for _ in range(rank)]
    close(hvd.broadcast(OWN, LAST), BASE * SIZE)
    close(hvd.synchronize(hvd.broadcast_async_(OWN.clone(), 0)), BASE)
    output, counts = hvd.alltoall(full((TOTAL,), RANK), range(1, SIZE + 1))
    assert output.tolist() == [rank for rank in range(SIZE) for _ in range(RANK + 1)]
    close(counts, torch.full((SIZE,), RANK + 1, dtype=torch.int32))
    share = hvd.reducescatter(torch.arange(SIZE + 1.0, device=DEVICE), op=hvd.Sum)
    assert share.tolist() == ([0, SIZE] if RANK == 0 else [(RANK + 1) * SIZE])


def gradient_of(operation):
    """The loss on rank r weighs element i of the output by (r + 1) * (i + 1)."""
    leaf = OWN.clone().requires_grad_()
    output = operation(leaf)
    output = output if isinstance(output, torch.Tensor) else output[0]
    (output * (RANK + 1) * torch.arange(1, len(output) + 1, device=DEVICE)).sum().backward()
    return leaf.grad


def test_gradients_are_horovods():
    pairs = tensor([(rank + 1) * i for rank in range(SIZE) for i in (1.0, 2.0)])
    close(gradient_of(hvd.allreduce), BASE * MEAN)
    close(gradient_of(lambda x: hvd.grouped_allreduce([x, 2 * x], op=hvd.Sum)), BASE * TOTAL)
    close(gradient_of(hvd.allgather), (BASE + len(BASE) * RANK) * MEAN)
    close(gradient_of(lambda x: hvd.broadcast(x, LAST)), BASE * MEAN * (RANK == LAST))
    close(gradient_of(hvd.reducescatter), pairs)
    close(
        gradient_of(lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2)), 2 * SIZE * pairs
    )
    returned = [(rank + 1) * (2 * RANK + i) for rank in range(SIZE) for i in (1.0, 2.0)]
    close(gradient_of(hvd.alltoall), tensor(returned))
    with pytest.raises(NotImplementedError, match=r"only hvd\.Sum and hvd\.Average"):
        gradient_of(lambda x: hvd.allreduce(x, op=hvd.Max))


def test_names_pair_operations_from_any_thread_in_any_order():
    order = random.Random(RANK).sample(range(50), 50)
    with ThreadPoolExecutor(4) as pool:
        handles = list(pool.map(lambda i: hvd.allreduce_async(OWN * i, name=f"t{i}"), order))
    while not all(map(hvd.poll, handles)):
        os.sched_yield()
    close([hvd.synchronize(handle) for handle in handles], [BASE * MEAN * i for i in order])
    assert hvd.synchronize(handles[0]) is None
    with pytest.raises(ValueError, match="has been synchronized"):
        hvd.poll(handles[0])


@needs_peers
@pytest.mark.parametrize(
    "call",
    [
        lambda: hvd.allreduce(full((RANK + 1,), 1.0)),
        lambda: hvd.allreduce(BASE.double() if RANK else BASE),
        lambda: hvd.broadcast(BASE, RANK),
        lambda: hvd.broadcast_object(1, RANK),
        lambda: hvd.allgather(BASE) if RANK else hvd.allreduce(BASE),
        lambda: hvd.broadcast_parameters({"w": BASE, f"v{RANK}": BASE}, 0),
    ],
)
def test_a_mismatch_raises_on_every_rank_and_the_next_call_works(call):
    with pytest.raises(hvd.HorovodInternalError, match="rank"):
        call()
    close(hvd.allreduce(OWN), BASE * MEAN)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hvd.allreduce(BASE, average=True, op=hvd.Sum), "not both"),
        (lambda: hvd.allreduce(torch.view_as_complex(BASE.view(-1, 2))), "not supported"),
        (lambda: hvd.allreduce([1.0]), "not a list"),
        (lambda: hvd.allreduce(BASE.to_sparse()), "dense"),
        (lambda: hvd.allreduce(BASE, name="a\0b"), "NUL"),
        (lambda: hvd.broadcast(BASE, SIZE), "root"),
        (lambda: hvd.reducescatter(tensor(1.0)), "no rows"),
        pytest.param(lambda: hvd.alltoall(BASE[1:]), "do not divide", marks=needs_peers),
        (lambda: hvd.alltoall(BASE, [0] * (SIZE + 1)), f"{SIZE + 1} splits"),
        (lambda: hvd.alltoall(BASE, [9] * SIZE), "do not add up"),
        (lambda: hvd.alltoall(BASE, [1] * SIZE), "splits do not add up"),
        (lambda: hvd.add_process_set(range(SIZE)), "already"),
        (lambda: hvd.add_process_set([SIZE]), str(SIZE)),
    ],
)
def test_a_bad_argument_is_a_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@needs_peers
def test_a_pending_name_is_refused():
    handle = hvd.allreduce_async(BASE, name=f"of {RANK}")
    with pytest.raises(ValueError, match="already pending"):
        hvd.allreduce_async(BASE, name=f"of {RANK}")
    hvd.barrier()
    others = [hvd.allreduce_async(BASE, name=f"of {rank}") for rank in range(SIZE) if rank != RANK]
    close([hvd.synchronize(one) for one in [handle, *others]], [BASE] * SIZE)


def test_what_halay_lacks_says_so():
    with pytest.raises(NotImplementedError, match="no Adasum"):
        hvd.allreduce(BASE, op=hvd.Adasum)


@needs_peers
def test_a_process_set():
    later = hvd.add_process_set(range(1, SIZE))
    assert (later.size(), later.included(), later.process_set_id) == (SIZE - 1, RANK > 0, 1)
    if RANK:
        assert later.rank() == RANK - 1
        close(hvd.allreduce(OWN, op=hvd.Sum, process_set=later), BASE * (TOTAL - 1))
        assert hvd.broadcast_object(RANK, SIZE - 1, process_set=later) == SIZE - 1
        hvd.barrier(later)
    else:
        with pytest.raises(ValueError, match="not in the process set"):
            hvd.allreduce(OWN, process_set=later)
    assert [hvd.remove_process_set(later) for _ in range(2)] == [True, False]
    with pytest.raises(ValueError, match="removed"):
        hvd.allreduce(OWN, process_set=later)
    close(hvd.allreduce(OWN), BASE * MEAN)


def test_joined_ranks_give_zeros_and_unnamed_operations_pair_again():
    sums = [hvd.allreduce(tensor(1.0), op=hvd.Sum).item() for _ in range(RANK + 1)]
    assert hvd.join() == SIZE - 1
    assert sums == [SIZE - step for step in range(RANK + 1)]
    close(hvd.allreduce(OWN), BASE * MEAN)


def test_a_sparse_allreduce():
    own = torch.sparse_coo_tensor(
        [[RANK, SIZE, SIZE]], [1.0, 1, 2], (SIZE + 1,), check_invariants=True
    ).to(DEVICE)
    mean = hvd.sparse_allreduce_async(own, "sparse", hvd.Average)()
    close(mean.to_dense(), tensor([1 / SIZE] * SIZE + [3]))


def test_a_model_and_an_optimizer_that_only_the_root_has_used_are_broadcast():
    model = network(RANK).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr=RANK + 1.0)
    if RANK == LAST:
        sum(param.sum() for param in model.parameters()).backward()
        optimizer.step()
        model.load_state_dict(network(7).state_dict())
    hvd.broadcast_parameters(model.state_dict(), LAST)
    hvd.broadcast_optimizer_state(optimizer, LAST)
    same_weights(model, network(7), 0)
    assert optimizer.param_groups[0]["lr"] == SIZE
    close(optimizer.state[model[0].bias]["exp_avg"], full((4,), 0.1))


def in_a_worker(batch):
    with pytest.raises(hvd.HorovodInternalError, match="forked"):
        hvd.barrier()
    return hvd.rank()


@pytest.mark.filterwarnings("ignore")
def test_data_loader_workers_know_their_rank_and_leave_the_job_alone():
    gc.collect()  # A forked worker must find no CUDA tensor to free.
    loader = DataLoader(
        range(2), num_workers=2, collate_fn=in_a_worker, multiprocessing_context="fork"
    )
    assert list(loader) == [RANK] * 2
    close(hvd.allreduce(OWN), BASE * MEAN)
