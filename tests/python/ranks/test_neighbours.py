"""Halay beside torch.compile and torch.distributed."""

import os

import pytest
import torch
import torch.distributed as dist
from job import RANK, SIZE, network, own_loss, same_weights, train, whole_loss

import halay.torch as hvd


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_compiled_iteration(is_fused):
    model, twin = network(), network()
    if is_fused:
        ours = hvd.optim.SGD(model.parameters(), 0.1)
    else:
        ours = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    forward = torch.compile(model, backend="aot_eager")

    @torch.compile(backend="eager")
    def finish(loss):
        loss.backward()
        ours.step()
        return hvd.allreduce(loss.detach())

    for step in range(3):
        ours.zero_grad()
        expected = whole_loss(model, step).item()
        assert finish(own_loss(forward, step)).item() == pytest.approx(expected)
    train(twin, torch.optim.SGD(twin.parameters(), 0.1), whole_loss)
    same_weights(model, twin)


def test_gloo_works_while_an_operation_is_pending(tmp_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = hvd.broadcast_object((tmp_path / "meeting").as_uri())
    dist.init_process_group("gloo", meeting, rank=RANK, world_size=SIZE)
    theirs = torch.ones(1)
    handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
    dist.all_reduce(theirs)
    assert theirs == hvd.synchronize(handle) == SIZE
    dist.destroy_process_group()
