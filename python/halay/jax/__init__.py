"""Collectives over pytrees, and gradient averaging for optax: `import halay.jax as hvd`.

Each collective sends a tree's leaves as one group, and returns a tree of the same structure.
"""

from __future__ import annotations

import atexit as _atexit
from collections.abc import Callable
from functools import partial as _partial
from functools import wraps as _wraps
from typing import Any
from zlib import crc32 as _crc32

import jax as _jax

from halay import elastic as elastic
from halay import numpy as _arrays
from halay._common import *  # noqa: F403
from halay._core.collectives import broadcast_options as _broadcast_options
from halay._core.compression import Compression
from halay._core.handles import ALLTOALL as _ALLTOALL
from halay._core.operations import OpOptions as _OpOptions
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average
from halay.jax._collectives import collectives as _collectives
from halay.jax._collectives import is_under_jit as _is_under_jit
from halay.jax._gradients import all_finite as all_finite
from halay.jax._gradients import average_gradients as average_gradients
from halay.numpy import init as init


def _on_leaves(collective: Callable[..., Any], tree: Any, name: str | None) -> Any:
    """The default name holds a hash of the tree's keys, so that unlike trees cannot match."""
    pairs, structure = _jax.tree.flatten_with_path(tree)
    name = name or f"tree {_crc32(str([path for path, _ in pairs]).encode()):08x}"
    return structure.unflatten(collective([leaf for _, leaf in pairs], name=name))


def allreduce(
    tree: Any,
    *,
    op: int = Average,
    name: str | None = None,
    compression: Any = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    reduce = _partial(
        _collectives.grouped_allreduce,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )
    return _on_leaves(reduce, tree, name)


def allgather(
    tree: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    return _on_leaves(_partial(_collectives.grouped_allgather, process_set=process_set), tree, name)


def alltoall(
    tree: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Sends each rank an equal share of each leaf's rows."""
    options = _OpOptions(_ALLTOALL)
    return _on_leaves(_partial(_collectives.run, options, process_set=process_set), tree, name)


def reducescatter(
    tree: Any,
    *,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    reduce = _partial(_collectives.grouped_reducescatter, op=op, process_set=process_set)
    return _on_leaves(reduce, tree, name)


def broadcast(
    tree: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    options = _broadcast_options(root_rank)
    return _on_leaves(_partial(_collectives.run, options, process_set=process_set), tree, name)


def broadcast_parameters(
    params: Any, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns the root's tree, which may also hold an optimizer's state and random keys."""

    def is_key(leaf: Any) -> bool:
        return isinstance(leaf, _jax.Array) and _jax.dtypes.issubdtype(
            leaf.dtype, _jax.dtypes.prng_key
        )

    def restore(own: Any, data: Any) -> Any:
        return (
            _jax.random.wrap_key_data(data, impl=_jax.random.key_impl(own)) if is_key(own) else data
        )

    plain = _jax.tree.map(lambda leaf: _jax.random.key_data(leaf) if is_key(leaf) else leaf, params)
    roots = broadcast(plain, root_rank, name="broadcast_parameters", process_set=process_set)
    return _jax.tree.map(restore, params, roots)


def _after_jitted_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """A jitted function returns before it has run, so its collectives may still be to come."""

    @_wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if _is_under_jit():
            raise ValueError(f"under jit, {function.__name__} would run only once; call it outside")
        _jax.effects_barrier()
        return function(*arguments, **keywords)

    return call


add_process_set = _after_jitted_calls(_arrays.add_process_set)
allgather_object = _after_jitted_calls(_arrays.allgather_object)
average_metrics = _after_jitted_calls(_arrays.average_metrics)
barrier = _after_jitted_calls(_arrays.barrier)
broadcast_object = _after_jitted_calls(_arrays.broadcast_object)
join = _after_jitted_calls(_arrays.join)
remove_process_set = _after_jitted_calls(_arrays.remove_process_set)
shutdown = _after_jitted_calls(_arrays.shutdown)
# Exit handlers run in reverse order of registration, so this one runs before Halay's shutdown.
_atexit.register(_jax.effects_barrier)
