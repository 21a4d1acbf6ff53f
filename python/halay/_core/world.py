"""The process's one halay_context: its creation and shutdown, and the queries of rank and size."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from halay._core import interrupts
from halay._core.errors import FATAL, ORDER, UNSUPPORTED, HorovodInternalError, NotInitializedError
from halay._core.library import c, check, create, encode, last_error, last_exception
from halay._core.structs import Options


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

_current: Context | None = None
# After a fatal error an operation may still write to its tensors, so they are kept here for ever.
_leaked: list[object] = []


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
        _leaked.append(tensors)
    return last_exception(status)


def _fortran_handle(comm: Any) -> int:
    from mpi4py import MPI

    if not isinstance(comm, MPI.Comm):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}")
    buffer = ctypes.create_string_buffer(1 << 16)
    c.MPI_Get_library_version(buffer, ctypes.byref(ctypes.c_int()))
    versions = buffer.value.decode().strip(), MPI.Get_library_version().strip("\0 \n")
    if versions[0] != versions[1]:
        raise ValueError("Halay uses {:.40}, but mpi4py uses {:.40}".format(*versions))
    return int(comm.py2f())


def create_context(comm: Any, device: str) -> Context:
    global _current
    options = Options(device=encode(device), should_cancel=interrupts.should_cancel)
    if not os.environ.get("HALAY_EXIT_ON_ABORT"):
        # Exit, because after an NCCL abort PyTorch would go on and could save undefined tensors.
        options.exit_on_abort = b"on"
    if isinstance(comm, Iterable):
        ranks = list(comm)
        options.ranks, options.rank_count = (ctypes.c_int * len(ranks))(*ranks), len(ranks)
    elif comm is not None:
        options.mpi_comm = _fortran_handle(comm)
    _current = Context(create(c.halay_init, ctypes.byref(options)), comm, device)
    return _current


def shutdown() -> None:
    """Collective, with no timeout. It also runs at exit, and init may be called again after it."""
    global _current
    context, _current = _current, None
    if context is None or context.is_forked_copy:
        return
    context.is_open = False
    deadline = time.monotonic() + _THREAD_WAIT_SECONDS
    while context.is_busy() and time.monotonic() < deadline:
        time.sleep(0.001)
    for process_set in context.process_sets.values():
        process_set.reset()
    if context.is_busy():
        _leaked.append(context)
        raise HorovodInternalError("cannot shut down while another thread waits for an operation")
    for c_handle, *_ in context.pending.values():
        c.halay_handle_free(c_handle[0])
    status = c.halay_shutdown(context.handle)
    if status:
        raise exception_keeping_alive(status, context)
    context.pending.clear()
    context.optimizers.clear()
    interrupts.raise_deferred()


def _fail_at_exit() -> None:
    """Makes the process end with status 1, after all exit handlers have run.

    Python's exit handlers cannot change the status, and os._exit would skip the later ones. So
    exit(1) is registered as a libc exit handler, which runs once Python has finalized. glibc then
    runs its remaining handlers, MPI_Finalize among them, and exits with the new status.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


@atexit.register
def _shutdown_at_exit() -> None:
    """Skips the shutdown after an uncaught exception, so the launcher ends the job at once."""
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1") and not sys.flags.inspect
    if _current is not None and _current.is_forked_copy:
        return
    skips_shutdown = has_crashed and _current is not None and size() > 1
    if not skips_shutdown:
        try:
            shutdown()
        except (HorovodInternalError, MemoryError, FloatingPointError) as error:
            if not has_crashed:
                print(f"halay: error: {error}", file=sys.stderr)
            # After a fatal error the job fails anyway, so the program's own exit status is kept.
            if not _leaked:
                _fail_at_exit()
    if (skips_shutdown or _leaked) and "mpi4py.MPI" in sys.modules:
        # mpi4py's MPI_Finalize would wait for ranks that will never call it.
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def _mark_forked() -> None:
    if _current is not None:
        _current.is_forked_copy = True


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
