"""Chooses a rank's GPU. By default it is the GPU of the first CUDA tensor that Halay is given."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halay._core import world
from halay._core.library import cuda_built
from halay._core.process_sets import ProcessSet, init_world
from halay._rendezvous import StoreRendezvous, find_rendezvous


def init(
    comm: Any = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
    *,
    device: str | torch.device | None = None,
) -> None:
    """Starts Halay. `comm` is a list of ranks or an mpi4py communicator; by default, all ranks.

    `device` is "cpu", "cuda" or "cuda:N". By default CUDA is not started here, and the rank binds
    to the GPU of its first CUDA tensor.
    """
    init_with_options(comm, process_sets, device)


def init_with_options(
    comm: Any = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
    device: str | torch.device | None = None,
    group: StoreRendezvous | None = None,
    timeout_seconds: float = 0,
) -> None:
    """The last two arguments describe a group that torch.distributed is about to make."""
    if world.is_initialized():
        return
    name = "deferred" if device is None else str(device)
    init_world(comm, process_sets, name, partial(find_rendezvous, group), timeout_seconds)
    if device is None and cuda_built() and not torch.cuda.is_initialized():
        torch.cuda._lazy_call(partial(_default_to_own_gpu, world.local_rank()))


def _default_to_own_gpu(local_rank: int) -> None:
    """Runs as PyTorch starts CUDA, so that a bare .cuda() does not put every rank on GPU 0."""
    # If the program's own set_device is starting CUDA, it will override this choice, which would
    # only leave a stray CUDA context on the local rank's GPU.
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if torch.cuda.set_device.__code__ not in callers:
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


def bind_gpu_of(tensors: Iterable[Tensor], context: world.Context) -> None:
    """Call this before halay_optimizer_create, which would tie a rank with no GPU to the CPU."""
    index = next((tensor.device.index for tensor in tensors if tensor.is_cuda), None)
    if index is not None:
        context.bind_gpu(index)


def stays_on_gpu(tensor: Tensor, context: world.Context) -> bool:
    """Returns whether the library can use this CUDA tensor's memory, and warns once if not."""
    if context.gpu < 0 and not context.copies_through_host:
        context.bind_gpu(tensor.device.index)
        if context.gpu < 0:
            context.copies_through_host = True
            warnings.warn(
                f"Halay copies CUDA tensors through the host, which is slow: {context.why_no_gpu}",
                RuntimeWarning,
                stacklevel=1,
            )
    if context.gpu >= 0:
        check_gpu(tensor, context)
    return context.gpu >= 0


def check_gpu(tensor: Tensor, context: world.Context) -> None:
    if tensor.device.index != context.gpu:
        raise ValueError(
            f"a tensor is on {tensor.device}, but rank {world.rank()} uses cuda:{context.gpu}; "
            "a rank has one GPU, that of its first CUDA tensor or of hvd.init(device=...)"
        )
