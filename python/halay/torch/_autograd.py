"""The collectives for PyTorch, differentiable with the same gradients as Horovod's.

Where a result is replicated, Horovod takes the total loss to be the mean of the ranks' losses, so
the gradients of allgather and broadcast are averages. The gradient of reducescatter is its adjoint
times the number of ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halay._core import world
from halay._core.collectives import Collectives
from halay._core.handles import ALLGATHER, ALLREDUCE, BROADCAST
from halay._core.operations import OpOptions, reduce_options
from halay._core.process_sets import ProcessSet
from halay._core.reductions import Average
from halay.torch._adapter import TorchAdapter
from halay.torch._eager import eagerly

_AVERAGING = reduce_options(ALLREDUCE, Average)


class _Differentiable(Collectives[Tensor]):
    @eagerly
    def run(
        self,
        options: OpOptions,
        tensors: Sequence[Tensor],
        name: str | None,
        process_set: ProcessSet,
    ) -> tuple[Tensor, ...]:
        if not options.in_place and _needs_grad(tensors):
            return tuple(_Operation.apply(options, name, process_set, *tensors))
        return super().run(options, tensors, name, process_set)

    @eagerly
    def run_alltoall(
        self, tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
    ) -> tuple[Tensor, Tensor]:
        if not _needs_grad([tensor]):
            return super().run_alltoall(tensor, splits, name, process_set)
        output, received = _Alltoall.apply(tensor, splits, name, process_set)
        return output, received


collectives = _Differentiable(TorchAdapter())


def _needs_grad(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in tensors)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: OpOptions, name: str | None, process_set: ProcessSet, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.options, ctx.process_set = options, process_set
        ctx.shapes = [tensor.shape for tensor in tensors]
        return collectives.run(options, tensors, name, process_set)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, None, *_gradients(ctx.options, grads, ctx.shapes, ctx.process_set))


def _gradients(
    options: OpOptions, grads: Sequence[Tensor], shapes: list[torch.Size], process_set: ProcessSet
) -> Sequence[Tensor]:
    if options.kind == ALLREDUCE:
        return collectives.run(options, grads, None, process_set)
    if options.kind == BROADCAST:
        means = collectives.run(_AVERAGING, grads, None, process_set)
        return means if options.root == world.rank() else [torch.zeros_like(mean) for mean in means]
    if options.kind == ALLGATHER:
        means = collectives.run(_AVERAGING, grads, None, process_set)
        rows = [shape[0] for shape in shapes]
        rows_by_rank = collectives.allgather(torch.tensor([rows], device="cpu"), None, process_set)
        starts = rows_by_rank[: process_set.rank()].sum(0).tolist()
        return [mean.narrow(0, start, count) for mean, start, count in zip(means, starts, rows)]
    ranks = 1 if options.reduction == _AVERAGING.reduction else len(process_set.members())
    factor = ranks * options.prescale * options.postscale
    return [factor * whole for whole in collectives.grouped_allgather(grads, None, process_set)]


class _Alltoall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
    ) -> tuple[Tensor, Tensor]:
        output, received = collectives.run_alltoall(tensor, splits, name, process_set)
        ctx.received, ctx.process_set = received.tolist(), process_set
        ctx.mark_non_differentiable(received)
        return output, received

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        returned, _ = collectives.run_alltoall(grads[0], ctx.received, None, ctx.process_set)
        return returned, None, None, None
