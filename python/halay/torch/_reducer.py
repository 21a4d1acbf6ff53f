"""Allreduces an optimizer's gradients in place, be they dense, sparse or missing on some ranks."""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from halay._core import handles
from halay._core.compression import COMPRESSION_CODES, Compression
from halay._core.operations import OpOptions, PackedGroup, reduce_options
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average, Sum, reduction_code
from halay.torch._adapter import current_stream
from halay.torch._autograd import collectives
from halay.torch._intents import sum_integers
from halay.torch._sparse import sparse_allreduce_async
from halay.torch._tensor_lists import dtype_of, gradient_of, increment_versions, sizes_if_contiguous


def gradient_dtype(param: Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def dense_gradient(param: Tensor) -> Tensor:
    grad = param.grad
    return (
        torch.zeros_like(param, dtype=gradient_dtype(param))
        if grad is None
        else grad.detach().to_dense()
    )


def _in_memory_order(grad: Tensor, param: Tensor) -> Tensor:
    """Permutes a gradient as its parameter lies in memory, so that channels-last needs no copy."""
    return grad.permute(sorted(range(param.dim()), key=param.stride, reverse=True))


def store(param: Tensor, result: Tensor) -> None:
    """The program may hold the gradient already, so the same object must get the result."""
    grad = param.grad
    if grad is None or (result.is_sparse and not grad.is_sparse):
        param.grad = result
    else:
        # A sparse gradient stays sparse, because SparseAdam refuses dense ones.
        is_densified = grad.is_sparse and not result.is_sparse
        grad.copy_(result.to_sparse(1) if is_densified else result)


class Reducer:
    """Its methods expect no_dispatch() and torch.no_grad(), to write to lazy gradients."""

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
        self._packed: tuple[object, PackedGroup | None] = None, None
        self.compressor = None if compression in COMPRESSION_CODES else compression

    def fill_in(self, params: list[Tensor], name: str) -> tuple[list[Tensor], list[Tensor]]:
        """Collective. Gives this rank zeros for the gradients that only other ranks have.

        Returns the parameters with a dense gradient on some rank, and those with only sparse ones.
        """
        grads = list(map(gradient_of, params))
        flags = [int(grad is not None and not grad.is_sparse) for grad in grads]
        flags += [int(not has_dense and grad is not None) for grad, has_dense in zip(grads, flags)]
        counts = sum_integers(flags, f"which of {name} exist", self.process_set)
        for param, grad, dense, sparse in zip(params, grads, counts, counts[len(params) :]):
            if grad is None and (dense or sparse):
                param.grad = dense_gradient(param) if dense else _no_entries(param)
        pairs = compress(zip(params, counts), counts[len(params) :])
        return list(compress(params, counts)), [param for param, dense in pairs if not dense]

    def run(self, params: list[Tensor], name: str, reader_count: int) -> None:
        """Collective. A gradient that no rank has stays None.

        If `reader_count` is not 0, that many ranks have gradients that are reduced already, and
        the others have none. All ranks then get the mean of those.
        """
        options = self.options
        if reader_count:
            options = options._replace(reduction=reduction_code(Sum), prescale=1 / reader_count)
            options = options._replace(postscale=1.0)
        # Usually every rank has every gradient, which spares comparing them one by one.
        grads = list(map(gradient_of, params))
        sizes = None if self.compressor else sizes_if_contiguous(grads)
        (cannot_pack,) = sum_integers([int(not sizes)], f"whether {name} exist", self.process_set)
        if not cannot_pack and self._run_packed(params, grads, sizes, name, options):
            return
        dense, sparse = self.fill_in(params, name)
        if self.sparse_as_dense:
            dense, sparse = dense + sparse, []
        if dense:
            self._run_dense(dense, name, options)
        for param in sparse:
            assert param.grad is not None
            op = Sum if reader_count else self.op
            total = sparse_allreduce_async(param.grad, name, op, self.process_set)()
            store(param, total / reader_count if reader_count else total)

    def _run_dense(self, params: list[Tensor], name: str, options: OpOptions) -> None:
        if self.compressor:
            sent, contexts = zip(*(self.compressor.compress(dense_gradient(p)) for p in params))
            results = handles.synchronize(
                collectives.start_group(options, sent, name, self.process_set)
            )
            for param, result, context in zip(params, results, contexts):
                store(param, self.compressor.decompress(result, context))
            return
        buffers = list(map(gradient_of, params))
        sizes = sizes_if_contiguous(buffers) if all(map(Tensor.is_contiguous, params)) else None
        if sizes and self._run_packed(params, buffers, sizes, name, options):
            return
        buffers, copies = [], []
        for param in params:
            grad = param.grad
            if grad is None or grad.is_sparse:
                grad = dense_gradient(param)
                copies.append((param, grad))
            buffers.append(grad if param.is_contiguous() else _in_memory_order(grad, param))
        handles.synchronize(collectives.start_group(options, buffers, name, self.process_set))
        increment_versions(buffers)
        for param, result in copies:
            store(param, result)

    def _run_packed(
        self, params: list[Tensor], grads: list[Tensor], sizes: Any, name: str, options: OpOptions
    ) -> bool:
        """Returns False, having done nothing, if the library cannot use the gradients' memory.

        Packing an operation takes longer than reducing a small tensor, so the group is kept.
        """
        stream = current_stream(grads[0]) if grads[0].is_cuda else None
        kinds = list(map(dtype_of, grads)), list(map(Tensor.get_device, grads))
        key = list(map(id, params)), sizes, kinds, options, stream
        if key != self._packed[0]:
            self._packed = key, collectives.pack_group(options, grads, name, self.process_set)
        if group := self._packed[1]:
            handles.synchronize(group.start(grads, map(Tensor.data_ptr, grads)))
            increment_versions(grads)
        return group is not None


def averaging_reducer(
    compression: Any = Compression.none, sparse_as_dense: bool = False
) -> Reducer:
    options = reduce_options(handles.ALLREDUCE, Average, in_place=True)
    return Reducer(options, Average, compression, sparse_as_dense, global_process_set)


def _no_entries(param: Tensor) -> Tensor:
    indices = torch.empty((1, 0), dtype=torch.int64, device=param.device)
    values = param.new_empty((0, *param.shape[1:]))
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
