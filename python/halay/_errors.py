"""Halay's statuses as the exceptions that Horovod's users catch."""

from __future__ import annotations

ARGUMENT, ORDER, UNSUPPORTED, RESOURCE, MISMATCH, TIMEOUT, TRANSPORT = range(1, 8)
DEVICE, CANCELLED = 9, 12
# These break the context.
FATAL = (TIMEOUT, TRANSPORT, DEVICE, CANCELLED)


class HorovodInternalError(RuntimeError):
    """The ranks disagree, one is missing, or MPI, NCCL or CUDA has failed."""


class NotInitializedError(HorovodInternalError, ValueError):
    """Horovod raises either of these, depending on the call."""

    def __init__(self) -> None:
        super().__init__("Halay has not been initialized; call hvd.init()")


def exception_for(status: int, message: str) -> Exception:
    if status in (ARGUMENT, UNSUPPORTED):
        return ValueError(message)
    return MemoryError(message) if status == RESOURCE else HorovodInternalError(message)
