"""The collectives with horovod.tensorflow's signatures. Devices and name scopes are ignored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from halay import numpy as arrays
from halay._core.collectives import broadcast_options
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average
from halay.tensorflow._collectives import collectives
from halay.tensorflow._compression import Compression
from halay.tensorflow._graph import call_eagerly, refuse_sessions, without_autograph


@without_autograph
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    factors = prescale_factor, postscale_factor
    return collectives.allreduce(tensor, average, name, compression, op, *factors, process_set)


@without_autograph
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    options = compression, op, prescale_factor, postscale_factor, process_set
    return collectives.grouped_allreduce(tensors, average, name, *options)


@without_autograph
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return collectives.allgather(tensor, name, process_set)


@without_autograph
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return list(collectives.grouped_allgather(tensors, name, process_set))


@without_autograph
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return collectives.broadcast(tensor, root_rank, name, process_set)


@without_autograph
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gives these variables the root's values, and returns them."""
    variables = list(variables)
    values = collectives.run(broadcast_options(root_rank), variables, name, process_set)
    for variable, value in zip(variables, values):
        variable.assign(value)
    return variables


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    broadcast_(variables, root_rank, "broadcast_variables", process_set)


@without_autograph
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return collectives.alltoall(tensor, splits, name, process_set)


@without_autograph
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    factors = prescale_factor, postscale_factor
    return collectives.reducescatter(tensor, name, compression, op, process_set, *factors)


@without_autograph
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    factors = prescale_factor, postscale_factor
    return collectives.grouped_reducescatter(tensors, None, compression, op, process_set, *factors)


@without_autograph
def join() -> Any:
    """Gives zeros to sums and averages until all have joined. Returns the last rank to join."""
    return tf.reshape(call_eagerly(lambda: [arrays.join()], [], [tf.int32]), [])


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    _check_eager(session)
    return arrays.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(obj: Any, session: Any = None, name: str | None = None) -> list[Any]:
    _check_eager(session)
    return arrays.allgather_object(obj, name)


def _check_eager(session: Any) -> None:
    if session is not None or not tf.compat.v1.executing_eagerly_outside_functions():
        refuse_sessions()
    if not tf.executing_eagerly():
        raise ValueError("a tf.function would send an object only when traced; send it outside")
