"""Allreduce of sparse tensors, by gathering every rank's entries."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from halay._core.handles import synchronize
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average, Sum, reduction_code
from halay.torch._autograd import collectives


def start_gathering_entries(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet
) -> int:
    if reduction_code(op) not in (reduction_code(Sum), reduction_code(Average)):
        raise ValueError("a sparse allreduce takes only hvd.Sum or hvd.Average")
    entries = tensor.detach().coalesce()
    parts = [entries.indices().t(), entries.values()]
    return collectives.grouped_allgather_async(parts, name, process_set)


def sparse_result(
    entries: tuple[Tensor, Tensor], like: Tensor, op: int, process_set: ProcessSet
) -> Tensor:
    indices, values = entries
    if op == Average:
        values = values / len(process_set.members())
    return torch.sparse_coo_tensor(indices.t(), values, like.shape, check_invariants=True)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits for the allreduce, and returns the sum or the average."""
    handle = start_gathering_entries(tensor, name, op, process_set)
    return lambda: sparse_result(synchronize(handle), tensor, op, process_set)
