"""Binds a PyTorch parameter to a halay_param, so that both use the same weights and gradient."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from halay._core.library import c, check, create, encode
from halay.torch._adapter import DTYPE_CODES

# Maps id(param) to its BoundParam in the optimizer that was most recently made or stepped with it.
_owners: weakref.WeakValueDictionary[int, BoundParam] = weakref.WeakValueDictionary()


def overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the ids of the tensors that overlap another, taking each to be without gaps."""
    extents = sorted((one.data_ptr(), one.nbytes, id(one)) for one in tensors if one.numel())
    found: set[int] = set()
    furthest = 0, 0  # the highest end address so far, and the id of its tensor
    for start, length, identity in extents:
        if start < furthest[0]:
            found.update((identity, furthest[1]))
        furthest = max(furthest, (start + length, identity))
    return found


class BoundParam:
    def __init__(self, optimizer: int, name: str, param: Tensor, overlaps: bool) -> None:
        """Adds the parameter to the optimizer. Call bind_memory after halay_optimizer_commit."""
        self.param, self.name = param, name
        # The library gets the dimensions in memory order, so channels-last and its like are kept.
        self.strides = torch.empty_like(param, device="meta").stride()
        lengths = [n for _, n in sorted(zip(self.strides, param.shape), key=lambda pair: -pair[0])]
        shape = (ctypes.c_int64 * len(lengths))(*lengths) if lengths else None
        arguments = optimizer, encode(name), DTYPE_CODES[param.dtype], shape, len(lengths)
        if param.is_cpu:
            self.handle = create(c.halay_optimizer_add, *arguments)
        else:
            # On a GPU the library adopts PyTorch's memory, so the caching allocator counts it.
            # Weights stay in place if they can, because cuDNN wants an RNN's in one buffer.
            stays = param.stride() == self.strides and not overlaps
            self.weights = param.data if stays else self.new_like(param)
            self.grad = self.new_like(param)
            addresses = self.weights.data_ptr(), self.grad.data_ptr()
            self.handle = create(c.halay_optimizer_adopt, *arguments, *addresses)
        self.version = -1
        self.has_grad = True
        self.passes = 0
        self.is_ready = False
        self.loaded_master: Tensor | None = None

    def new_like(self, other: Tensor) -> Tensor:
        return other.new_empty_strided(self.param.shape, self.strides)

    def new_state(self) -> Tensor:
        return self.new_like(torch.empty(0, dtype=torch.float32, device="cpu"))

    def _tensor_at(self, address: int) -> Tensor:
        if self.param.numel() == 0:
            return self.new_like(self.param)
        memory = (ctypes.c_char * self.param.nbytes).from_address(address)
        hold = create(c.halay_param_hold, self.handle)
        weakref.finalize(memory, c.halay_hold_release, hold).atexit = False
        storage = torch.frombuffer(memory, dtype=self.param.dtype).untyped_storage()
        return self.param.new_empty(0).set_(storage, 0, self.param.shape, self.strides)

    def bind_memory(self) -> None:
        if self.param.is_cpu:
            self.weights = self._tensor_at(c.halay_param_data(self.handle))
            self.grad = self._tensor_at(c.halay_param_grad(self.handle))
        self.address, self.grad_address = self.weights.data_ptr(), self.grad.data_ptr()
        self._bind_weights()
        self.bind_gradient()

    def _bind_weights(self) -> None:
        param, weights = self.param, self.weights
        expected = weights.dtype, weights.device, weights.shape
        if (param.dtype, param.device, param.shape) != expected:
            raise ValueError(
                f"{self.name!r} has changed its type, device or shape; "
                "make the optimizer after that"
            )
        if weights.data_ptr() != self.address:
            # Tensor.share_memory_ has moved the storage, so the library's memory is wrapped again.
            weights = self.weights = self._tensor_at(self.address)
        if param.data_ptr() != self.address:
            weights.copy_(param.detach())
            param.data = weights
        self.version = -1
        _owners[id(param)] = self

    def is_bound(self) -> bool:
        """False once the program has moved the parameter, or another optimizer has bound it."""
        return self.param.data_ptr() == self.address and _owners.get(id(self.param)) is self

    def bind_gradient(self) -> None:
        """Copies p.grad into the library's buffer, if it is elsewhere, and points p.grad there.

        After set_to_none, autograd allocates a new gradient. One copy beats zeroing and adding.
        """
        grad = self.param.grad
        if grad is None or (not grad.is_sparse and grad.data_ptr() == self.grad_address):
            return
        if self.grad.data_ptr() != self.grad_address:
            self.grad = self._tensor_at(self.grad_address)
        self.grad.copy_(grad.detach().to_dense())
        # p.grad gets an alias, so that assigning to p.grad.data cannot redirect self.grad.
        self.param.grad = self.grad.detach()

    def sync_to_library(self) -> None:
        """Passes on what the program has changed: moved or written weights, and the gradient."""
        param = self.param
        if not self.is_bound():
            self._bind_weights()
        if param._version != self.version:
            self.version = param._version
            check(c.halay_param_mark_written(self.handle))
        if self.loaded_master is not None:
            self._write_master(self.loaded_master)
        self.bind_gradient()
        if self.has_grad == (param.grad is None):
            self.set_has_grad(not self.has_grad)

    def set_has_grad(self, has_grad: bool) -> None:
        check(c.halay_param_set_has_grad(self.handle, has_grad))
        self.has_grad = has_grad

    def _write_master(self, master: Tensor) -> None:
        """Keeps a loaded master weight only where it rounds to the model's current weight.

        The program may load the model after the optimizer, and the model's weights then win.
        """
        self.loaded_master = None
        weights = self.weights.cpu()
        self.write("master", master.where(master.to(weights.dtype) == weights, weights.float()))

    def read(self, slot: str) -> Tensor:
        state = self.new_state()
        check(c.halay_param_read_state(self.handle, encode(slot), state.data_ptr(), state.numel()))
        return state

    def write(self, slot: str, values: Tensor | None) -> None:
        own = self.new_state().zero_() if values is None else self.new_state().copy_(values)
        check(c.halay_param_write_state(self.handle, encode(slot), own.data_ptr(), own.numel()))
