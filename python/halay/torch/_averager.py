"""Reduces a model's gradients by name, each as soon as the backward pass has made it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halay._core.compression import STOCK, Compressor
from halay._core.errors import HorovodInternalError
from halay._core.handles import synchronize
from halay._core.operations import Manner
from halay._core.process_sets import ProcessSet
from halay.torch._autograd import collectives
from halay.torch._eager import eagerly
from halay.torch._sparse import sparse_allreduce_async

# Only a parameter's newest optimizer hears of its gradients.
_hooks = WeakIdKeyDictionary()


class _Bundle:
    """Parameters whose gradients travel as one operation."""

    def __init__(self, name: str, params: list[Tensor]) -> None:
        self.name, self.params = name, params
        self.complete = 0
        self.wait: Callable[[], object] | None = None


class Averager:
    def __init__(
        self,
        manner: Manner,
        op: int,
        compression: Any,
        sparse_as_dense: bool,
        process_set: ProcessSet,
    ) -> None:
        self.manner = manner._replace(compression=STOCK.get(compression, 0))
        self.op, self.sparse_as_dense, self.process_set = op, sparse_as_dense, process_set
        self.compressor = None if compression in STOCK else compression
        self.passes_per_step = 1
        self.passes: dict[int, int] = {}
        self.bundles: list[_Bundle] = []
        self.watched: set[int] = set()
        self.sparse: set[int] = set()

    def watch(self, name: str, params: list[Tensor]) -> None:
        """Two optimizers may have the same names pending at once, so a repeated one is numbered."""
        uses = self.process_set.name_uses
        uses[name] += 1
        self.bundles.append(_Bundle(name if uses[name] == 1 else f"{name} #{uses[name]}", params))
        hook = partial(_on_gradient, weakref.ref(self), len(self.bundles) - 1)
        for param in params:
            if param in _hooks:
                _hooks[param].remove()
            _hooks[param] = param.register_post_accumulate_grad_hook(hook)
            self.watched.add(id(param))

    def note_gradient(self, bundle: _Bundle, param: Tensor) -> None:
        passes = self.passes[id(param)] = self.passes.get(id(param), 0) + 1
        if passes > self.passes_per_step:
            raise AssertionError(
                f"{bundle.name!r} got a gradient {passes} times before step(); to accumulate "
                "gradients, raise backward_passes_per_step"
            )
        bundle.complete += passes == self.passes_per_step
        if bundle.complete == len(bundle.params):
            self._start(bundle)

    @eagerly
    def finish(self) -> None:
        """Starts the rest, with zeros for a missing gradient, and waits for all of them."""
        errors = []
        try:
            for bundle in self.bundles:
                if bundle.wait is None:
                    self._start(bundle)
        finally:
            self.passes.clear()
            for bundle in self.bundles:
                wait, bundle.wait, bundle.complete = bundle.wait, None, 0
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

    def _start(self, bundle: _Bundle) -> None:
        params = [param for param in bundle.params if param.requires_grad]
        grads = [self._gradient_of(param) for param in params]
        if len(grads) == 1 and grads[0].is_sparse and not self.sparse_as_dense:
            wait = sparse_allreduce_async(grads[0], bundle.name, self.op, self.process_set)
            bundle.wait = lambda: _store(params, [wait()])
        elif len(grads) == 1 and not self.compressor and not grads[0].is_sparse:
            handle = collectives.start(self.manner, grads[0], bundle.name, self.process_set)
            bundle.wait = partial(synchronize, handle)
        elif grads:
            self._start_converted(bundle, params, [grad.to_dense() for grad in grads])

    def _start_converted(self, bundle: _Bundle, params: list[Tensor], grads: list[Tensor]) -> None:
        compressor = self.compressor or Compressor
        sent, contexts = zip(*map(compressor.compress, grads))
        handle = collectives.start_group(self.manner, sent, bundle.name, self.process_set)
        bundle.wait = lambda: _store(
            params, map(compressor.decompress, synchronize(handle), contexts)
        )


@eagerly
def _on_gradient(reference: weakref.ref[Averager], index: int, param: Tensor) -> None:
    averager = reference()
    if averager is not None:
        averager.note_gradient(averager.bundles[index], param)


def _store(params: list[Tensor], results: Iterable[Tensor]) -> None:
    """A sparse gradient stays sparse, since some optimizers take no other."""
    for param, result in zip(params, results):
        is_sparse = param.grad is not None and param.grad.is_sparse
        param.grad = result.to_sparse(1) if is_sparse and not result.is_sparse else result
