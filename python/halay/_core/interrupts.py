"""Lets Ctrl-C end a wait inside the library, which polls should_cancel.

A Python signal handler must not run in the middle of a wait: it could call Halay again, and its
exception would be lost. Python runs handlers whenever it runs bytecode, so should_cancel is
composed of C callables alone. If the program has its own SIGINT handler, the wait is not cancelled,
and that handler runs once the call returns.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import operator
import signal
import threading
from functools import partial
from itertools import repeat

# Each next(_results) does the following, without bytecode: if SIGINT has its default handler, call
# PyOS_InterruptOccurred, and otherwise take 0; store that in _latest[None]; return it.
_handlers = map(_signal.getsignal, repeat(int(signal.SIGINT)))
_is_default = map(operator.is_, _handlers, repeat(signal.default_int_handler))
_checks = map((int, ctypes.pythonapi.PyOS_InterruptOccurred).__getitem__, _is_default)
_latest: dict[None, int] = {}
_stores = map(_latest.__setitem__, repeat(None), map(operator.methodcaller("__call__"), _checks))
_results = map(_latest.__getitem__, _stores)

should_cancel = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(partial(next, _results))

# A SystemExit or KeyboardInterrupt that a signal handler raised inside a callback from the library.
# It cannot pass through C, so it is raised after the library call has returned.
deferred: list[BaseException] = []


def raise_deferred() -> None:
    if deferred and threading.current_thread() is threading.main_thread():
        raise deferred.pop()


def consume_sigint() -> bool:
    """Returns whether a wait was cancelled by this thread's SIGINT, rather than by another rank."""
    return threading.current_thread() is threading.main_thread() and bool(_latest.pop(None, 0))
