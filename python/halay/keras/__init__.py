"""horovod.keras's interface, for Keras 3: `import halay.keras as hvd`."""

from __future__ import annotations

from typing import Any

import numpy as np

from halay import numpy as arrays
from halay._common import *  # noqa: F403
from halay._core.compression import Compression as Compression
from halay._core.reductions import Average
from halay.keras import callbacks as callbacks
from halay.keras import elastic as elastic
from halay.keras._backend import backend, framework_api, keras
from halay.keras._optimizer import DistributedOptimizer as DistributedOptimizer
from halay.keras._optimizer import distribute_loaded

add_process_set = framework_api.add_process_set
allgather_object = framework_api.allgather_object
barrier = framework_api.barrier
broadcast_object = framework_api.broadcast_object
broadcast_variables = backend.broadcast_variables
init = framework_api.init
join = framework_api.join
remove_process_set = framework_api.remove_process_set
shutdown = framework_api.shutdown


def _array(value: Any) -> Any:
    is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
    return keras.ops.convert_to_numpy(value) if is_tensor else np.asarray(value)


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """The collectives here take a number, an array or a tensor, and return a NumPy value."""
    factors = prescale_factor, postscale_factor
    return arrays.allreduce(_array(value), average, name, compression, op, *factors)[()]


def allgather(value: Any, name: str | None = None) -> Any:
    return arrays.allgather(np.atleast_1d(_array(value)), name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return arrays.broadcast(_array(value), root_rank, name)[()]


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    return arrays.reducescatter(_array(value), name, op=op)


def load_model(
    filepath: Any,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, with its optimizer's state, and makes that optimizer a distributed one."""
    known = {one.__name__: one for one in custom_optimizers or []} | (custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        distribute_loaded(model.optimizer, compression)
    return model
