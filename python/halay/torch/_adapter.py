"""Describes PyTorch's tensors and CUDA streams to the framework-free collectives."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from halay._core import world
from halay._core.library import DTYPES
from halay._core.operations import Adapter
from halay.torch._devices import stays_on_gpu

DTYPE_CODES = {getattr(torch, name): i for i, name in enumerate(DTYPES) if hasattr(torch, name)}


def current_stream(tensor: Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def is_aligned(tensor: Tensor) -> bool:
    """Weights that are mapped from a safetensors file may lie at any address."""
    return tensor.data_ptr() % tensor.element_size() == 0


def _stream_at(handle: int, device: torch.device) -> torch.cuda.Stream:
    # ExternalStream would take a handle of 0 as a request for a new stream.
    if handle:
        return torch.cuda.ExternalStream(handle, device)
    return torch.cuda.default_stream(device)


class TorchAdapter(Adapter[Tensor]):
    def spec(self, tensor: Tensor) -> tuple[object, int]:
        try:
            if tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad:
                return (tensor.dtype, tensor.shape), tensor.data_ptr()
        except (AttributeError, RuntimeError):
            pass  # `contiguous` will raise a clearer error.
        return None, 0

    def contiguous(self, tensor: Tensor, context: world.Context, in_place: bool) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            kind = f"{tensor.layout} one" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"expected a dense tensor, not a {kind}")
        if tensor.is_cpu or (tensor.is_cuda and stays_on_gpu(tensor, context)):
            if tensor.is_contiguous() and is_aligned(tensor):
                return tensor
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        return tensor.detach().cpu().contiguous()

    def describe(self, buffer: Tensor) -> tuple[int, int, tuple[int, ...], int | None]:
        code = DTYPE_CODES.get(buffer.dtype)
        if code is None:
            raise ValueError(f"the type {buffer.dtype} is not supported")
        stream = None if buffer.is_cpu else current_stream(buffer)
        return buffer.data_ptr(), code, buffer.shape, stream

    def empty(self, buffer: Tensor, shape: tuple[int, ...], stream: int | None = None) -> Tensor:
        if stream is None:
            return buffer.new_empty(shape)
        # This may run on Halay's thread. The device is set first, because restoring the stream
        # would otherwise create a CUDA context on that thread's current GPU.
        device = buffer.device
        with torch.cuda.device(device), torch.cuda.stream(_stream_at(stream, device)):
            return buffer.new_empty(shape)

    def wait_stream(self, tensors: list[Tensor], stream: int) -> None:
        device = tensors[0].device
        current = torch.cuda.current_stream(device)
        if stream == current.cuda_stream:
            return
        current.wait_stream(_stream_at(stream, device))
        for tensor in tensors:
            tensor.record_stream(current)

    def to_result(self, output: Tensor, original: Tensor, in_place: bool) -> Tensor:
        if not in_place:
            return output.to(original.device)
        if output is not original:
            original.data.copy_(output)
        if original.is_leaf and original.dtype in (torch.float16, torch.bfloat16):
            # A fused optimizer watches the version, to keep its master weights up to date.
            torch.autograd.graph.increment_version(original)
        return original

    def from_counts(self, counts: list[int], splits: Any) -> Tensor:
        return torch.tensor(counts, dtype=torch.int32, device=getattr(splits, "device", "cpu"))

    def from_bytes(self, data: bytes) -> Tensor:
        tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        ctypes.memmove(tensor.data_ptr(), data, len(data))
        return tensor

    def to_bytes(self, tensor: Tensor) -> bytes:
        return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
