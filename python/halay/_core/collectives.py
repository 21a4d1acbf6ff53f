"""The collectives, with Horovod's signatures. A front end exports the methods of one instance.

An `_async` form returns a handle for synchronize. A trailing underscore means in place.
"""

from __future__ import annotations

import operator
import pickle
import struct
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

from halay._core import world
from halay._core.compression import COMPRESSION_CODES, Compression
from halay._core.errors import HorovodInternalError
from halay._core.handles import ALLGATHER, ALLREDUCE, BROADCAST, REDUCESCATTER, synchronize
from halay._core.operations import Operations, OpOptions, T, reduce_options
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average, Sum


class Collectives(Operations[T]):
    # Every blocking form calls run or run_alltoall. A framework with autograd overrides both.

    def run(
        self, options: OpOptions, tensors: Sequence[T], name: str | None, process_set: ProcessSet
    ) -> tuple[T, ...]:
        return tuple(synchronize(self.start_group(options, tensors, name, process_set)))

    def run_alltoall(
        self, tensor: T, splits: Any, name: str | None, process_set: ProcessSet
    ) -> tuple[T, T]:
        output, received = synchronize(self.start_alltoall(tensor, splits, name, process_set))
        return output, received

    def _run_compressed(
        self,
        options: OpOptions,
        compression: Any,
        tensors: Sequence[T],
        name: str | None,
        process_set: ProcessSet,
    ) -> list[T]:
        if options.kind == ALLREDUCE and compression in COMPRESSION_CODES:
            options = options._replace(compression=COMPRESSION_CODES[compression])
            return list(self.run(options, tensors, name, process_set))
        pairs = [compression.compress(tensor) for tensor in tensors]
        outputs = self.run(options, [pair[0] for pair in pairs], name, process_set)
        return [compression.decompress(output, pair[1]) for output, pair in zip(outputs, pairs)]

    # ---- Allreduce. The default op is Average.

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Any = Compression.none,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Every rank gets postscale_factor * op(prescale_factor * each rank's tensor)."""
        options = _allreduce_options(op, average, prescale_factor, postscale_factor)
        return self._run_compressed(options, compression, [tensor], name, process_set)[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        options = _allreduce_options(op, average, prescale_factor, postscale_factor, in_place=True)
        return self.run(options, [tensor], name, process_set)[0]

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        options = _allreduce_options(op, average, prescale_factor, postscale_factor)
        return self.start(options, tensor, name, process_set)

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        options = _allreduce_options(op, average, prescale_factor, postscale_factor, in_place=True)
        return self.start(options, tensor, name, process_set)

    def grouped_allreduce(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Any = Compression.none,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        options = _allreduce_options(op, average, prescale_factor, postscale_factor)
        return self._run_compressed(options, compression, tensors, name, process_set)

    def grouped_allreduce_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        options = _allreduce_options(op, average, prescale_factor, postscale_factor, in_place=True)
        return self.run(options, tensors, name, process_set)

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        options = _allreduce_options(op, average, prescale_factor, postscale_factor)
        return self.start_group(options, tensors, name, process_set)

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        options = _allreduce_options(op, average, prescale_factor, postscale_factor, in_place=True)
        return self.start_group(options, tensors, name, process_set)

    # ---- Allgather.

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenates all ranks' tensors along the first dimension, which may differ in length."""
        return self.run(OpOptions(ALLGATHER), [tensor], name, process_set)[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        return self.start(OpOptions(ALLGATHER), tensor, name, process_set)

    def grouped_allgather(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        return self.run(OpOptions(ALLGATHER), tensors, name, process_set)

    def grouped_allgather_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.start_group(OpOptions(ALLGATHER), tensors, name, process_set)

    # ---- Broadcast. root_rank is a global rank, even in a process set.

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Every rank gets the root's tensor."""
        return self.run(broadcast_options(root_rank), [tensor], name, process_set)[0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        return self.run(broadcast_options(root_rank, True), [tensor], name, process_set)[0]

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.start(broadcast_options(root_rank), tensor, name, process_set)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.start(broadcast_options(root_rank, True), tensor, name, process_set)

    # ---- Alltoall.

    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | tuple[T, T]:
        """Sends splits[r] rows to rank r. Given splits, it also returns the received splits."""
        output, received = self.run_alltoall(tensor, splits, name, process_set)
        return output if splits is None else (output, received)

    def alltoall_async(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self.start_alltoall(tensor, splits, name, process_set)

    # ---- Reducescatter.

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Any = Compression.none,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Each rank gets a shard of the reduced rows; the lowest ranks get one more if need be."""
        options = reduce_options(REDUCESCATTER, op, prescale_factor, postscale_factor)
        return self._run_compressed(options, compression, [tensor], name, process_set)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        options = reduce_options(REDUCESCATTER, op, prescale_factor, postscale_factor)
        return self.start(options, tensor, name, process_set)

    def grouped_reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        compression: Any = Compression.none,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        options = reduce_options(REDUCESCATTER, op, prescale_factor, postscale_factor)
        return self._run_compressed(options, compression, tensors, name, process_set)

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        options = reduce_options(REDUCESCATTER, op, prescale_factor, postscale_factor)
        return self.start_group(options, tensors, name, process_set)

    # ---- Python objects, which are pickled.

    def broadcast_object(
        self,
        obj: Any,
        root_rank: int = 0,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Every rank gets the root's object."""
        if root_rank not in process_set.members():
            raise ValueError(f"the root, rank {root_rank}, is not in {process_set}")
        is_root = root_rank == world.rank()
        (data, *others) = self._gather_bytes(_pickled(obj) if is_root else b"", name, process_set)
        if others or not data:
            raise HorovodInternalError("the ranks gave broadcast_object different roots")
        return obj if is_root else pickle.loads(data)

    def allgather_object(self, obj: Any, name: str | None = None) -> list[Any]:
        """Every rank gets a list of all ranks' objects."""
        return list(map(pickle.loads, self._gather_bytes(_pickled(obj), name, global_process_set)))

    def _gather_bytes(self, data: bytes, name: str | None, process_set: ProcessSet) -> list[bytes]:
        """Returns the non-empty byte strings in rank order, or [b""] if there are none."""
        sizes = self.adapter.from_bytes(len(data).to_bytes(8, "little"))
        gathered = self.grouped_allgather([sizes, self.adapter.from_bytes(data)], name, process_set)
        lengths, joined = map(self.adapter.to_bytes, gathered)
        ends = list(accumulate(length for (length,) in struct.iter_unpack("<q", lengths)))
        return [joined[start:end] for start, end in zip([0, *ends], ends) if end > start] or [b""]


@lru_cache(maxsize=64)
def _allreduce_options(
    op: int | None, average: bool | None, prescale: float, postscale: float, in_place: bool = False
) -> OpOptions:
    if op is None:
        op = Average if average or average is None else Sum
    elif average is not None:
        raise ValueError("give either op or average, not both")
    return reduce_options(ALLREDUCE, op, prescale, postscale, in_place)


def broadcast_options(root_rank: int, in_place: bool = False) -> OpOptions:
    return OpOptions(BROADCAST, in_place, root=operator.index(root_rank))


def _pickled(obj: object) -> bytes:
    """Prefers cloudpickle if it is installed, because it can also pickle lambdas."""
    pickler = import_module("cloudpickle") if find_spec("cloudpickle") else pickle
    return bytes(pickler.dumps(obj))
