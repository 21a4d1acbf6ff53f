"""Packs a framework's tensors into halay_op structs and submits them."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

from halay._core import world
from halay._core.handles import ALLGATHER, ALLTOALL, REDUCESCATTER, c_name, submit
from halay._core.library import DTYPES, c, check
from halay._core.outputs import LazyOutput
from halay._core.process_sets import ProcessSet
from halay._core.reductions import reduction_code
from halay._core.structs import OP, OP_STREAM_OFFSET, OP_TENSORS, OpResult

T = TypeVar("T")
_LAST_FLOAT = DTYPES.index("float64")
# The library reads a scale factor of 0 as the default, 1. This factor rounds to 0 in its place.
_ALMOST_ZERO = 5e-324
_MAX_CACHED_OPS = 1 << 16
_pack_addresses = struct.Struct("PP").pack


class Adapter(ABC, Generic[T]):
    def spec(self, tensor: T) -> tuple[object, int]:
        """Returns (dtype, shape) and the address of a contiguous CPU tensor, or else (None, 0).

        When a name recurs with the same dtype and shape, as a gradient's does in every step,
        `start` reuses the packed halay_op and calls no other method of the adapter.
        """
        return None, 0

    @abstractmethod
    def contiguous(self, tensor: T, context: world.Context, in_place: bool) -> T:
        """Returns the tensor itself if the library can use its memory, and otherwise a copy."""

    @abstractmethod
    def describe(self, buffer: T) -> tuple[int, int, tuple[int, ...], int | None]:
        """Returns the address, halay_dtype, shape and CUDA stream, which is None on the CPU."""

    @abstractmethod
    def empty(self, buffer: T, shape: tuple[int, ...], stream: int | None = None) -> T:
        """Allocates with `buffer`'s dtype and device, on `stream` or else the current stream."""

    @abstractmethod
    def to_result(self, output: T, original: T, in_place: bool) -> T:
        """Returns the output on `original`'s device; in place, `original` with the new values."""

    def wait_stream(self, tensors: list[T], stream: int) -> None:
        """Makes the current stream wait for `stream` before it uses these tensors."""
        raise NotImplementedError

    @abstractmethod
    def from_counts(self, counts: list[int], splits: Any) -> T:
        """Returns `counts` as an int32 tensor, on the device of `splits`."""

    @abstractmethod
    def from_bytes(self, data: bytes) -> T: ...

    @abstractmethod
    def to_bytes(self, tensor: T) -> bytes: ...


class OpOptions(NamedTuple):
    """The fields of halay_op that are the same for all operations of a group."""

    kind: int
    in_place: bool = False
    reduction: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    compression: int = 0
    root: int = 0
    is_speculative: bool = False


@lru_cache(maxsize=64)
def reduce_options(
    kind: int, op: int, prescale: float = 1.0, postscale: float = 1.0, in_place: bool = False
) -> OpOptions:
    scales = float(prescale) or _ALMOST_ZERO, float(postscale) or _ALMOST_ZERO
    return OpOptions(kind, in_place, reduction_code(op), *scales)


@lru_cache(maxsize=1 << 14)
def _c_int64_array(numbers: tuple[int, ...]) -> tuple[object, int]:
    stored = array("q", numbers)
    return stored, stored.buffer_info()[0] if numbers else 0


class _PreparedOp(NamedTuple):
    """A packed halay_op with its tensors. An output of unknown size is a LazyOutput."""

    output: Any
    original: Any
    buffer: Any
    stream: int | None
    packed: bytes
    keep_alive: object


class PackedGroup:
    """In-place operations that are packed once, and started on any tensors like the first ones."""

    def __init__(self, group: list[_PreparedOp], name: object) -> None:
        self._words = array("Q", b"".join(op.packed for op in group))
        self._keep_alive = name, [op.keep_alive for op in group]

    def start(self, tensors: list[Any], addresses: Iterable[int]) -> int:
        width, column = self._words.itemsize, array("Q", addresses)
        for offset in OP_TENSORS[::width]:
            self._words[offset // width :: OP.size // width] = column
        return submit(world.context_to_communicate(), self._words.tobytes(), (tensors,), None)


class Operations(Generic[T]):
    def __init__(self, adapter: Adapter[T]) -> None:
        self.adapter = adapter

    def start(
        self, options: OpOptions, tensor: T, name: str | None, process_set: ProcessSet
    ) -> int:
        context = world.context_to_communicate()
        spec, address = self.adapter.spec(tensor) if options.in_place and name else (None, 0)
        cached = process_set.op_cache.get(name)
        if cached and cached[0] == spec and cached[1] is options:
            packed = cached[2] + _pack_addresses(address, address) + cached[3]
            return submit(context, packed, (tensor, cached), None)
        text, c_text = c_name(name, process_set)
        op = self._prepare(context, options, tensor, c_text, process_set)
        if spec is not None:
            if len(process_set.op_cache) >= _MAX_CACHED_OPS:
                process_set.op_cache.clear()
            head, tail = op.packed[: OP_TENSORS.start], op.packed[OP_TENSORS.stop :]
            process_set.op_cache[name] = spec, options, head, tail, text, op.keep_alive
        finish = partial(self._finish, options, op, 0)
        return submit(context, op.packed, op, finish, _lazy_outputs([op]))

    def start_group(
        self, options: OpOptions, tensors: Sequence[T], name: str | None, process_set: ProcessSet
    ) -> int:
        context = world.context_to_communicate()
        _text, c_text = c_name(name, process_set)
        group = [self._prepare(context, options, tensor, c_text, process_set) for tensor in tensors]

        def finish(handle: int) -> tuple[T, ...]:
            return tuple(self._finish(options, op, i, handle) for i, op in enumerate(group))

        ops = bytearray().join([op.packed for op in group])
        # The library takes a group's stream from its first operation, even if that is on the CPU.
        if stream := next((op.stream for op in group if op.stream), None):
            struct.pack_into("P", ops, OP_STREAM_OFFSET, stream)
        return submit(context, bytes(ops), group, finish, _lazy_outputs(group))

    def pack_group(
        self, options: OpOptions, tensors: Sequence[T], name: str, process_set: ProcessSet
    ) -> PackedGroup | None:
        """Returns None unless the library can use the tensors' own memory, all on one stream."""
        context = world.context_to_communicate()
        text, c_text = c_name(name, process_set)
        group = [self._prepare(context, options, tensor, c_text, process_set) for tensor in tensors]
        is_direct = all(op.buffer is op.original and op.stream == group[0].stream for op in group)
        return PackedGroup(group, text) if is_direct else None

    def start_alltoall(
        self, tensor: Any, splits: Any, name: str | None, process_set: ProcessSet
    ) -> int:
        context = world.context_to_communicate()
        ranks = len(process_set.members())
        counts = () if splits is None else _read_splits(splits, ranks)
        options = OpOptions(ALLTOALL)
        _text, c_text = c_name(name, process_set)
        op = self._prepare(context, options, tensor, c_text, process_set, counts)

        def finish(handle: int) -> tuple[T, T]:
            received = _result(handle, 0).rows_by_rank[:ranks]
            return self._finish(options, op, 0, handle), self.adapter.from_counts(received, splits)

        return submit(context, op.packed, op, finish, _lazy_outputs([op]))

    def _prepare(
        self,
        context: world.Context,
        options: OpOptions,
        original: T,
        name: int,
        process_set: ProcessSet,
        splits: tuple[int, ...] = (),
    ) -> _PreparedOp:
        kind, in_place, reduction, prescale, postscale, compression, root, is_speculative = options
        adapter = self.adapter
        buffer = adapter.contiguous(original, context, in_place)
        source, dtype, shape, stream = adapter.describe(buffer)
        output: Any = buffer
        target, output_bytes, callback = source, 0, 0
        if kind in (ALLGATHER, ALLTOALL):
            output = LazyOutput(partial(self._allocate_rows, buffer, stream))
            target, callback = 0, output.callback_address
        elif not in_place:
            is_shard = kind == REDUCESCATTER and shape
            output = adapter.empty(buffer, shard_shape(shape, process_set) if is_shard else shape)
            target, output_bytes = adapter.describe(output)[0], output.nbytes
        c_shape = _c_int64_array(shape)
        c_splits = _c_int64_array(splits) if splits else (None, 0)
        packed = OP.pack(
            OP.size, kind, dtype, name, process_set.handle, c_shape[1], len(shape),
            stream is not None, source, target, output_bytes, stream or 0, reduction,
            compression if dtype <= _LAST_FLOAT else 0, prescale, postscale, root, c_splits[1],
            0, 0, callback, is_speculative,
        )  # fmt: skip
        return _PreparedOp(output, original, buffer, stream, packed, (c_shape, c_splits))

    def _allocate_rows(self, buffer: Any, stream: int | None, nbytes: int) -> tuple[T, int]:
        rows = nbytes // buffer.itemsize // math.prod(buffer.shape[1:])
        output = self.adapter.empty(buffer, (rows, *buffer.shape[1:]), stream)
        return output, self.adapter.describe(output)[0]

    def _finish(self, options: OpOptions, op: _PreparedOp, index: int, handle: int) -> T:
        output = op.output
        if isinstance(output, LazyOutput) and output.tensors:
            output = output.tensors[0]
        elif isinstance(output, LazyOutput):
            # The library does not call allocate_output for an output of zero bytes.
            rows = _result(handle, index).rows
            output = self.adapter.empty(op.buffer, (rows, *op.buffer.shape[1:]))
        if op.stream is not None:
            self.adapter.wait_stream([op.buffer, output], op.stream)
        return self.adapter.to_result(output, op.original, options.in_place)


def _lazy_outputs(group: list[_PreparedOp]) -> list[LazyOutput]:
    return [op.output for op in group if isinstance(op.output, LazyOutput)]


def _result(handle: int, index: int) -> OpResult:
    result = OpResult()
    check(c.halay_result(handle, index, ctypes.byref(result)))
    return result


def shard_shape(shape: tuple[int, ...], process_set: ProcessSet) -> tuple[int, ...]:
    rows, left_over = divmod(shape[0], len(process_set.members()))
    return (rows + ((process_set.rank() or 0) < left_over), *shape[1:])


def _read_splits(splits: Any, ranks: int) -> tuple[int, ...]:
    try:
        values = splits.tolist() if hasattr(splits, "tolist") else splits
        counts = tuple(map(operator.index, values))
    except TypeError:
        raise ValueError(f"splits must be integers, not {splits!r}") from None
    if len(counts) != ranks:
        raise ValueError(f"there are {len(counts)} splits for {ranks} rank(s)")
    return counts
