"""The collectives for PyTorch, differentiable with the same gradients as Horovod's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halay._core.gradients import DifferentiableCollectives
from halay._core.operations import OpOptions
from halay._core.process_sets import ProcessSet
from halay.torch._adapter import TorchAdapter
from halay.torch._eager import eagerly


class _TorchCollectives(DifferentiableCollectives[Tensor]):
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

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def own_rows(
        self, gathered: Sequence[Tensor], rows: Sequence[int], name: None, process_set: ProcessSet
    ) -> list[Tensor]:
        rows_by_rank = self.allgather(torch.tensor([rows], device="cpu"), name, process_set)
        starts = rows_by_rank[: process_set.rank()].sum(0).tolist()
        return [one.narrow(0, start, count) for one, start, count in zip(gathered, starts, rows)]


collectives = _TorchCollectives(TorchAdapter())


def _needs_grad(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in tensors)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: OpOptions, name: str | None, process_set: ProcessSet, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.options, ctx.process_set = options, process_set
        ctx.rows = [len(tensor) for tensor in tensors if tensor.ndim]
        return collectives.run(options, tensors, name, process_set)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input_grads = collectives.input_gradients(
            ctx.options, grads, ctx.rows, None, ctx.process_set
        )
        return (None, None, None, *input_grads)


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
