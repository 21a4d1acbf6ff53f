"""DistributedGradientTape, and the reducer that it shares with Keras on TensorFlow."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from halay._core.gradient_reducer import variable_name
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average
from halay._graph_reducer import ArrayReplicaCheck, GraphReducer
from halay.tensorflow._collectives import collectives
from halay.tensorflow._compression import Compression
from halay.tensorflow._graph import call_eagerly, to_array, without_autograph


class Reducer(GraphReducer):
    collectives = collectives
    reduce = without_autograph(GraphReducer.reduce)
    check_replicas = without_autograph(GraphReducer.check_replicas)

    def flags_to_tensor(self, flags: list[Any]) -> Any:
        return tf.cast(flags, tf.float32)

    def full_like(self, variable: Any, value: float) -> Any:
        return tf.fill(tf.shape(variable), tf.constant(value, variable.dtype))

    def densify(self, grad: Any) -> Any:
        return tf.convert_to_tensor(grad) if self.sparse_as_dense else grad

    def is_traced(self, tensor: Any) -> bool:
        return not tf.executing_eagerly()

    def call_on_host(self, function: Callable[..., object], tensors: Sequence[Any]) -> Any:
        def call(*values: tf.Tensor) -> list[bool]:
            return [bool(function(*map(to_array, values)))]

        return tf.reshape(call_eagerly(call, [*map(tf.convert_to_tensor, tensors)], [tf.bool]), [])

    def run_if(self, condition: Any, function: Callable[[], object]) -> None:
        tf.cond(condition, function, lambda: None)


class _TapeReplicaCheck(ArrayReplicaCheck):
    # Horovod's programs broadcast after their first update, which may take several tapes.
    full_check_steps = range(16, 17)


# A tape lasts for one step, so the checks are kept here, by the ids of their variables.
_replica_checks: dict[tuple[int, ...], _TapeReplicaCheck] = {}


class DistributedGradientTape:
    """Wraps a tf.GradientTape, so that `gradient` returns the mean over the ranks.

    The gradients are reduced as one group. So num_groups and groups are ignored, as are devices.
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        self._gradtape = gradtape
        self._reducer = Reducer(
            process_set,
            compression=compression,
            op=op,
            predivide_factor=gradient_predivide_factor,
            sparse_as_dense=sparse_as_dense,
        )
        self._scales_local_gradients = scale_local_gradients
        self._local_sources: dict[int, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gradtape, name)

    def __enter__(self) -> DistributedGradientTape:
        self._gradtape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._gradtape.__exit__(*exception)

    def register_local_source(self, source: Any) -> None:
        """Keeps this source's gradient on its rank, and leaves it out of the replica check."""
        self._local_sources[id(source)] = source

    @without_autograph
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        flat = tf.nest.flatten(sources)
        grads = self._gradtape.gradient(target, flat, output_gradients, unconnected_gradients)
        shared = [index for index, one in enumerate(flat) if id(one) not in self._local_sources]
        reduced = self._reducer.reduce([grads[i] for i in shared], [flat[i] for i in shared])
        self._check_replicas([flat[i] for i in shared if hasattr(flat[i], "assign")])
        by_index = dict(zip(shared, reduced))
        results = [
            by_index[i] if i in by_index else self._scale(one) for i, one in enumerate(grads)
        ]
        return tf.nest.pack_sequence_as(sources, results)

    def _scale(self, local_grad: Any) -> Any:
        if local_grad is None or not self._scales_local_gradients:
            return local_grad
        return tf.scalar_mul(1 / len(self._reducer.process_set.members()), local_grad)

    def _check_replicas(self, variables: list[Any]) -> None:
        if not variables:
            return
        key, process_set = tuple(map(id, variables)), self._reducer.process_set
        if key not in _replica_checks or _replica_checks[key].process_set is not process_set:
            _replica_checks[key] = _TapeReplicaCheck(process_set)
            weakref.finalize(variables[0], _replica_checks.pop, key, None)
        self._reducer.run_check(_replica_checks[key], variables, [*map(variable_name, variables)])
