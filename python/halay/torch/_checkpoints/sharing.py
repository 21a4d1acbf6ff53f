"""Decides which rank saves each tensor, by comparing the ranks' checksums.

A tensor that is equal on all ranks is saved once, by any of them. If it differs, rank 0 saves it
under its name, and each rank with other values saves those under rank_prefix() and that name.
"""

from __future__ import annotations

import heapq
from collections.abc import Container

import torch
from torch import Tensor

from halay._core import world
from halay._core.process_sets import global_process_set
from halay.torch._autograd import collectives
from halay.torch._checksum import checksum
from halay.torch._intents import sum_integers

_ROW_BYTES = 8 * 1021


def rank_prefix() -> str:
    return f"rank {world.rank()}/"


def _quick_checksum(tensor: Tensor) -> Tensor:
    """A large tensor of floats is first folded into row and column sums, at memory's speed.

    Masks and indices are not, since two regular patterns could have the same sums.
    """
    if tensor.nbytes < 8 * _ROW_BYTES or not tensor.is_floating_point():
        return checksum(tensor)
    data = tensor.contiguous().flatten().view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) // _ROW_BYTES * _ROW_BYTES
    rows = data[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
    return checksum(torch.cat([rows.sum(0), rows.sum(1), data[end:].long()]))


def assign(
    tensors: dict[str, Tensor], equal_addresses: Container[int]
) -> tuple[dict[str, int], set[str], set[str]]:
    """Collective. The tensors at `equal_addresses` are known to be equal on all ranks.

    Returns the rank that saves each of rank 0's tensors, the names of those that differ between
    ranks, and the names of those that this rank must save for itself.
    """
    if world.size() == 1:
        return dict.fromkeys(tensors, 0), set(), set()
    sums = [
        0 if one.data_ptr() in equal_addresses else _quick_checksum(one) for one in tensors.values()
    ]
    digests = {
        name: (one.nbytes, f"{one.dtype} {one.shape} {int(total)}")
        for (name, one), total in zip(tensors.items(), sums)
    }
    rank0_digests = collectives.broadcast_object(digests, 0, "a save or load of hvd.Checkpoints")
    matches = [int(digests.get(name) == digest) for name, digest in rank0_digests.items()]
    counts = sum_integers(matches, "which saved tensors are equal", global_process_set)
    differing = {name for name, count in zip(rank0_digests, counts) if count < world.size()}
    savers = dict.fromkeys(rank0_digests, 0)
    loads = [(0, rank) for rank in range(world.size())]
    for name, (size, _) in rank0_digests.items():
        if name not in differing:
            assigned, savers[name] = loads[0]
            heapq.heapreplace(loads, (assigned + size, savers[name]))
    return savers, differing, {name for name in digests if digests[name] != rank0_digests.get(name)}
