"""The process's one halay_context: its creation and shutdown, and the queries of rank and size."""

from __future__ import annotations

import ctypes
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from halay._core import interrupts
from halay._core.errors import (
    FATAL,
    ORDER,
    TIMEOUT,
    TRANSPORT,
    UNSUPPORTED,
    HorovodInternalError,
    NotInitializedError,
)
from halay._core.library import c, check, create, encode, last_error, last_exception
from halay._core.structs import Allgather, Options


class Rendezvous(Protocol):
    """Stands in for an MPI launcher; see halay_options.allgather."""

    rank: int
    size: int

    def allgather(self, own: bytes) -> bytes | int:
        """Returns all ranks' parts, or else a rank that is late, and is then called again."""


class Context:
    """A halay_context with its Python-side state. It lasts from hvd.init to hvd.shutdown."""

    def __init__(self, handle: int, comm: Any, device: str) -> None:
        self.handle = handle
        self.c_handle = ctypes.c_void_p(handle)
        self.comm = comm
        self.gpu: int = c.halay_gpu_index(handle)
        self.can_bind_gpu = device == "deferred"
        self.why_no_gpu = f"hvd.init chose the CPU, for the device {device!r}"
        self.copies_through_host = False
        self._bind_lock = threading.Lock()
        self.join_count = 0
        self.is_forked_copy = False
        self.is_open = True
        # Maps a handle to (C handle, tensors to keep alive, finish, LazyOutputs, packed ops); see
        # `submit`. The C handle is in an array of one, and is NULL until halay_submit has set it.
        self.pending: dict[int, tuple[Any, Any, Any, Any, bytes]] = {}
        self.in_use: dict[int, object] = {}  # entries that a thread is waiting on or polling
        self.optimizers: list[Any] = []  # keeps the memory of each halay_optimizer alive
        # This is an operation's name, and a function that submits it in a given process set. A
        # wait calls the function if that operation holds up another rank, until it returns False.
        self.on_needed: tuple[bytes, Callable[[Any], bool]] | None = None
        self.process_sets: dict[int, Any] = {}

    def bind_gpu(self, index: int) -> None:
        """Binds to the GPU if hvd.init left the choice open. If not, why_no_gpu has the reason."""
        with self._bind_lock:
            if self.gpu >= 0 or not self.can_bind_gpu:
                return
            if not self.is_open:
                raise NotInitializedError
            status = c.halay_bind_gpu(self.handle, index)
            if status in (ORDER, UNSUPPORTED):
                self.why_no_gpu = last_error()
            else:
                self.gpu = c.halay_gpu_index(self.handle)
                check(status)

    def is_busy(self) -> bool:
        return bool(self.in_use) or not all(entry[0][0] for entry in list(self.pending.values()))


_THREAD_WAIT_SECONDS = 2
_TIMEOUT_VARIABLES = (
    "HALAY_TIMEOUT_SECONDS",
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    "HOROVOD_STALL_CHECK_DISABLE",
)

_current: Context | None = None
# A context that the program has shut down while an exception was under way; see shutdown.
_deferred_shutdown: Context | None = None
# After a fatal error an operation may still write to its tensors, so they are kept here for ever.
leaked: list[object] = []


def current_context() -> Context:
    if _current is None:
        raise NotInitializedError
    return _current


def context_to_communicate() -> Context:
    context = _current
    if context is None:
        raise NotInitializedError
    if context.is_forked_copy:
        raise HorovodInternalError(
            "a forked process, such as a DataLoader worker, cannot communicate"
        )
    return context


def exception_keeping_alive(status: int, tensors: object) -> BaseException:
    """Returns the exception for a status. If the status is fatal, `tensors` are never freed."""
    if status in FATAL:
        leaked.append(tensors)
    return last_exception(status)


def _fortran_handle(comm: Any) -> int:
    from mpi4py import MPI

    if not isinstance(comm, MPI.Comm):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}")
    return int(comm.py2f())


def _init(options: Options, rendezvous: Rendezvous | None) -> int:
    if rendezvous is None:
        return create(c.halay_init, ctypes.byref(options))
    errors: list[BaseException] = []

    def allgather(_: int, own: int, everyones: int, size: int, late_rank: Any) -> int:
        try:
            result = rendezvous.allgather(ctypes.string_at(own, size))
        except BaseException as error:  # an exception cannot pass through C
            errors.append(error)
            return TRANSPORT
        if isinstance(result, int):
            late_rank[0] = result
            return TIMEOUT
        ctypes.memmove(everyones, result, min(len(result), size * rendezvous.size))
        return 0

    options.rank, options.world_size = rendezvous.rank, rendezvous.size
    options.allgather = Allgather(allgather)
    try:
        return create(c.halay_init, ctypes.byref(options))
    except HorovodInternalError:
        if errors:
            raise errors[0] from None
        raise


def create_context(
    comm: Any, device: str, find_rendezvous: Callable[[], Rendezvous | None], timeout_seconds: float
) -> Context:
    """`timeout_seconds`, unless 0, replaces the default of HALAY_TIMEOUT_SECONDS."""
    global _current
    if earlier := take_context():
        shut_down_context(earlier)
    options = Options(device=encode(device), should_cancel=interrupts.should_cancel)
    if not os.environ.get("HALAY_EXIT_ON_ABORT"):
        # Exit, because after an NCCL abort PyTorch would go on and could save undefined tensors.
        options.exit_on_abort = b"on"
    if not any(map(os.environ.get, _TIMEOUT_VARIABLES)):
        options.timeout_seconds = timeout_seconds
    rendezvous = None if hasattr(comm, "py2f") else find_rendezvous()
    if isinstance(comm, Iterable):
        ranks = list(comm)
        options.ranks, options.rank_count = (ctypes.c_int * len(ranks))(*ranks), len(ranks)
    elif comm is not None:
        options.mpi_comm = _fortran_handle(comm)
    _current = Context(_init(options, rendezvous), comm, device)
    if multiprocessing.parent_process():
        # A process that multiprocessing has forked runs this, but none of atexit's functions.
        multiprocessing.util.Finalize(None, shutdown, exitpriority=0)
    return _current


def close_context(context: Context) -> None:
    """Ends the Python side of a context."""
    context.is_open = False
    deadline = time.monotonic() + _THREAD_WAIT_SECONDS
    while context.is_busy() and time.monotonic() < deadline:
        time.sleep(0.001)
    for process_set in context.process_sets.values():
        process_set.reset()
    if context.is_busy():
        leaked.append(context)
        raise HorovodInternalError("cannot shut down while another thread waits for an operation")


def take_context() -> Context | None:
    global _current, _deferred_shutdown
    context, _current, _deferred_shutdown = _current or _deferred_shutdown, None, None
    return None if context is None or context.is_forked_copy else context


def shut_down_context(context: Context) -> None:
    close_context(context)
    for c_handle, *_ in context.pending.values():
        c.halay_handle_free(c_handle[0])
    status = c.halay_shutdown(context.handle)
    if status:
        raise exception_keeping_alive(status, context)
    context.pending.clear()
    context.optimizers.clear()
    interrupts.raise_deferred()


def _has_local_exception() -> bool:
    """Whether an exception is under way that may end this rank, and that no other rank knows of."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, HorovodInternalError)


def shutdown() -> None:
    """Collective, with no timeout. It also runs at exit, and init may be called again after it.

    While an exception is under way, as in a `finally`, the wait for the other ranks is put off to
    the next init or to the exit. Otherwise they would fail first, and be reported as the cause.
    """
    global _deferred_shutdown
    context = take_context()
    if context and _has_local_exception() and c.halay_size(context.handle) > 1:
        close_context(context)
        _deferred_shutdown = context
    elif context:
        shut_down_context(context)


def _mark_forked() -> None:
    for context in filter(None, (_current, _deferred_shutdown)):
        context.is_forked_copy = True


os.register_at_fork(after_in_child=_mark_forked)


def is_initialized() -> bool:
    return _current is not None


def rank() -> int:
    return int(c.halay_rank(current_context().handle))


def size() -> int:
    return int(c.halay_size(current_context().handle))


def local_rank() -> int:
    """This rank's index among the ranks on its host."""
    return int(c.halay_local_rank(current_context().handle))


def local_size() -> int:
    return int(c.halay_local_size(current_context().handle))


def cross_rank() -> int:
    """This rank's index among the ranks that have the same local rank."""
    return int(c.halay_cross_rank(current_context().handle))


def cross_size() -> int:
    return int(c.halay_cross_size(current_context().handle))


def mpi_threads_supported() -> bool:
    return bool(c.halay_allows_threads(current_context().handle))


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Collective. mark_cycles is ignored, because Halay has no cycle time."""
    check(c.halay_timeline_start(context_to_communicate().handle, encode(os.fspath(file_path))))


def stop_timeline() -> None:
    """Collective. Rank 0 writes the file."""
    check(c.halay_timeline_stop(context_to_communicate().handle))
