"""The calls on one halay_checkpoints."""

from __future__ import annotations

import ctypes
import os
import signal
import weakref
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from halay._core import structs, world
from halay._core.errors import FILE, HorovodInternalError
from halay._core.library import c, check, create, encode
from halay._core.snapshots import create_step_counter
from halay.torch._adapter import DTYPE_CODES, current_stream
from halay.torch._autograd import collectives
from halay.torch._devices import bind_gpu_of
from halay.torch._eager import eagerly
from halay.torch._fused_step import FusedStep, take_step

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
ALLOW_FINITE, ALLOW_INFINITY, ALLOW_NAN = range(3)  # halay_allowed_values
_open_folders: list[Folder] = []


class Attachment(NamedTuple):
    name: str
    tensor: Tensor
    rank: int  # that saves it
    is_weights: bool = False
    allowed: int = ALLOW_NAN


def find_folder(optimizer: object) -> Folder | None:
    """Returns the open Folder that counts this optimizer's steps, if there is one."""
    return next((one for one in _open_folders if one.is_open() and one._owner() is optimizer), None)


class Folder:
    def __init__(
        self,
        path: str | None,
        options: structs.CheckpointsOptions,
        optimizer: object,
        fused: FusedStep | None,
        params: Iterable[Tensor],
    ) -> None:
        """Collective. Closes any earlier Folder that has this fused step, or also saves here."""
        self._context, self._fused = world.context_to_communicate(), fused
        self._owner = weakref.ref(optimizer) if optimizer else lambda: None
        self._path = None if path is None else os.path.realpath(path)
        self._saves, self.has_snapshots = not options.loads_only, options.snapshot_every_steps > 0
        _open_folders[:] = filter(Folder.is_open, _open_folders)
        for other in _open_folders[:]:
            is_here = path is not None and other._path == self._path
            if (fused and other._fused is fused) or (is_here and other._saves and self._saves):
                other.close()
            elif is_here:
                check(c.halay_checkpoints_wait(other.handle))
        bind_gpu_of(params, self._context)
        self._optimizer = fused.bound.handle if fused else create_step_counter(self._context)
        arguments = self._optimizer, None if path is None else encode(path), ctypes.byref(options)
        self._handle = create(c.halay_checkpoints_open, *arguments)
        self._has_signals = bool(options.stops_on_signal)
        _open_folders.append(self)

    def is_open(self) -> bool:
        has_optimizer = not self._fused or self._fused.bound.is_open()
        return bool(self._handle) and self._context.is_open and has_optimizer

    @property
    def handle(self) -> int:
        if not self.is_open() or world.context_to_communicate() is not self._context:
            raise HorovodInternalError(
                f"the hvd.Checkpoints of {self._path} or its optimizer was closed, or a later "
                "hvd.Checkpoints has taken over its folder or its fused optimizer"
            )
        return self._handle

    @property
    def optimizer(self) -> int:
        return self.handle and self._optimizer

    def close(self) -> None:
        check(c.halay_checkpoints_close(self.handle))
        self._handle = 0
        if not self._fused:
            check(c.halay_optimizer_destroy(self._optimizer))
        if self._has_signals and not any(f.is_open() and f._has_signals for f in _open_folders):
            for number in signal.SIGTERM, signal.SIGUSR1:
                # Python still has the handler that the library replaced.
                signal.signal(number, signal.getsignal(number) or signal.SIG_DFL)

    def count_step(self) -> None:
        if self.is_open():
            take_step(self._optimizer)

    def allow_changes(self, *names: str) -> None:
        for name in names:
            check(c.halay_checkpoints_allow_change(self.handle, encode(name)))

    @eagerly
    def save(self, function: Callable[..., int], attachments: list[Attachment]) -> None:
        """`function` is one of the library's calls that take attachments."""
        described, dense = (structs.Attachment * len(attachments))(), []
        for i, (name, tensor, rank, is_weights, allowed) in enumerate(attachments):
            if rank == world.rank():
                dense.append(tensor := collectives.adapter.contiguous(tensor, self._context, False))
            described[i] = structs.Attachment(
                name=encode(name),
                dtype=DTYPE_CODES[tensor.dtype],
                ndim=tensor.dim(),
                shape=(ctypes.c_int64 * tensor.dim())(*tensor.shape),
                data=tensor.data_ptr(),
                is_weights=is_weights,
                allowed=allowed,
                rank=rank,
            )
        if on_gpu := [tensor for tensor in dense if tensor.is_cuda]:
            check(c.halay_optimizer_set_stream(self.optimizer, current_stream(on_gpu[0])))
        check(function(self.handle, described, len(described)))

    def load(
        self,
        path: str | None,
        is_wanted: Callable[[str], bool],
        check_tensors: Callable[[dict[str, Tensor], set[str]], None],
    ) -> bool:
        """`check_tensors` gets the attachments and the names of the weights, and may raise."""
        tensors: dict[str, Tensor] = {}
        weights: set[str] = set()
        errors: list[BaseException] = []  # An exception cannot pass through C.

        def get_buffer(_: int, pointer: Any) -> int | None:
            try:
                one = pointer.contents
                name = one.name.decode()
                if one.is_weights:
                    weights.add(name)
                elif not is_wanted(name):
                    return None
                shape = one.shape[: one.ndim]
                tensors[name] = torch.empty(shape, dtype=_DTYPES[one.dtype], device="cpu")
                return tensors[name].data_ptr()
            except BaseException as error:
                errors.append(error)
                return None

        def check_all(_: int) -> int:
            try:
                if not errors:
                    check_tensors(tensors, weights)
                    return 0
            except BaseException as error:
                errors.append(error)
            is_explained = type(errors[0]) is ValueError
            text = str(errors[0]) if is_explained else f"its state cannot be read: {errors[0]!r}"
            return int(c.halay_fail(FILE, b"%s", text.encode(errors="replace")))

        reader = structs.AttachmentReader(
            get_buffer=structs.GetBuffer(get_buffer), check=structs.CheckAttachments(check_all)
        )
        was_found = ctypes.c_bool()
        arguments = (
            None if path is None else encode(path),
            ctypes.byref(reader),
            ctypes.byref(was_found),
        )
        status = c.halay_checkpoints_load_attached(self.handle, *arguments)
        if errors and not isinstance(errors[0], Exception):
            raise errors[0]
        check(status)
        return was_found.value
