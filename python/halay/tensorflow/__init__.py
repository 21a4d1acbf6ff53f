"""horovod.tensorflow's interface, for TensorFlow 2: `import halay.tensorflow as hvd`."""

from __future__ import annotations

from importlib import import_module as _import_module
from typing import Any

import tensorflow as _tf

from halay import elastic as elastic
from halay._common import *  # noqa: F403
from halay._core import world as _world
from halay.numpy import init as init
from halay.tensorflow import _compression, _keras_xla
from halay.tensorflow._graph import refuse_sessions as _refuse_sessions
from halay.tensorflow._operations import allgather as allgather
from halay.tensorflow._operations import allgather_object as allgather_object
from halay.tensorflow._operations import allreduce as allreduce
from halay.tensorflow._operations import alltoall as alltoall
from halay.tensorflow._operations import broadcast as broadcast
from halay.tensorflow._operations import broadcast_ as broadcast_
from halay.tensorflow._operations import broadcast_object as broadcast_object
from halay.tensorflow._operations import broadcast_variables as broadcast_variables
from halay.tensorflow._operations import grouped_allgather as grouped_allgather
from halay.tensorflow._operations import grouped_allreduce as grouped_allreduce
from halay.tensorflow._operations import grouped_reducescatter as grouped_reducescatter
from halay.tensorflow._operations import join as join
from halay.tensorflow._operations import reducescatter as reducescatter
from halay.tensorflow._tape import DistributedGradientTape as DistributedGradientTape

Compression = _compression.Compression  # type: ignore[assignment, misc]
BroadcastGlobalVariablesHook = broadcast_global_variables = broadcast_object_fn = _refuse_sessions
_keras_xla.patch_keras()


def DistributedOptimizer(optimizer: Any, name: str | None = None, **options: Any) -> Any:
    """Takes a Keras optimizer, and the options of halay.keras.DistributedOptimizer."""
    if isinstance(optimizer, _tf.compat.v1.train.Optimizer):
        _refuse_sessions()
    return _import_module("halay.tensorflow.keras").DistributedOptimizer(optimizer, name, **options)


# These are constants, because a process never sees its job change: an elastic job restarts it.


def rank_op(name: str | None = None) -> Any:
    return _tf.constant(_world.rank())


def local_rank_op(name: str | None = None) -> Any:
    return _tf.constant(_world.local_rank())


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return _tf.constant(_world.current_context().process_sets[process_set_id].size())


def local_size_op(name: str | None = None) -> Any:
    return _tf.constant(_world.local_size())


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return _tf.constant(int(_world.current_context().process_sets[process_set_id].included()))
