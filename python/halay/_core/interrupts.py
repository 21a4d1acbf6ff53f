"""Lets Ctrl-C end a wait inside the library.

A handler that ran in the middle of a wait could call Halay again, and its exception would have
nowhere to go. Python runs handlers whenever it runs bytecode, so should_cancel is built from C
callables alone. A program's own SIGINT handler cancels nothing, and runs once the call returns.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import operator
import signal
import threading
from functools import partial
from itertools import repeat

_handlers = map(_signal.getsignal, repeat(int(signal.SIGINT)))
_is_default = map(operator.is_, _handlers, repeat(signal.default_int_handler))
_checks = map((int, ctypes.pythonapi.PyOS_InterruptOccurred).__getitem__, _is_default)
_latest: dict[None, int] = {}
_stores = map(_latest.__setitem__, repeat(None), map(operator.methodcaller("__call__"), _checks))
_results = map(_latest.__getitem__, _stores)

should_cancel = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(partial(next, _results))

# The SystemExit or KeyboardInterrupt of a handler that ran inside another callback. The call into
# the library that ran it raises it.
deferred: list[BaseException] = []


def raise_deferred() -> None:
    if deferred and threading.current_thread() is threading.main_thread():
        raise deferred.pop()


def consume_sigint() -> bool:
    """Whether it was this thread's interrupt that cancelled, and not another rank's."""
    return threading.current_thread() is threading.main_thread() and bool(_latest.pop(None, 0))
