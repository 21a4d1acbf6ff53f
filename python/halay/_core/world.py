"""The process's one context: joining the job, leaving it, and where this rank is."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from halay._core import interrupts
from halay._core.errors import FATAL, ORDER, UNSUPPORTED, HorovodInternalError, NotInitializedError
from halay._core.library import c, check, encode, failure, last_error, make
from halay._core.structs import Options


class Job:
    """What lasts from an init to its shutdown."""

    def __init__(self, context: int, comm: Any, device: str) -> None:
        self.context = context
        self.c_context = ctypes.c_void_p(context)
        self.comm = comm
        self.gpu: int = c.halay_gpu_index(context)
        self.is_deferred = device == "deferred"
        self.why_no_gpu = f"hvd.init chose the CPU, for the device {device!r}"
        self.copies_through_host = False
        self._binding = threading.Lock()
        self.joins = 0
        self.is_forked_copy = False
        self.is_open = True
        # For each handle: a cell with the C handle, the tensors that it uses, what makes its
        # result, and its LateOutputs. The cell is empty while a thread is submitting it.
        self.pending: dict[int, tuple[Any, Any, Any, Any]] = {}
        self.in_use: dict[int, object] = {}  # by threads that wait or poll
        self.adopted: dict[int, list[object]] = {}  # the tensors of each optimizer on a GPU
        self.process_sets: dict[int, Any] = {}

    def bind(self, index: int) -> None:
        """Takes that GPU, if init left the choice open. Otherwise why_no_gpu says why not."""
        with self._binding:
            if self.gpu >= 0 or not self.is_deferred:
                return
            if not self.is_open:
                raise NotInitializedError
            status = c.halay_bind_gpu(self.context, index)
            if status in (ORDER, UNSUPPORTED):
                self.why_no_gpu = last_error()
            else:
                self.gpu = c.halay_gpu_index(self.context)
                check(status)

    def is_busy(self) -> bool:
        return bool(self.in_use) or not all(cell[0] for cell, *_ in list(self.pending.values()))


_SECONDS_FOR_THREADS = 2

_current: Job | None = None
# Operations of a broken context may still write to these.
_stranded: list[object] = []


def current() -> Job:
    if _current is None:
        raise NotInitializedError
    return _current


def for_communication() -> Job:
    job = _current
    if job is None:
        raise NotInitializedError
    if job.is_forked_copy:
        raise HorovodInternalError(
            "a forked process, such as a DataLoader worker, cannot communicate"
        )
    return job


def strand(status: int, tensors: object) -> BaseException:
    """Returns the exception for a status."""
    if status in FATAL:
        _stranded.append(tensors)
    return failure(status)


def _handle_of(comm: Any) -> int:
    from mpi4py import MPI

    if not isinstance(comm, MPI.Comm):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}")
    ours = ctypes.create_string_buffer(1 << 16)
    c.MPI_Get_library_version(ours, ctypes.byref(ctypes.c_int()))
    versions = ours.value.decode().strip(), MPI.Get_library_version().strip("\0 \n")
    if versions[0] != versions[1]:
        raise ValueError("Halay uses {:.40}, but mpi4py uses {:.40}".format(*versions))
    return int(comm.py2f())


def start(comm: Any, device: str) -> Job:
    global _current
    options = Options(device=encode(device), should_cancel=interrupts.should_cancel)
    if not os.environ.get("HALAY_EXIT_ON_ABORT"):
        # After an abort, PyTorch would go on with undefined tensors, and could save them.
        options.exit_on_abort = b"on"
    if isinstance(comm, Iterable):
        ranks = list(comm)
        options.ranks, options.rank_count = (ctypes.c_int * len(ranks))(*ranks), len(ranks)
    elif comm is not None:
        options.mpi_comm = _handle_of(comm)
    _current = Job(make(c.halay_init, ctypes.byref(options)), comm, device)
    return _current


def shutdown() -> None:
    """Leaves the job once all ranks do, however late. It happens at exit too; init may follow."""
    global _current
    job, _current = _current, None
    if job is None or job.is_forked_copy:
        return
    job.is_open = False
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    while job.is_busy() and time.monotonic() < deadline:
        time.sleep(0.001)
    for process_set in job.process_sets.values():
        process_set.forget()
    if job.is_busy():
        _stranded.append(job)
        raise HorovodInternalError("cannot shut down while another thread waits for an operation")
    for cell, *_ in job.pending.values():
        c.halay_handle_free(cell[0])
    status = c.halay_shutdown(job.context)
    if status:
        raise strand(status, job)
    job.pending.clear()
    job.adopted.clear()
    interrupts.raise_caught()


def _fail_at_exit() -> None:
    """Python's exit handlers cannot change the status, and os._exit would skip the later ones.

    So exit(1) becomes a handler of the C library's, which runs once Python has finalized. glibc
    then runs its remaining handlers, MPI_Finalize among them, and exits with the new status.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


@atexit.register
def _leave_at_exit() -> None:
    """After an uncaught exception, not leaving is what makes the launcher end the job at once."""
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1") and not sys.flags.inspect
    if _current is not None and _current.is_forked_copy:
        return
    is_abandoned = has_crashed and _current is not None and size() > 1
    if not is_abandoned:
        try:
            shutdown()
        except (HorovodInternalError, MemoryError, FloatingPointError) as error:
            if not has_crashed:
                print(f"halay: error: {error}", file=sys.stderr)
            # A broken context fails the job by itself, and the program's own status must survive.
            if not _stranded:
                _fail_at_exit()
    if (is_abandoned or _stranded) and "mpi4py.MPI" in sys.modules:
        # mpi4py's MPI_Finalize would wait for ranks that are not coming.
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def _note_fork() -> None:
    if _current is not None:
        _current.is_forked_copy = True


os.register_at_fork(after_in_child=_note_fork)


def is_initialized() -> bool:
    return _current is not None


def rank() -> int:
    return int(c.halay_rank(current().context))


def size() -> int:
    return int(c.halay_size(current().context))


def local_rank() -> int:
    """This rank's place on its host."""
    return int(c.halay_local_rank(current().context))


def local_size() -> int:
    return int(c.halay_local_size(current().context))


def cross_rank() -> int:
    """This rank's place among those with the same local rank."""
    return int(c.halay_cross_rank(current().context))


def cross_size() -> int:
    return int(c.halay_cross_size(current().context))


def mpi_threads_supported() -> bool:
    return bool(c.halay_allows_threads(current().context))


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """All ranks call this. Halay has no cycles to mark."""
    check(c.halay_timeline_start(for_communication().context, encode(os.fspath(file_path))))


def stop_timeline() -> None:
    """All ranks call this, and rank 0 writes the file."""
    check(c.halay_timeline_stop(for_communication().context))
