"""Hands the library the addresses of PyTorch's weights and gradients, which stay where they are."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halay._core import world
from halay._core.library import c, check, create, encode
from halay.torch._adapter import DTYPE_CODES, current_stream, is_aligned
from halay.torch._devices import check_gpu
from halay.torch._reducer import gradient_dtype
from halay.torch._tensor_lists import (
    gradient_of,
    increment_versions,
    is_memory_shared,
    sizes_if_contiguous,
    version_of,
)

_TRAINED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Algorithm(NamedTuple):
    """How the library updates a param group."""

    preset: str
    # Maps each key of a parameter's state in PyTorch to the name of the library's state slot.
    slots: dict[str, str]
    takes_matrices: bool = False


class BoundGroup(NamedTuple):
    handle: int  # a halay_group
    algorithm: Algorithm


def can_be_trained(param: Tensor) -> bool:
    return param.dtype in _TRAINED_TYPES and param.layout is torch.strided


def keep_if_rounds_to(master: Tensor, weights: Tensor) -> Tensor:
    """Returns the master weights, but the 16-bit weights wherever the program has changed those."""
    return master.where(master.to(weights.dtype) == weights, weights.float())


def _surely_rounds_to(master: Tensor, weights: Tensor) -> bool:
    """On a CPU, comparing 64-bit words takes a fifth of the time of keep_if_rounds_to."""
    has_words = weights.is_contiguous() and weights.numel() % 4 == weights.storage_offset() % 4 == 0
    if not (weights.is_cpu and has_words and weights.data_ptr() % 8 == 0 and weights.numel()):
        return False
    rounded = master.to(weights.dtype).flatten()
    return rounded.view(torch.int64).equal(weights.flatten().view(torch.int64))


def _aligned_data(param: Tensor) -> Tensor:
    """Unaligned weights move, unless another tensor shares their storage and must follow them."""
    if not is_aligned(param) and not is_memory_shared(param):
        param.data = param.data.clone()
    return param.data


class BoundParam:
    """A parameter with its halay_param."""

    def __init__(
        self, optimizer: int, index: int, name: str, param: Tensor, group: BoundGroup
    ) -> None:
        self.param, self.index, self.name = param, index, name
        self.slots = group.algorithm.slots
        self.shape, self.param_dtype, self.device = param.shape, param.dtype, param.device
        # The library's gradients have the type of its weights. So for float32 gradients of 16-bit
        # weights, it gets master weights that are kept here.
        self.dtype = torch.float32 if gradient_dtype(param) is torch.float32 else param.dtype
        self.holds_master = self.dtype is not param.dtype
        self.is_negated = False  # for `maximize`
        # The library gets the dimensions in memory order, so channels-last needs no copy. A
        # matrix's rows and columns must not trade places, since its learning rate depends on them.
        order = torch.contiguous_format if group.algorithm.takes_matrices else torch.preserve_format
        self.strides = torch.empty_like(param, device="meta", memory_format=order).stride()
        lengths = [n for _, n in sorted(zip(self.strides, param.shape), key=lambda pair: -pair[0])]
        shape = (ctypes.c_int64 * len(lengths))(*lengths) if lengths else None
        self.weights = self.in_layout(_aligned_data(param))
        arguments = encode(name), DTYPE_CODES[self.dtype], shape, len(lengths)
        address = self.weights.data_ptr()
        self.handle = create(c.halay_optimizer_adopt, optimizer, *arguments, address, None)
        check(c.halay_param_set_group(self.handle, group.handle))

    def in_layout(self, tensor: Tensor, copy: Tensor | None = None) -> Tensor:
        """Returns the tensor if its memory is as the library expects, and otherwise such a copy."""
        if not tensor.is_sparse and tensor.dtype is self.dtype and is_aligned(tensor):
            pairs = zip(self.shape, tensor.stride(), self.strides)
            if all(length == 1 or own == expected for length, own, expected in pairs):
                return tensor
        if copy is None:
            copy = torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
        return copy.copy_(tensor.detach().to_dense())

    def new_host_tensor(self) -> Tensor:
        """Returns float32 memory whose elements lie in the library's order."""
        return torch.empty_strided(self.shape, self.strides, dtype=torch.float32, device="cpu")

    def check_unchanged(self) -> None:
        param = self.param
        if (param.shape, param.dtype, param.device) != (self.shape, self.param_dtype, self.device):
            raise ValueError(
                f"{self.name!r} has changed its type, device or shape; "
                "make the optimizer after that"
            )

    def find_weights(self, is_copy: bool) -> Tensor:
        """`is_copy` says that `weights` is not the parameter's memory, and so may be reused."""
        self.check_unchanged()
        if self.holds_master:
            if not _surely_rounds_to(self.weights, self.param.data):
                self.weights.copy_(keep_if_rounds_to(self.weights, self.param.data))
            return self.weights
        return self.in_layout(_aligned_data(self.param), self.weights if is_copy else None)

    def find_gradient(self) -> Tensor | None:
        grad = self.param.grad
        if grad is None:
            return None
        if grad.shape != self.shape:
            raise ValueError(f"the gradient of {self.name!r} has changed its shape")
        if grad.dtype is not self.dtype or grad.is_sparse or grad.stride() != self.strides:
            grad = self.in_layout(grad)
        return self.in_layout(-grad.detach()) if self.is_negated else grad


class BoundParams:
    """A halay_optimizer's tensors, in its order. These methods expect no_dispatch()."""

    def __init__(self, handle: int, context: world.Context) -> None:
        self.handle, self.context = handle, context
        self.all: list[BoundParam] = []
        self.by_id: dict[int, BoundParam] = {}  # of those that are still in a group
        self.params: list[Tensor] = []
        self._contiguous_sizes: list[int] | None = None  # see find_gradients
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self._copied: list[BoundParam] = []  # their `weights` are not the parameter's memory

    def is_open(self) -> bool:
        return bool(self.handle) and self.context.is_open

    def add(self, named: Iterable[tuple[str, Tensor, BoundGroup]]) -> None:
        """Collective."""
        added: list[BoundParam] = []
        taken = {bound.name for bound in self.all}
        try:
            for index, (name, param, group) in enumerate(named, len(self.all)):
                self._check(name, param)
                unique = f"{name} #{index}" if name in taken else name
                taken.add(unique)
                added.append(BoundParam(self.handle, index, unique, param, group))
            self.use_current_stream(added)
            check(c.halay_optimizer_commit(self.handle))
        except BaseException:
            c.halay_optimizer_roll_back(self.handle)
            raise
        self.all += added
        self.by_id.update((id(bound.param), bound) for bound in added)
        self.params += [bound.param for bound in added]
        self._versions += [bound.param._version for bound in added]
        self._addresses = []

    def remove(self, bound: BoundParam) -> None:
        """The library cannot drop a tensor, so it is left with weights that get no gradient."""
        del self.by_id[id(bound.param)]
        bound.param = self.params[bound.index] = bound.weights
        bound.param_dtype, bound.holds_master = bound.dtype, False

    def clear(self) -> None:
        """Call this after halay_optimizer_destroy, so that the weights can be freed."""
        self.handle, self.all, self.by_id, self.params, self._copied = 0, [], {}, [], []

    def _check(self, name: str, param: Tensor) -> None:
        context = self.context
        if not can_be_trained(param):
            raise ValueError(
                f"{name!r} is not dense float32, float16 or bfloat16; use hvd.DistributedOptimizer"
            )
        if param.is_cuda and context.gpu >= 0:
            check_gpu(param, context)
        elif param.is_cuda:
            raise ValueError(
                f"{name!r} is on {param.device}, but Halay has no GPU: {context.why_no_gpu}"
            )
        elif not param.is_cpu or context.gpu >= 0:
            own = "cpu" if context.gpu < 0 else f"cuda:{context.gpu}"
            raise ValueError(
                f"{name!r} is on {param.device}, but Halay is on {own}; "
                "move the model first, or choose with hvd.init(device=...)"
            )

    def use_current_stream(self, some: list[BoundParam]) -> None:
        if some and self.context.gpu >= 0:
            check(c.halay_optimizer_set_stream(self.handle, current_stream(some[0].weights)))

    # ---- Weights.

    def set_weights(self) -> None:
        """Tells the library which weights the program has moved or written."""
        self.use_current_stream(self.all)
        have_moved = list(map(Tensor.data_ptr, self.params)) != self._addresses
        if have_moved or self._copied:
            copied = set(self._copied)
            weights = [bound.find_weights(bound in copied) for bound in self.all]
            if have_moved or any(
                own.data_ptr() != one.weights.data_ptr() for one, own in zip(self.all, weights)
            ):
                self._set_addresses(c.halay_optimizer_set_weights, 0, weights)
            for bound, own in zip(self.all, weights):
                bound.weights = own
            self._addresses = list(map(Tensor.data_ptr, self.params))
            pairs = zip(self.all, self._addresses)
            self._copied = [bound for bound, at in pairs if bound.weights.data_ptr() != at]
        versions = list(map(version_of, self.params))
        if versions != self._versions:
            for bound, now, before in zip(self.all, versions, self._versions):
                if now != before:
                    check(c.halay_param_mark_written(bound.handle))
            self._versions = versions

    def addresses_of_unwritten(self) -> set[int]:
        """Returns the weights that the program has left alone since the last step or broadcast."""
        seen = zip(self.params, self._addresses, self._versions)
        return {
            at for param, at, version in seen if (param.data_ptr(), param._version) == (at, version)
        }

    def invalidate_graphs(self, updated: list[Tensor]) -> None:
        """A graph that has saved any of these weights becomes invalid."""
        increment_versions(updated)
        self._versions = list(map(version_of, self.params))

    def copy_weights_back(self) -> None:
        """Call this after the library has written weights."""
        for bound in self._copied:
            bound.param.data.copy_(bound.weights)

    # ---- Gradients.

    def refresh_layouts(self) -> None:
        """Call this after any change to the tensors or to their `is_negated`."""
        is_contiguous = all(one.weights.is_contiguous() and not one.is_negated for one in self.all)
        self._contiguous_sizes = [one.weights.nbytes for one in self.all] if is_contiguous else None

    def find_gradients(self) -> tuple[list[Tensor | None], list[Tensor]]:
        """Returns the gradients as the library needs them, and the parameters that have none."""
        grads = list(map(gradient_of, self.params))
        if self._contiguous_sizes and sizes_if_contiguous(grads) == self._contiguous_sizes:
            return grads, []
        grads = [bound.find_gradient() for bound in self.all]
        return grads, [param for grad, param in zip(grads, self.params) if grad is None]

    def set_gradients(self, first: int, grads: list[Tensor | None]) -> None:
        """The caller must keep the tensors until the step has returned."""
        self._set_addresses(c.halay_optimizer_set_gradients, first, grads)

    def _set_addresses(self, function: Any, first: int, tensors: Iterable[Tensor | None]) -> None:
        addresses = array("Q", [0 if one is None else one.data_ptr() for one in tensors])
        check(function(self.handle, first, len(addresses), addresses.buffer_info()[0]))
