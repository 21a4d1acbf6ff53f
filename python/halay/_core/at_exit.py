"""Decides whether an exiting process waits for the other ranks, or leaves the job at once."""

import ctypes
import sys

from halay._core import world
from halay._core.errors import HorovodInternalError
from halay._core.library import c, check


def _fail_at_exit() -> None:
    """Makes the process end with status 1, after all exit handlers have run.

    Python's exit handlers cannot change the status, and os._exit would skip the later ones. So
    exit(1) is registered as a libc exit handler, which runs once Python has finalized. glibc then
    runs its remaining handlers, MPI_Finalize among them, and exits with the new status.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


def _can_shut_down_after_python(context: world.Context) -> bool:
    """mpi4py finalizes MPI as Python ends, and a pending allgather calls Python for its output."""
    return "mpi4py.MPI" not in sys.modules and not any(e[3] for e in context.pending.values())


def _shut_down_for_exit(context: world.Context) -> None:
    if c.halay_size(context.handle) == 1 or not _can_shut_down_after_python(context):
        world.shut_down_context(context)
        return
    # Python does not tell its exit handlers the status, so the library decides at the very end.
    world.close_context(context)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))  # its tensors must last until then
    check(c.halay_shutdown_at_exit(context.handle))


def end_context() -> None:
    """A rank that fails skips the shutdown, so that the launcher ends the job and names it."""
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1") and not sys.flags.inspect
    context = world.take_context()
    if context and has_crashed and c.halay_size(context.handle) > 1:
        world.leaked.append(context)
    elif context:
        try:
            _shut_down_for_exit(context)
        except (HorovodInternalError, MemoryError, FloatingPointError) as error:
            if not has_crashed:
                print(f"halay: error: {error}", file=sys.stderr)
            # After a fatal error the job fails anyway, so the program's own exit status is kept.
            if not world.leaked:
                _fail_at_exit()
    if world.leaked and "mpi4py.MPI" in sys.modules:
        # mpi4py's MPI_Finalize would wait for ranks that will never call it.
        from mpi4py.run import set_abort_status

        set_abort_status(1)
