"""Operations under way, and those that have no tensor."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from functools import lru_cache
from typing import Any

from halay import _job
from halay._errors import ORDER
from halay._library import c, check, encode, failure
from halay._process_sets import ProcessSet, global_process_set
from halay._structs import OP

ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER, BARRIER = range(6)
# Names repeat, so that the library's cache knows them, but not while one can still be pending.
_UNNAMED_PERIOD = 1 << 15

_numbers = itertools.count()
_wait, _free = c.halay_wait, c.halay_handle_free
# With no declared types, so that ctypes converts nothing.
_submit = c["halay_submit"]
_Out = ctypes.c_void_p * 1
_ONE = ctypes.c_size_t(1)


@lru_cache(maxsize=1 << 17)
def _stored(name: str) -> tuple[object, int]:
    text = array("B", encode(name) + b"\0")
    return text, text.buffer_info()[0]


def c_name(name: str | None, process_set: ProcessSet) -> tuple[object, int]:
    """Returns the name as a C string, and its address."""
    if process_set.process_set_id is None:
        process_set.members()
    return _stored(name or f"unnamed {next(process_set.unnamed) % _UNNAMED_PERIOD}")


def submit(job: _job.Job, ops: bytes, tensors: object, finish: Any) -> int:
    """`finish` makes the result from the C handle; with None, `tensors[0]` is the result."""
    handle = _Out()
    count = _ONE if len(ops) == OP.size else ctypes.c_size_t(len(ops) // OP.size)
    status = _submit(job.c_context, ops, count, handle)
    if status:
        error = failure(status)
        raise ValueError(str(error)) if status == ORDER else error
    number = next(_numbers)
    job.pending[number] = handle[0] or 0, tensors, finish
    return number


def poll(handle: int) -> bool:
    """Whether synchronize would return at once."""
    entry = _job.for_communication().pending.get(handle)
    if entry is None:
        raise ValueError(f"the handle {handle} is unknown, or has been synchronized")
    is_done = ctypes.c_bool()
    check(c.halay_poll(entry[0], ctypes.byref(is_done)))
    return is_done.value


def synchronize(handle: int) -> Any:
    """Waits for an operation and returns its result; None if that has been taken already."""
    job = _job.for_communication()
    entry = job.pending.pop(handle, None)
    if entry is None:
        return None
    c_handle, tensors, finish = entry
    try:
        status = _wait(c_handle)
        if status:
            raise _job.strand(status, tensors)
        return finish(c_handle) if finish else tensors[0]  # type: ignore[index]
    finally:
        _free(c_handle)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    job = _job.for_communication()
    _text, name = c_name("barrier", process_set)
    op = OP.pack(OP.size, BARRIER, 0, name, process_set.handle, *[0] * 15)
    synchronize(submit(job, op, (None,), None))


def join(device: int = -1) -> int:
    """Gives zeros to the other ranks until all have joined. Returns the last to do so."""
    job = _job.for_communication()
    last = ctypes.c_int()
    check(c.halay_join(job.context, ctypes.byref(last)))
    # The others went on counting meanwhile.
    global_process_set.unnamed = itertools.count()
    job.joins += 1
    return last.value
