"""Horovod's collectives for NumPy arrays, with no framework: `import halay.numpy as hvd`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halay import elastic as elastic
from halay._common import *  # noqa: F403
from halay._core import world
from halay._core.collectives import Collectives
from halay._core.handles import join as join
from halay._core.library import DTYPES
from halay._core.operations import Adapter
from halay._core.process_sets import ProcessSet, init_world
from halay._rendezvous import find_rendezvous

Array = NDArray[Any]


@cache
def _dtype_code(dtype: np.dtype[Any]) -> int:
    """NumPy works out a type's name anew at each read, which takes microseconds."""
    if dtype.name not in DTYPES:
        raise ValueError(f"the type {dtype} is not supported")
    return DTYPES.index(dtype.name)


class NumpyAdapter(Adapter[Array]):
    def contiguous(self, tensor: Array, context: world.Context, in_place: bool) -> Array:
        if in_place and not (isinstance(tensor, np.ndarray) and tensor.flags.writeable):
            raise ValueError("an operation in place needs a writeable array")
        array = np.asarray(tensor)
        if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def describe(self, buffer: Array) -> tuple[int, int, tuple[int, ...], None]:
        return buffer.ctypes.data, _dtype_code(buffer.dtype), buffer.shape, None

    def empty(self, buffer: Array, shape: tuple[int, ...], stream: int | None = None) -> Array:
        return np.empty(shape, buffer.dtype)

    def to_result(self, output: Array, original: Array, in_place: bool) -> Array:
        if in_place and output is not original:
            original[...] = output
        return original if in_place else output

    def from_counts(self, counts: list[int], splits: Any) -> Array:
        return np.array(counts, np.int32)

    def from_bytes(self, data: bytes) -> Array:
        return np.frombuffer(data, np.uint8)

    def to_bytes(self, tensor: Array) -> bytes:
        return tensor.tobytes()


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Starts Halay. `comm` is a list of ranks or an mpi4py communicator; by default, all ranks."""
    init_world(comm, process_sets, "cpu", find_rendezvous)


collectives = Collectives(NumpyAdapter())
allreduce = collectives.allreduce
allreduce_ = collectives.allreduce_
allreduce_async = collectives.allreduce_async
allreduce_async_ = collectives.allreduce_async_
grouped_allreduce = collectives.grouped_allreduce
grouped_allreduce_ = collectives.grouped_allreduce_
grouped_allreduce_async = collectives.grouped_allreduce_async
grouped_allreduce_async_ = collectives.grouped_allreduce_async_
allgather = collectives.allgather
allgather_async = collectives.allgather_async
grouped_allgather = collectives.grouped_allgather
grouped_allgather_async = collectives.grouped_allgather_async
broadcast = collectives.broadcast
broadcast_ = collectives.broadcast_
broadcast_async = collectives.broadcast_async
broadcast_async_ = collectives.broadcast_async_
alltoall = collectives.alltoall
alltoall_async = collectives.alltoall_async
reducescatter = collectives.reducescatter
reducescatter_async = collectives.reducescatter_async
grouped_reducescatter = collectives.grouped_reducescatter
grouped_reducescatter_async = collectives.grouped_reducescatter_async
broadcast_object = collectives.broadcast_object
allgather_object = collectives.allgather_object
