"""Allocates the output of an allgather or an alltoall once the library knows its size."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator
from typing import Any

from halay._core import interrupts

# The type of halay_op's allocate_output, without its last argument. A generator's `send` takes only
# one argument, and C's calling conventions let a function ignore the rest.
_Callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)


class LazyOutput:
    """`allocate` takes a number of bytes, and returns a tensor and its address."""

    def __init__(self, allocate: Callable[[int], tuple[Any, int]]) -> None:
        # The generator must not refer to self: that cycle would keep the output alive until a GC.
        self.tensors: list[Any] = []
        self.errors: list[Exception] = []
        allocator = _allocate_once(allocate, self.tensors, self.errors)
        next(allocator)
        self._callback = _Callback(allocator.send)
        self.callback_address = ctypes.c_void_p.from_buffer(self._callback).value or 0


def _allocate_once(
    allocate: Callable[[int], tuple[Any, int]], tensors: list[Any], errors: list[Exception]
) -> Generator[int | None, int, None]:
    """The body of allocate_output, written as a generator so that it starts inside a `try`.

    Python runs the handlers of pending signals at a callback's first bytecode. In a plain function
    their exception could not be caught, and ctypes would drop it.
    """
    try:
        tensor, address = allocate((yield None))
        tensors.append(tensor)
        yield address
    except GeneratorExit:
        raise
    except Exception as error:
        errors.append(error)
        yield None
    except BaseException as error:
        interrupts.deferred.append(error)
        yield None
