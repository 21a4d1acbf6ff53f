"""Submits operations and waits on their handles. It also has barrier and join."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from halay._core import interrupts, world
from halay._core.errors import ORDER, NotInitializedError
from halay._core.library import c, check, encode, last_exception
from halay._core.outputs import LazyOutput
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.structs import OP, OP_PROCESS_SET_INDEX

ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER, BARRIER = range(6)
# Generated names repeat so that the library can cache them. The period is long enough that the
# earlier operation of a name has finished.
NAME_PERIOD = 1 << 15

_next_handles = itertools.count()
_wait, _free = c.halay_wait, c.halay_handle_free
# Indexing gives a fresh function with no argtypes, which saves ctypes converting the arguments.
_submit = c["halay_submit"]
_HandleArray = ctypes.c_void_p * 1
_ONE = ctypes.c_size_t(1)


@lru_cache(maxsize=1 << 17)
def _c_string(name: str) -> tuple[object, int]:
    text = array("B", encode(name) + b"\0")
    return text, text.buffer_info()[0]


def next_operation_number(process_set: ProcessSet) -> int:
    return next(process_set.unnamed_ops) % NAME_PERIOD


def next_generated_name(process_set: ProcessSet) -> str:
    return f"unnamed {next_operation_number(process_set)}"


def c_name(name: str | None, process_set: ProcessSet) -> tuple[object, int]:
    """Returns an object that owns the name as a C string, and the string's address."""
    # members() raises the error for a process set that has not been added.
    if process_set.process_set_id is None:
        process_set.members()
    return _c_string(name or next_generated_name(process_set))


def submit(
    context: world.Context,
    ops: bytes,
    tensors: Any,
    finish: Any,
    outputs: Sequence[LazyOutput] = (),
) -> int:
    """Returns a handle. synchronize will return `finish(C handle)`, or else `tensors[0]`."""
    handle, c_handle = next(_next_handles), _HandleArray()
    count = _ONE if len(ops) == OP.size else ctypes.c_size_t(len(ops) // OP.size)
    try:
        # The entry is stored before the call, so that neither Ctrl-C nor a shutdown can free
        # tensors that the library has started to use.
        context.pending[handle] = c_handle, tensors, finish, outputs, ops
        if not context.is_open:
            raise NotInitializedError
        status = _submit(context.c_handle, ops, count, c_handle)
    finally:
        if not c_handle[0]:
            context.pending.pop(handle, None)
    if status:
        error = last_exception(status)
        raise ValueError(str(error)) if status == ORDER else error
    return handle


def poll(handle: int) -> bool:
    """Returns whether synchronize would return at once."""
    context, is_done = world.context_to_communicate(), ctypes.c_bool()
    try:
        entry = context.in_use[id(is_done)] = context.pending.get(handle)
        if entry is None or not context.is_open:
            raise ValueError(f"the handle {handle} is unknown, or has been synchronized")
        check(c.halay_poll(entry[0][0], ctypes.byref(is_done)))
    finally:
        context.in_use.pop(id(is_done), None)
    return is_done.value


def _wait_and_take_part(context: world.Context, c_handle: int, ops: bytes) -> int:
    """Waits, and meanwhile runs Context.on_needed whenever another rank needs that."""
    is_needed = ctypes.c_bool()
    while context.on_needed:
        name, take_part = context.on_needed
        status: int = c.halay_wait_unless_needed(c_handle, name, ctypes.byref(is_needed))
        if status or not is_needed:
            return status
        handle = OP.unpack_from(ops)[OP_PROCESS_SET_INDEX]
        if not take_part(
            next(one for one in context.process_sets.values() if one.handle == handle)
        ):
            break
    return int(_wait(c_handle))


def synchronize(handle: int) -> Any:
    """Waits for an operation and returns its result. A second call for the handle returns None."""
    context = world.context_to_communicate()
    entry = context.pending.get(handle)
    if entry is None:
        return None
    c_handle, tensors, finish, outputs, ops = entry
    try:
        context.in_use[handle] = entry
        if not context.is_open:
            raise NotInitializedError
        status = _wait_and_take_part(context, c_handle[0], ops)
        if context.pending.pop(handle, None) is None:
            return None
        try:
            if status:
                error = world.exception_keeping_alive(status, tensors)
                raise next((cause for output in outputs for cause in output.errors), error)
            return finish(c_handle[0]) if finish else tensors[0]
        finally:
            _free(c_handle[0])
            if interrupts.deferred:
                interrupts.raise_deferred()
    finally:
        context.in_use.pop(handle, None)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    context = world.context_to_communicate()
    _text, name = c_name("barrier", process_set)
    op = OP.pack(OP.size, BARRIER, 0, name, process_set.handle, *[0] * 17)
    synchronize(submit(context, op, (None,), None))


def join(device: int = -1) -> int:
    """Contributes zeros to collectives until all ranks have joined. Returns the last to join."""
    context = world.context_to_communicate()
    last = ctypes.c_int()
    check(c.halay_join(context.handle, ctypes.byref(last)))
    # Ranks have run unequal numbers of unnamed operations, so all restart the numbering.
    global_process_set.unnamed_ops = itertools.count()
    context.join_count += 1
    return last.value
