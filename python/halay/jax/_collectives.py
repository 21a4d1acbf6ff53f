"""The collectives for JAX's arrays, with their gradients, eagerly and under jit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from halay._aligned import aligned_collectives
from halay._core import world
from halay._core.collectives import Collectives
from halay._core.gradients import DifferentiableCollectives
from halay._core.handles import ALLGATHER, ALLREDUCE, BROADCAST, REDUCESCATTER
from halay._core.operations import OpOptions, shard_shape
from halay._core.process_sets import ProcessSet
from halay.numpy import Array, NumpyAdapter

_FLAG = jax.ShapeDtypeStruct((), bool)


def is_tracer(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def is_under_jit() -> bool:
    """Under jit, even an operation on a constant is traced."""
    return is_tracer(jax.lax.neg(0))


def call_on_host(function: Callable[..., object], arrays: Sequence[Any]) -> Any:
    """Calls function(*NumPy arrays) in the program's order. Returns bool(result), as an array."""

    def call(*values: Any) -> np.bool_:
        return np.bool_(bool(function(*map(np.asarray, values))))

    if is_under_jit() or any(map(is_tracer, arrays)):
        return io_callback(call, _FLAG, *jax.lax.stop_gradient(list(arrays)), ordered=True)
    jax.effects_barrier()
    return call(*arrays)


class _GivenOutputs(NumpyAdapter):
    """Makes the library write to the outputs that XLA has allocated."""

    def __init__(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._outputs = {id(one): output for one, output in zip(inputs, outputs)}

    def contiguous(self, tensor: Array, context: world.Context, in_place: bool) -> Array:
        return tensor

    def empty(self, buffer: Array, shape: tuple[int, ...], stream: int | None = None) -> Array:
        output = self._outputs[id(buffer)]
        if shape != output.shape:
            raise ValueError(
                f"under jit all ranks must give the same number of rows, but rank {world.rank()} "
                f"gave {len(buffer)} and would get {shape[0]}"
            )
        return output


def _output_type(options: OpOptions, array: Any, process_set: ProcessSet) -> Any:
    shape = array.shape
    if shape and options.kind == ALLGATHER:
        shape = (shape[0] * len(process_set.members()), *shape[1:])
    elif shape and options.kind == REDUCESCATTER:
        shape = shard_shape(shape, process_set)
    return jax.ShapeDtypeStruct(shape, array.dtype)


def _run_traced(options: OpOptions, name: str, process_set: ProcessSet, arrays: list[Any]) -> Any:
    types = [_output_type(options, one, process_set) for one in arrays]

    def communicate(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        inputs, outputs = [*map(np.asarray, inputs)], [*map(np.asarray, outputs)]
        Collectives(_GivenOutputs(inputs, outputs)).run(options, inputs, name, process_set)
        return outputs

    # On a GPU, buffer_callback would hand over device memory, which this adapter does not take.
    if jax.default_backend() != "cpu":

        def through_host(*inputs: Any) -> Any:
            contiguous = [np.require(one, requirements="C") for one in inputs]
            return communicate(contiguous, [np.empty(one.shape, one.dtype) for one in types])

        return io_callback(through_host, types, *arrays, ordered=True)

    def in_xla_buffers(_: object, outputs: Sequence[Any], *inputs: Any) -> None:
        communicate(inputs[:-1], outputs[:-1])

    # Reducing in place saves a step a second copy of its gradients. XLA copies an input that it
    # still needs.
    is_in_place = options.kind in (ALLREDUCE, BROADCAST)
    aliases = {index: index for index in range(len(arrays))} if is_in_place else {}
    # buffer_callback copies nothing, but XLA may run two in either order, and then the ranks could
    # wait for each other. So it takes a dummy input from an ordered io_callback, and gives a dummy
    # output to the next.
    *outputs, flag = buffer_callback(
        in_xla_buffers, [*types, _FLAG], has_side_effect=True, input_output_aliases=aliases
    )(*arrays, io_callback(lambda: np.False_, _FLAG, ordered=True))
    io_callback(lambda _: None, None, flag, ordered=True)
    return outputs


def _run(options: OpOptions, name: str, process_set: ProcessSet, arrays: list[Any]) -> Any:
    if any(map(is_tracer, arrays)):
        return _run_traced(options, name, process_set, arrays)
    jax.effects_barrier()
    outputs = aligned_collectives.run(options, [*map(np.asarray, arrays)], name, process_set)
    return jax.device_put([*outputs], [one.sharding if one.committed else None for one in arrays])


def _to_jax(leaf: Any) -> Any:
    array = jnp.asarray(leaf)
    is_narrowed = (
        isinstance(leaf, (np.ndarray, np.integer)) and leaf.itemsize > array.dtype.itemsize
    )
    if is_narrowed and leaf.dtype.kind in "iu" and (leaf.astype(array.dtype) != leaf).any():
        raise ValueError(
            f"a leaf has integers that do not fit JAX's {array.dtype}; "
            "send it with broadcast_object, or set jax_enable_x64"
        )
    return array


class _JaxCollectives(DifferentiableCollectives[Any]):
    scales_as_horovod = False

    def run(
        self, options: OpOptions, tensors: Sequence[Any], name: str | None, process_set: ProcessSet
    ) -> tuple[Any, ...]:
        if not tensors:
            return ()
        arrays = list(map(_to_jax, tensors))
        rows = [len(one) for one in arrays if one.ndim]
        # These run one at a time, so they can share a name. Numbering them would race with the
        # main thread, which runs ahead of a jitted function.
        name = name or "unnamed"

        def backward(_: None, grads: list[Any]) -> tuple[list[Any]]:
            given = [None if one.dtype == jax.dtypes.float0 else one for one in grads]
            return (self.input_gradients(options, given, rows, name, process_set),)

        operation = jax.custom_vjp(partial(_run, options, name, process_set))
        operation.defvjp(lambda inputs: (operation(inputs), None), backward)
        return tuple(operation(arrays))

    def zeros_like(self, tensor: Any) -> Any:
        return jnp.zeros_like(tensor)

    def own_rows(
        self, gathered: Sequence[Any], rows: Sequence[int], name: str, process_set: ProcessSet
    ) -> list[Any]:
        starts = self.allgather([rows], name, process_set)[: process_set.rank()].sum(0)
        return list(map(jax.lax.dynamic_slice_in_dim, gathered, starts, rows))


collectives = _JaxCollectives(aligned_collectives.adapter)
