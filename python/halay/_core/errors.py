"""Turns a halay_status into the exception that a Horovod program would catch."""

from __future__ import annotations

ARGUMENT, ORDER, UNSUPPORTED, RESOURCE, MISMATCH, TIMEOUT, TRANSPORT = range(1, 8)
DEVICE, NOT_FINITE, FILE, CANCELLED = range(9, 13)
# After one of these statuses the context is unusable.
FATAL = (TIMEOUT, TRANSPORT, DEVICE, CANCELLED)


class HorovodInternalError(RuntimeError):
    """The ranks disagree, a rank is missing, or MPI, NCCL or CUDA has failed."""


class NotInitializedError(HorovodInternalError, ValueError):
    """Has two bases, because Horovod raises one or the other, depending on the call."""

    def __init__(self) -> None:
        super().__init__("Halay has not been initialized; call hvd.init()")


# The library's messages give advice for C. Each is replaced by the advice for Python.
_TRANSLATIONS = {
    "halay_optimizer_broadcast, or add the broadcast callback": (
        "hvd.broadcast_parameters, and hvd.broadcast_optimizer_state if one rank loaded a state"
    ),
    "add a shared tensor only once": "tie weights by using one Parameter in both places",
    "load a checkpoint.": "load a checkpoint of both the model and the optimizer.",
    "allow a change of ": "give hvd.Checkpoints allow_changes with ",
    "or else give halay_options.allgather": "or with torchrun and no mpi4py communicator",
    "timeout_seconds, or else HALAY_TIMEOUT_SECONDS": "HALAY_TIMEOUT_SECONDS",
}


def exception_for(status: int, message: str) -> Exception:
    for c_advice, python_advice in _TRANSLATIONS.items():
        message = message.replace(c_advice, python_advice)
    if status == MISMATCH and "halay_shutdown" in message:
        message += "; if it only has fewer batches, call hvd.join() after them"
    if status == MISMATCH and "the loss scale" in message:
        message += (
            "; after hvd.join() or a load on one rank, call "
            "scaler.load_state_dict(hvd.broadcast_object(scaler.state_dict(), root_rank))"
        )
    if status == NOT_FINITE:
        return FloatingPointError(message)
    if status in (ARGUMENT, UNSUPPORTED):
        return ValueError(message)
    return MemoryError(message) if status == RESOURCE else HorovodInternalError(message)
