"""Allocates an allgather's or an alltoall's output, at the moment the library learns its size."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator
from typing import Any

from halay._core import interrupts

# halay_op's allocate_output, less its last argument: `send` takes one, and C's conventions let a
# function ignore the rest.
_Callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)


class LazyOutput:
    """`allocate` takes a number of bytes, and returns a tensor and its address."""

    def __init__(self, allocate: Callable[[int], tuple[Any, int]]) -> None:
        # The generator must not refer to this object, or only the cycle collector would free it.
        self.tensors: list[Any] = []
        self.errors: list[Exception] = []
        allocator = _allocate_once(allocate, self.tensors, self.errors)
        next(allocator)
        self._callback = _Callback(allocator.send)
        self.callback_address = ctypes.c_void_p.from_buffer(self._callback).value or 0


def _allocate_once(
    allocate: Callable[[int], tuple[Any, int]], tensors: list[Any], errors: list[Exception]
) -> Generator[int | None, int, None]:
    """Python runs the handlers of pending signals at a callback's first bytecode, and ctypes would
    drop their exception. A generator, unlike a function, can start inside a `try`.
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
