"""PyTorch's tensors as the library's, and the library's memory as tensors."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from halay._core import world
from halay._core.library import DTYPES
from halay._core.operations import Adapter
from halay.torch._devices import stays_on_gpu

CODES = {getattr(torch, name): code for code, name in enumerate(DTYPES) if hasattr(torch, name)}


def current_stream(tensor: Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def _stream_at(handle: int, device: torch.device) -> torch.cuda.Stream:
    # ExternalStream would take a handle of 0 as a request for a new stream.
    if handle:
        return torch.cuda.ExternalStream(handle, device)
    return torch.cuda.default_stream(device)


class Tensors(Adapter[Tensor]):
    def form(self, tensor: Tensor) -> tuple[object, int]:
        try:
            if tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad:
                return (tensor.dtype, tensor.shape), tensor.data_ptr()
        except (AttributeError, RuntimeError):
            pass  # dense says what is wrong
        return None, 0

    def dense(self, tensor: Tensor, job: world.Job, in_place: bool) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise ValueError(f"expected a dense tensor, not {_kind_of(tensor)}")
        if tensor.is_cpu or (tensor.is_cuda and stays_on_gpu(tensor, job)):
            return tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        return tensor.detach().cpu().contiguous()

    def describe(self, dense: Tensor) -> tuple[int, int, tuple[int, ...], int | None]:
        code = CODES.get(dense.dtype)
        if code is None:
            raise ValueError(f"the type {dense.dtype} is not supported")
        return dense.data_ptr(), code, dense.shape, None if dense.is_cpu else current_stream(dense)

    def empty(self, dense: Tensor, shape: tuple[int, ...], stream: int | None = None) -> Tensor:
        if stream is None:
            return dense.new_empty(shape)
        # This may be Halay's thread. The device comes first, or leaving the stream would make a
        # context on the GPU that was current there.
        with torch.cuda.device(dense.device), torch.cuda.stream(_stream_at(stream, dense.device)):
            return dense.new_empty(shape)

    def follow(self, tensors: list[Tensor], stream: int) -> None:
        device = tensors[0].device
        current = torch.cuda.current_stream(device)
        if stream == current.cuda_stream:
            return
        current.wait_stream(_stream_at(stream, device))
        for tensor in tensors:
            tensor.record_stream(current)

    def deliver(self, output: Tensor, given: Tensor, in_place: bool) -> Tensor:
        if not in_place:
            return output.to(given.device)
        if output is not given:
            given.data.copy_(output)
        if given.is_leaf and given.dtype in (torch.float16, torch.bfloat16):
            # So that a fused optimizer's master weights follow.
            torch.autograd.graph.increment_version(given)
        return given

    def from_counts(self, counts: list[int], splits: Any) -> Tensor:
        return torch.tensor(counts, dtype=torch.int32, device=getattr(splits, "device", "cpu"))

    def from_bytes(self, data: bytes) -> Tensor:
        tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        ctypes.memmove(tensor.data_ptr(), data, len(data))
        return tensor

    def to_bytes(self, tensor: Tensor) -> bytes:
        return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _kind_of(value: object) -> str:
    return f"a {value.layout} one" if isinstance(value, Tensor) else f"a {type(value).__name__}"
