"""Halay in one process with torch.compile and torch.distributed."""

import os

import pytest
import torch
import torch.distributed as dist
from common import RANK, SIZE, global_loss, local_loss, network, same_weights, train

import halay.torch as hvd


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_compiled_iteration(is_fused):
    model, ref_model = network(), network()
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
        expected = global_loss(model, step).item()
        assert finish(local_loss(forward, step)).item() == pytest.approx(expected)
    train(ref_model, torch.optim.SGD(ref_model.parameters(), 0.1), global_loss)
    same_weights(model, ref_model)


def test_gloo_works_while_an_operation_is_pending(tmp_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rendezvous = hvd.broadcast_object((tmp_path / "rendezvous").as_uri())
    dist.init_process_group("gloo", rendezvous, rank=RANK, world_size=SIZE)
    theirs = torch.ones(1)
    handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
    dist.all_reduce(theirs)
    assert theirs == hvd.synchronize(handle) == SIZE
    dist.destroy_process_group()
