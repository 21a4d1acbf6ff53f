"""Starts operations on any framework's tensors, which an adapter describes."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from halay._core import world
from halay._core.handles import ALLGATHER, ALLTOALL, REDUCESCATTER, c_name, submit
from halay._core.library import DTYPES, c, check
from halay._core.outputs import LateOutput
from halay._core.process_sets import ProcessSet
from halay._core.reductions import code_of
from halay._core.structs import OP, OP_STREAM_OFFSET, OP_TENSORS, OpResult


class Shaped(Protocol):
    @property
    def itemsize(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


T = TypeVar("T", bound=Shaped)
_LAST_FLOAT = DTYPES.index("float64")
# To the library a scale of 0 means 1. This one rounds to 0.
_ALMOST_ZERO = 5e-324
_MAX_TEMPLATES = 1 << 16
_pack_addresses = struct.Struct("PP").pack


class Adapter(ABC, Generic[T]):
    def form(self, tensor: T) -> tuple[object, int]:
        """For a dense tensor on the host, its type and shape, and its address; otherwise None.

        A name that comes again in the same form skips the rest, as gradients do in every step.
        """
        return None, 0

    @abstractmethod
    def dense(self, tensor: T, job: world.Job, in_place: bool) -> T:
        """The tensor itself if the library can use its memory, and otherwise a copy."""

    @abstractmethod
    def describe(self, dense: T) -> tuple[int, int, tuple[int, ...], int | None]:
        """Its address, halay_dtype and shape, and its stream if it is on the GPU."""

    @abstractmethod
    def empty(self, dense: T, shape: tuple[int, ...], stream: int | None = None) -> T:
        """A new tensor of the same type and place, for that stream or else the current one."""

    @abstractmethod
    def deliver(self, output: T, given: T, in_place: bool) -> T:
        """The caller's result, where its tensor `given` is."""

    def follow(self, tensors: list[T], stream: int) -> None:
        """Orders the caller's later work on these after that on `stream`."""
        raise NotImplementedError

    @abstractmethod
    def from_counts(self, counts: list[int], splits: Any) -> T:
        """An int32 tensor, where the caller's `splits` are."""

    @abstractmethod
    def from_bytes(self, data: bytes) -> T: ...

    @abstractmethod
    def to_bytes(self, tensor: T) -> bytes: ...


class Manner(NamedTuple):
    """What the operations of a group share."""

    kind: int
    in_place: bool = False
    reduction: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    compression: int = 0
    root: int = 0


@lru_cache(maxsize=64)
def reducing(
    kind: int, in_place: bool, op: int, prescale: float, postscale: float, compression: int = 0
) -> Manner:
    scales = float(prescale) or _ALMOST_ZERO, float(postscale) or _ALMOST_ZERO
    return Manner(kind, in_place, code_of(op), *scales, compression)


@lru_cache(maxsize=1 << 14)
def _c_numbers(numbers: tuple[int, ...]) -> tuple[object, int]:
    stored = array("q", numbers)
    return stored, stored.buffer_info()[0] if numbers else 0


class _Part(NamedTuple):
    """One operation of a group. Its output is a LateOutput if its size is not yet known."""

    output: Any
    given: Any
    dense: Any
    stream: int | None
    op: bytes
    kept: object


class Operations(Generic[T]):
    def __init__(self, adapter: Adapter[T]) -> None:
        self.adapter = adapter

    def start(self, manner: Manner, tensor: T, name: str | None, process_set: ProcessSet) -> int:
        job = world.for_communication()
        form, address = self.adapter.form(tensor) if manner.in_place and name else (None, 0)
        known = process_set.templates.get(name)
        if known and known[0] == form and known[1] is manner:
            op = known[2] + _pack_addresses(address, address) + known[3]
            return submit(job, op, (tensor, known), None)
        text, c_text = c_name(name, process_set)
        part = self._prepare(job, manner, tensor, c_text, process_set)
        if form is not None:
            if len(process_set.templates) >= _MAX_TEMPLATES:
                process_set.templates.clear()
            head, tail = part.op[: OP_TENSORS.start], part.op[OP_TENSORS.stop :]
            process_set.templates[name] = form, manner, head, tail, text, part.kept
        return submit(job, part.op, part, partial(self._finish, manner, part, 0), _late([part]))

    def start_group(
        self, manner: Manner, tensors: Sequence[T], name: str | None, process_set: ProcessSet
    ) -> int:
        job = world.for_communication()
        _text, address = c_name(name, process_set)
        parts = [self._prepare(job, manner, tensor, address, process_set) for tensor in tensors]

        def finish(handle: int) -> tuple[T, ...]:
            return tuple(self._finish(manner, part, i, handle) for i, part in enumerate(parts))

        ops = bytearray().join([part.op for part in parts])
        # A group has the stream of its first operation, which may be on the host.
        if stream := next((part.stream for part in parts if part.stream), None):
            struct.pack_into("P", ops, OP_STREAM_OFFSET, stream)
        return submit(job, bytes(ops), parts, finish, _late(parts))

    def start_alltoall(
        self, tensor: Any, splits: Any, name: str | None, process_set: ProcessSet
    ) -> int:
        job = world.for_communication()
        ranks = len(process_set.members())
        counts = () if splits is None else _read_splits(splits, ranks)
        if counts and tensor.ndim > 0 and min(counts) >= 0:
            tensor = tensor[: sum(counts)]
        manner = Manner(ALLTOALL)
        _text, address = c_name(name, process_set)
        part = self._prepare(job, manner, tensor, address, process_set, counts)

        def finish(handle: int) -> tuple[T, T]:
            received = _result(handle, 0).rows_by_rank[:ranks]
            return self._finish(manner, part, 0, handle), self.adapter.from_counts(received, splits)

        return submit(job, part.op, part, finish, _late([part]))

    def _prepare(
        self,
        job: world.Job,
        manner: Manner,
        given: T,
        name: int,
        process_set: ProcessSet,
        splits: tuple[int, ...] = (),
    ) -> _Part:
        kind, in_place, reduction, prescale, postscale, compression, root = manner
        adapter = self.adapter
        dense = adapter.dense(given, job, in_place)
        source, dtype, shape, stream = adapter.describe(dense)
        output: Any = dense
        target, room, callback = source, 0, 0
        if kind in (ALLGATHER, ALLTOALL):
            output = LateOutput(partial(self._allocate_rows, dense, stream))
            target, callback = 0, output.callback_address
        elif not in_place:
            is_share = kind == REDUCESCATTER and shape
            output = adapter.empty(dense, _share(shape, process_set) if is_share else shape)
            target, room = adapter.describe(output)[0], output.nbytes
        c_shape = _c_numbers(shape)
        c_splits = _c_numbers(splits) if splits else (None, 0)
        op = OP.pack(
            OP.size, kind, dtype, name, process_set.handle, c_shape[1], len(shape),
            stream is not None, source, target, room, stream or 0, reduction,
            compression if dtype <= _LAST_FLOAT else 0, prescale, postscale, root, c_splits[1],
            0, 0, callback,
        )  # fmt: skip
        return _Part(output, given, dense, stream, op, (c_shape, c_splits))

    def _allocate_rows(self, dense: T, stream: int | None, nbytes: int) -> tuple[T, int]:
        row = dense.shape[1:]
        output = self.adapter.empty(
            dense, (nbytes // dense.itemsize // math.prod(row), *row), stream
        )
        return output, self.adapter.describe(output)[0]

    def _finish(self, manner: Manner, part: _Part, index: int, handle: int) -> T:
        output = part.output
        if isinstance(output, LateOutput) and output.tensors:
            output = output.tensors[0]
        elif isinstance(output, LateOutput):
            # The library does not ask for an output of no bytes.
            rows = _result(handle, index).rows
            output = self.adapter.empty(part.dense, (rows, *part.dense.shape[1:]))
        if part.stream is not None:
            self.adapter.follow([part.dense, output], part.stream)
        return self.adapter.deliver(output, part.given, manner.in_place)


def _late(parts: list[_Part]) -> list[LateOutput]:
    return [part.output for part in parts if isinstance(part.output, LateOutput)]


def _result(handle: int, index: int) -> OpResult:
    result = OpResult()
    check(c.halay_result(handle, index, ctypes.byref(result)))
    return result


def _share(shape: tuple[int, ...], process_set: ProcessSet) -> tuple[int, ...]:
    rows, left_over = divmod(shape[0], len(process_set.members()))
    return (rows + ((process_set.rank() or 0) < left_over), *shape[1:])


def _read_splits(splits: Any, ranks: int) -> tuple[int, ...]:
    try:
        counts = tuple(
            map(operator.index, splits.tolist() if hasattr(splits, "tolist") else splits)
        )
    except TypeError:
        raise ValueError(f"splits must be integers, not {splits!r}") from None
    if len(counts) != ranks:
        raise ValueError(f"there are {len(counts)} splits for {ranks} rank(s)")
    return counts
