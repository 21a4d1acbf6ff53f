"""Sums micro-batches' gradients in a pairwise tree by their indices, whichever rank has them.

Each rank keeps one partial sum for each whole subtree of its micro-batches. An all-to-all gives
every rank one shard of all partial sums, which it adds up, and an allgather shares the result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from halay._core import world
from halay.torch._autograd import collectives
from halay.torch._reducer import gradient_dtype


class _Subtree(NamedTuple):
    first: int
    length: int
    values: Tensor


def _push(stack: list[_Subtree], new: _Subtree) -> None:
    while stack and stack[-1].length == new.length and stack[-1].first % (2 * new.length) == 0:
        left = stack.pop()
        new = _Subtree(left.first, 2 * left.length, left.values.add_(new.values))
    stack.append(new)


class MicroBatchSum:
    def __init__(self, params: list[Tensor]) -> None:
        if any(param.is_complex() for param in params):
            raise ValueError(
                "hvd.ReproducibleLoader cannot sum the gradients of complex parameters"
            )
        self._params, self._sizes = params, [param.numel() for param in params]
        is_double = any(param.dtype is torch.float64 for param in params)
        self._dtype = torch.float64 if is_double else torch.float32
        self._shard_length = -(-sum(self._sizes) // world.size())
        self._stack: list[_Subtree] = []
        self._weights: list[float] = []
        self._used: set[int] = set()  # the indices of the parameters that have had a gradient

    def _new_rows(self, count: int) -> Tensor:
        shape = count, self._shard_length
        return torch.zeros(shape, dtype=self._dtype, device=self._params[0].device)

    def _views(self, values: Tensor) -> list[Tensor]:
        parts = values.flatten()[: sum(self._sizes)].split(self._sizes)
        return [part.view(param.shape) for part, param in zip(parts, self._params)]

    def take_gradients(self, index: int, factor: float, weight: float) -> None:
        """Adds the parameters' gradients times `factor`, and sets them to None."""
        values = self._new_rows(world.size())
        for i, (param, view) in enumerate(zip(self._params, self._views(values))):
            if param.grad is not None:
                view.copy_(param.grad.to_dense())
                param.grad = None
                self._used.add(i)
        _push(self._stack, _Subtree(index, 1, values if factor == 1 else values.mul_(factor)))
        self._weights.append(weight)

    def set_gradients(self) -> None:
        """Collective. Makes the gradients the sum over all ranks, divided by the total weight."""
        own = [one[:2] for one in self._stack], self._weights, self._used
        places, weights, used = zip(*collectives.allgather_object(own, "the micro-batches"))
        rows = [one.values for one in self._stack]
        self._stack.clear()
        sent = torch.stack(rows, 1).flatten(0, 1) if rows else self._new_rows(0)
        rows.clear()
        splits = [len(own[0])] * world.size()
        shards, _ = collectives.alltoall(sent, splits, "partial sums of gradients")
        for place, shard in zip((place for rank in places for place in rank), shards):
            _push(self._stack, _Subtree(place[0], place[1], shard))
        total = self._stack.pop().values
        while self._stack:
            total = self._stack.pop().values.add_(total)
        # Adding 0 turns -0 into +0, as a step's sum with other ranks' zeros would.
        total.div_(math.fsum(weight for rank in weights for weight in rank) or 1).add_(0.0)
        mean = collectives.allgather(total, "the mean of the gradients")
        used_by_any = set().union(*used)
        for i, (param, view) in enumerate(zip(self._params, self._views(mean))):
            if i in used_by_any:
                param.grad = torch.empty_like(param, dtype=gradient_dtype(param)).copy_(view)
