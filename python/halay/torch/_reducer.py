"""DistributedOptimizer's hooks, which start a named allreduce as soon as a gradient is ready."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halay._core.compression import COMPRESSION_CODES, Compressor
from halay._core.errors import HorovodInternalError
from halay._core.handles import synchronize
from halay._core.operations import OpOptions
from halay._core.process_sets import ProcessSet
from halay.torch._autograd import collectives
from halay.torch._eager import eagerly
from halay.torch._sparse import sparse_allreduce_async

# Each parameter has one hook, so a new optimizer takes the parameter over from an older one.
_hooks = WeakIdKeyDictionary()


class _GradGroup:
    """Parameters whose gradients are reduced in one operation."""

    def __init__(self, name: str, params: list[Tensor]) -> None:
        self.name, self.params = name, params
        self.ready_count = 0
        self.wait: Callable[[], object] | None = None


class Reducer:
    def __init__(
        self,
        options: OpOptions,
        op: int,
        compression: Any,
        sparse_as_dense: bool,
        process_set: ProcessSet,
    ) -> None:
        self.options = options._replace(compression=COMPRESSION_CODES.get(compression, 0))
        self.op, self.sparse_as_dense, self.process_set = op, sparse_as_dense, process_set
        self.compressor = None if compression in COMPRESSION_CODES else compression
        self.passes_per_step = 1
        self.passes: dict[int, int] = {}
        self.groups: list[_GradGroup] = []
        self.registered: set[int] = set()
        self.sparse: set[int] = set()

    def add_group(self, name: str, params: list[Tensor]) -> None:
        """A repeated name gets a number, since two optimizers may have it pending at once."""
        uses = self.process_set.name_counts
        uses[name] += 1
        self.groups.append(_GradGroup(name if uses[name] == 1 else f"{name} #{uses[name]}", params))
        hook = partial(_on_gradient, weakref.ref(self), len(self.groups) - 1)
        for param in params:
            if param in _hooks:
                _hooks[param].remove()
            _hooks[param] = param.register_post_accumulate_grad_hook(hook)
            self.registered.add(id(param))

    def count_gradient(self, group: _GradGroup, param: Tensor) -> None:
        passes = self.passes[id(param)] = self.passes.get(id(param), 0) + 1
        if passes > self.passes_per_step:
            raise AssertionError(
                f"{group.name!r} got a gradient {passes} times before step(); to accumulate "
                "gradients, raise backward_passes_per_step"
            )
        group.ready_count += passes == self.passes_per_step
        if group.ready_count == len(group.params):
            self._start(group)

    @eagerly
    def finish(self) -> None:
        """Starts the remaining groups, with zeros for missing gradients, and waits for all."""
        errors = []
        try:
            for group in self.groups:
                if group.wait is None:
                    self._start(group)
        finally:
            self.passes.clear()
            for group in self.groups:
                wait, group.wait, group.ready_count = group.wait, None, 0
                try:
                    if wait:
                        wait()
                except HorovodInternalError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _gradient_of(self, param: Tensor) -> Tensor:
        if param.grad is None:
            zeros = torch.zeros_like(param)
            param.grad = zeros.to_sparse(1) if id(param) in self.sparse else zeros
        elif param.grad.is_sparse:
            self.sparse.add(id(param))
        return param.grad

    def _start(self, group: _GradGroup) -> None:
        params = [param for param in group.params if param.requires_grad]
        grads = [self._gradient_of(param) for param in params]
        if len(grads) == 1 and grads[0].is_sparse and not self.sparse_as_dense:
            wait = sparse_allreduce_async(grads[0], group.name, self.op, self.process_set)
            group.wait = lambda: _store(params, [wait()])
        elif len(grads) == 1 and not self.compressor and not grads[0].is_sparse:
            handle = collectives.start(self.options, grads[0], group.name, self.process_set)
            group.wait = partial(synchronize, handle)
        elif grads:
            self._start_converted(group, params, [grad.to_dense() for grad in grads])

    def _start_converted(
        self, group: _GradGroup, params: list[Tensor], grads: list[Tensor]
    ) -> None:
        compressor = self.compressor or Compressor
        sent, contexts = zip(*map(compressor.compress, grads))
        handle = collectives.start_group(self.options, sent, group.name, self.process_set)
        group.wait = lambda: _store(
            params, map(compressor.decompress, synchronize(handle), contexts)
        )


@eagerly
def _on_gradient(reference: weakref.ref[Reducer], index: int, param: Tensor) -> None:
    reducer = reference()
    if reducer is not None:
        reducer.count_gradient(reducer.groups[index], param)


def _store(params: list[Tensor], results: Iterable[Tensor]) -> None:
    """A sparse gradient stays sparse, because optimizers such as SparseAdam refuse dense ones."""
    for param, result in zip(params, results):
        is_sparse = param.grad is not None and param.grad.is_sparse
        param.grad = result.to_sparse(1) if is_sparse and not result.is_sparse else result
