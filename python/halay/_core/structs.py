"""The structs of include/halay/, declared for ctypes."""

from __future__ import annotations

import ctypes
import struct
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

Multiplier = ctypes.CFUNCTYPE(c_double, c_void_p, c_double)
Allgather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t, ctypes.POINTER(c_int))


class _Sized(ctypes.Structure):
    def __init__(self, **values: Any) -> None:
        super().__init__(ctypes.sizeof(self), **values)


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return [("size", c_size_t), *types.items()]


class Options(_Sized):
    _fields_ = _fields(
        mpi_comm=c_int64,
        device=c_char_p,
        transport=c_char_p,
        kernels=c_char_p,
        threads=c_int64,
        fusion_bytes=c_int64,
        stall_warning_seconds=c_double,
        timeout_seconds=c_double,
        replica_check=c_char_p,
        timeline=c_char_p,
        summary=c_char_p,
        log_level=c_char_p,
        log=c_void_p,
        log_user=c_void_p,
        ranks=ctypes.POINTER(c_int),
        rank_count=c_size_t,
        should_cancel=ctypes.CFUNCTYPE(c_bool, c_void_p),
        cancel_user=c_void_p,
        exit_on_abort=c_char_p,
        rank=c_int64,
        world_size=c_int64,
        allgather=Allgather,
        allgather_user=c_void_p,
    )


class OpResult(_Sized):
    _fields_ = _fields(output=c_void_p, rows=c_int64, rows_by_rank=ctypes.POINTER(c_int64))


class OptimizerOptions(_Sized):
    _fields_ = _fields(
        strategy=c_char_p,
        reproducible=c_bool,
        compression=c_int,
        bucket_bytes=c_size_t,
        borrows_gradients=c_int64,
    )


class LossScale(_Sized):
    _fields_ = _fields(
        mode=c_int,
        scale=c_double,
        counter=c_int64,
        period=c_int64,
        factor=c_double,
        min_scale=c_double,
        max_skips=c_int64,
    )


class StepReport(_Sized):
    _fields_ = _fields(
        applied=c_bool,
        skipped=c_bool,
        step=c_int64,
        lr=c_double,
        momentum=c_double,
        grad_norm=c_double,
        loss_scale=c_double,
    )


class CheckpointsOptions(_Sized):
    _fields_ = _fields(
        stops_on_signal=c_bool,
        keep=c_int64,
        every_steps=c_int64,
        loads_only=c_bool,
        every_seconds=c_double,
        snapshot_every_steps=c_int64,
    )


class Attachment(_Sized):
    _fields_ = _fields(
        name=c_char_p,
        dtype=c_int,
        ndim=c_int,
        shape=ctypes.POINTER(c_int64),
        is_weights=c_bool,
        allowed=c_int,
        rank=c_int,
        data=c_void_p,
    )


GetBuffer = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.POINTER(Attachment))
CheckAttachments = ctypes.CFUNCTYPE(c_int, c_void_p)


class AttachmentReader(_Sized):
    _fields_ = _fields(get_buffer=GetBuffer, check=CheckAttachments, user=c_void_p)


class SamplerOptions(_Sized):
    _fields_ = _fields(in_order=c_bool, drop_last=c_bool, seed=c_uint64, micro_batch_size=c_int64)


class Batch(_Sized):
    _fields_ = _fields(
        epoch=c_int64,
        index=c_int64,
        global_count=c_int64,
        first=c_int64,
        count=c_int64,
        samples=ctypes.POINTER(c_int64),
    )


class OutfeedOptions(_Sized):
    _fields_ = _fields(
        mode=c_char_p, filters=ctypes.POINTER(c_char_p), filter_count=c_size_t, every_steps=c_int64
    )


class OutfeedEntry(_Sized):
    _fields_ = _fields(key=c_char_p, values=ctypes.POINTER(ctypes.c_float), length=c_int64)


class Loop(_Sized):
    _fields_ = _fields(steps_per_epoch=c_int64, samples=c_int64, batch_size=c_int64)


class LrScheduleOptions(_Sized):
    _fields_ = _fields(
        multiplier=Multiplier,
        constant=c_double,
        decay=c_double,
        user=c_void_p,
        initial_lr=c_double,
        start_epoch=c_int64,
        end_epoch=c_int64,
        every_batch=c_bool,
        no_momentum_correction=c_bool,
        steps_per_epoch=c_int64,
    )


class LrWarmupOptions(_Sized):
    _fields_ = _fields(
        start_divisor=c_double,
        initial_lr=c_double,
        no_momentum_correction=c_bool,
        verbose=c_bool,
        steps_per_epoch=c_int64,
    )


# halay_op is filled for every operation, and struct.pack is several times faster than a Structure.
OP = struct.Struct("N ii PPP i? PPNP ii dd i P PPP q")
# The byte offsets of halay_op's `input` and `output`, and of its `stream`.
OP_TENSORS = range(48, 64)
OP_STREAM_OFFSET = 72
OP_PROCESS_SET_INDEX = 4  # among the fields that OP unpacks
