"""What keeps the ranks' models equal: the broadcasts, the replica check and batch statistics."""

import itertools

import pytest
import torch
from common import DEVICE, LAST, RANK, SIZE, close, full, needs_peers, parameter, tensor
from torch import nn

import halay.torch as hvd
from halay.torch._checksum import checksum
from halay.torch._replicas import TorchReplicaCheck

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

# ---- broadcast_parameters.


def holding(table):
    module = nn.Module()
    module.register_buffer("table", table)
    return module


def shifted_diagonal(rank):
    return (rank + 1) * torch.eye(4, device=DEVICE).roll(rank, 1)


BUFFERS = {
    "coo": lambda dense: dense.to_sparse(),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "expanded": lambda dense: dense[:, None].expand(2, 4, 3, 4),
    "expanded scalar": lambda dense: dense.sum().expand(5),
    "expanded to nothing": lambda dense: dense.expand(0, 4, 4),
    "windows": lambda dense: dense.flatten().unfold(0, 3, 1),
    "complex": lambda dense: torch.complex(dense, -dense).t(),
    "float8": lambda dense: dense.to(torch.float8_e5m2),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_buffer_is_broadcast_however_it_is_stored(kind):
    model = holding(BUFFERS[kind](shifted_diagonal(RANK)))
    hvd.broadcast_parameters(model.state_dict(), LAST)
    expected = BUFFERS[kind](shifted_diagonal(LAST))
    close(model.table.to_dense().to(torch.complex64), expected.to_dense().to(torch.complex64), 0)


@needs_peers
def test_a_sparse_buffer_of_another_size_is_refused_and_the_cure_works():
    model = holding(tensor([1.0, RANK]).to_sparse())
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 has 'table'.*broadcast_object"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    model.load_state_dict(hvd.broadcast_object(model.state_dict(), 0))
    close(model.table.to_dense(), tensor([1.0, 0]))


class Counting(nn.Module):
    """Its extra state is a copy, so a write to the state_dict does not reach the module."""

    def __init__(self, count, pack):
        super().__init__()
        self.weight, self.count, self.pack = parameter(2, float(RANK)), count, pack

    def get_extra_state(self):
        return self.pack(self.count)

    def set_extra_state(self, state):
        self.count = int(state["count"] if isinstance(state, dict) else state)


@pytest.mark.parametrize("pack", [int, tensor, lambda count: {"count": tensor(count)}])
def test_extra_state_must_be_equal_already(pack):
    model = Counting(7, pack)
    hvd.broadcast_parameters(model.state_dict(), LAST)
    close(model.weight.detach(), full((2,), float(LAST)))
    if SIZE > 1:
        model.count = RANK
        with pytest.raises(hvd.HorovodInternalError, match=r"_extra_state.*broadcast_object"):
            hvd.broadcast_parameters(model.state_dict(), LAST)
        model.load_state_dict(hvd.broadcast_object(model.state_dict(), LAST))
        assert model.count == LAST


# ---- broadcast_optimizer_state.


def test_the_groups_and_tensors_that_a_program_holds_still_steer_the_optimizer():
    weight, lr = parameter(1, 0.0), torch.tensor(RANK + 1.0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=lr))
    (group,) = optimizer.param_groups
    hvd.broadcast_optimizer_state(optimizer, LAST)
    assert lr == SIZE
    lr.fill_(0.25)
    group["maximize"] = True
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == 0.25


def test_betas_in_tensors_are_written_in_place():
    optimizer = torch.optim.Adam([parameter(1)])
    beta = torch.tensor(RANK / 8)
    optimizer.param_groups[0]["betas"] = beta, RANK / 4
    hvd.broadcast_optimizer_state(optimizer, LAST)
    assert optimizer.param_groups[0]["betas"] == (LAST / 8, LAST / 4)
    assert optimizer.param_groups[0]["betas"][0] is beta


# ---- The replica check.


def step(check, tensors, count=1):
    for _ in range(count):
        check.after_step(lambda: [(f"tensor {i}", one) for i, one in enumerate(tensors)])


def test_equal_tensors_of_any_kind_pass():
    kinds = torch.bool, torch.int8, torch.bfloat16, torch.int64, torch.complex128
    grid = torch.arange(6e5, device=DEVICE).view(1, 600, 1000)
    tensors = [
        *(full((3,), 1, dtype=dtype) for dtype in kinds),
        full((0, 2), 1.0, dtype=torch.float64),
        tensor(float("nan")),
        grid.double()[0, 1:2, 5],
        grid.mT.contiguous().mT if RANK else grid,
        shifted_diagonal(0).to_sparse(),
        parameter(2),
        torch.ones(2),
    ]
    step(TorchReplicaCheck(hvd.global_process_set), tensors, 300)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_checksum_sees_changes_that_a_plain_sum_would_miss(dtype):
    values = torch.randn(1 << 19, device=DEVICE).to(dtype)
    last_changed = values.clone()
    last_changed[-1] *= 1 + torch.finfo(dtype).eps
    variants = values, -values, values.flip(0), values.roll(1 << 18), last_changed
    assert len({int(checksum(one)) for one in variants}) == len(variants)


@needs_peers
def test_the_second_step_names_the_rank_and_the_first_tensor():
    check = TorchReplicaCheck(hvd.global_process_set)
    tensors = [tensor(1.0), tensor(RANK == LAST), tensor(RANK == LAST)]
    step(check, tensors)
    with pytest.raises(hvd.HorovodInternalError, match=rf"rank {LAST} differ .* tensor 1\. .*=off"):
        step(check, tensors)


@needs_peers
@pytest.mark.parametrize("index", [0, 15, 39])
def test_a_later_difference_is_found_within_256_steps(index):
    check, tensors = TorchReplicaCheck(hvd.global_process_set), list(full((40,), 1.0))
    step(check, tensors, 17)
    tensors[index] += RANK
    with pytest.raises(hvd.HorovodInternalError, match=rf"in tensor {index}\."):
        step(check, tensors, 256)


@needs_peers
@pytest.mark.parametrize(("setting", "expected"), [("on", [2, 16, 32]), ("OFF", []), ("0", [])])
def test_the_tensors_are_listed_only_for_a_check(setting, expected, monkeypatch):
    monkeypatch.setenv("HALAY_REPLICA_CHECK", setting)
    check, checked = TorchReplicaCheck(hvd.global_process_set), []
    for number in range(1, 40):
        check.after_step(lambda number=number: checked.append(number) or [])
    assert checked == expected


@needs_peers
def test_joined_ranks_are_left_out_and_all_tensors_are_checked_after_the_join():
    check, tensors = TorchReplicaCheck(hvd.global_process_set), [tensor(1.0), tensor(RANK > 0)]
    step(check, tensors, 40 if RANK else 1)
    hvd.join()
    step(check, tensors)
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 differ .* tensor 1\. .*join"):
        step(check, tensors)


@pytest.mark.skipif(SIZE < 3, reason="only for three ranks or more")
def test_a_process_set_compares_its_members_and_names_their_global_ranks():
    members = hvd.add_process_set([1, 2])
    if members.included():
        with pytest.raises(hvd.HorovodInternalError, match="rank 2 differ from those of rank 1"):
            step(TorchReplicaCheck(members), [tensor(RANK)], 2)
    hvd.remove_process_set(members)


# ---- SyncBatchNorm.


@pytest.mark.parametrize("momentum", [0.25, None])
@pytest.mark.parametrize(
    "missing", ["", "running_mean running_var", "num_batches_tracked", "weight", "bias"]
)
def test_batch_norm_chooses_its_statistics_as_pytorch_does(missing, momentum):
    torch.manual_seed(0)
    for is_training, is_tracking in itertools.product([False, True], repeat=2):
        whole = torch.randn(SIZE, 4, 3).to(DEVICE)
        plain, synced = (
            kind(3, momentum=momentum).to(DEVICE) for kind in (nn.BatchNorm1d, hvd.SyncBatchNorm)
        )
        for norm in plain, synced:
            for value in norm.state_dict().values():
                value.fill_(2)
            for name in missing.split():
                setattr(norm, name, None)
            norm.train(is_training).track_running_stats = is_tracking
        close(synced(whole[RANK]), plain(whole.flatten(0, 1)).view_as(whole)[RANK])
        close(synced.state_dict(), plain.state_dict())
