"""PyTorch's tensors as the library's, and the library's memory as tensors."""

from __future__ import annotations

import ctypes
import os
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from halay import _job
from halay._library import DTYPES
from halay._operations import Adapter

CODES = {getattr(torch, name): code for code, name in enumerate(DTYPES) if hasattr(torch, name)}


def current_stream(tensor: Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def check_gpu(tensor: Tensor, job: _job.Job) -> None:
    if tensor.device.index != job.gpu:
        raise ValueError(
            f"a tensor is on {tensor.device}, but rank {_job.rank()} uses cuda:{job.gpu}; "
            "choose with hvd.init(device=...)"
        )


class Tensors(Adapter[Tensor]):
    def form(self, tensor: Tensor) -> tuple[object, int]:
        try:
            if tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad:
                return (tensor.dtype, tensor.shape), tensor.data_ptr()
        except (AttributeError, RuntimeError):
            pass  # dense says what is wrong
        return None, 0

    def dense(self, tensor: Tensor, job: _job.Job, in_place: bool) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise ValueError(f"expected a dense tensor, not {_kind_of(tensor)}")
        if tensor.is_cpu:
            return tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        if tensor.is_cuda and job.gpu >= 0:
            check_gpu(tensor, job)
            return tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        return tensor.detach().cpu().contiguous()

    def describe(self, dense: Tensor) -> tuple[int, int, tuple[int, ...], int | None]:
        code = CODES.get(dense.dtype)
        if code is None:
            raise ValueError(f"the type {dense.dtype} is not supported")
        return dense.data_ptr(), code, dense.shape, None if dense.is_cpu else current_stream(dense)

    def empty(self, dense: Tensor, shape: tuple[int, ...]) -> Tensor:
        return dense.new_empty(shape)

    def copy_from(self, address: int, dense: Tensor) -> None:
        if dense.is_cpu:
            ctypes.memmove(dense.data_ptr(), address, dense.nbytes)
            return
        layout = {
            "data": (address, False),
            "shape": (dense.nbytes,),
            "typestr": "|u1",
            "version": 2,
        }
        source = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=layout), device=dense.device
        )
        dense.view(-1).view(torch.uint8).copy_(source)
        # The source is freed with its handle. The library's deadline ends any wait for NCCL.
        copied = torch.cuda.current_stream(dense.device).record_event()
        while not copied.query():
            os.sched_yield()

    def follow(self, tensors: list[Tensor], stream: int) -> None:
        device = tensors[0].device
        current = torch.cuda.current_stream(device)
        if stream == current.cuda_stream:
            return
        default = torch.cuda.default_stream(device)
        current.wait_stream(torch.cuda.ExternalStream(stream, device) if stream else default)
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
