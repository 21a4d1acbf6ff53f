"""Averaging for optax, and the reducer that it shares with Keras on JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from halay._core.compression import Compression
from halay._core.process_sets import ProcessSet, global_process_set
from halay._graph_reducer import ArrayReplicaCheck, GraphReducer
from halay.jax._collectives import call_on_host, collectives, is_tracer, is_under_jit


class Reducer(GraphReducer):
    collectives = collectives

    def flags_to_tensor(self, flags: list[Any]) -> Any:
        return jnp.asarray(flags, jnp.float32)

    def full_like(self, variable: Any, value: float) -> Any:
        return jnp.full(variable.shape, value, variable.dtype)

    def is_traced(self, tensor: Any) -> bool:
        return is_tracer(tensor)

    def call_on_host(self, function: Callable[..., object], tensors: Sequence[Any]) -> Any:
        return call_on_host(function, [getattr(one, "value", one) for one in tensors])

    def run_if(self, condition: Any, function: Callable[[], object]) -> None:
        if is_tracer(condition):
            jax.lax.cond(condition, function, lambda: None)
        elif condition:
            function()


class _TreeReplicaCheck(ArrayReplicaCheck):
    # Models with the same tree, such as an actor and a critic, may take turns at one check. Several
    # full checks in a row, and a prime period, reach all of them.
    full_check_steps = range(1, 5)
    period_steps = 17


def _new_check(process_set: ProcessSet, names: tuple[str, ...]) -> _TreeReplicaCheck:
    return _TreeReplicaCheck(process_set)


_shared_checks = cache(_new_check)


def average_gradients(
    *, compression: Any = Compression.none, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns an optax transformation that averages the gradients. Put it first in the chain.

    It has no state. If `update` is given the parameters, it also runs the replica check on them.
    """
    import optax

    # A step may build its optimizer anew in each trace, and ranks may trace unequally often.
    checks = _shared_checks if is_under_jit() else cache(_new_check)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        reducer = Reducer(process_set, compression=compression)
        leaves, structure = jax.tree.flatten(grads)
        means = structure.unflatten(reducer.reduce(leaves, leaves))
        if named := jax.tree.leaves_with_path(params):
            names = tuple(jax.tree_util.keystr(path) for path, _ in named)
            reducer.run_check(checks(process_set, names), jax.tree.leaves(params), names)
        return means, state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)


def all_finite(tree: Any, *, process_set: ProcessSet = global_process_set) -> Any:
    """Returns whether no rank's tree holds NaN or infinity, so that all ranks skip a step alike."""
    is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
    return Reducer(process_set).is_true_on_all_ranks(is_finite)
