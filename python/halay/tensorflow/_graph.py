"""Calls Python from a tf.function in the program's order, and passes tensors by DLPack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import tensorflow as tf

from halay.numpy import Array
from halay.tensorflow._ordering import CALL_NAME

F = TypeVar("F", bound=Callable[..., Any])


def without_autograph(function: F) -> F:
    """Halay's code never branches on a tensor, so AutoGraph would only slow the tracing down."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


def refuse_sessions(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "Halay does not support TensorFlow 1's graphs, sessions and optimizers; use eager "
        "execution or tf.function, with hvd.DistributedGradientTape and hvd.broadcast_variables"
    )


def to_array(tensor: tf.Tensor) -> Array:
    """NumPy's DLPack has no bfloat16, so that type passes as 16-bit integers."""
    if tensor.dtype == tf.bfloat16:
        bits = to_array(tf.bitcast(tensor, tf.uint16))
        return cast(Array, bits.view(tf.bfloat16.as_numpy_dtype))
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise ValueError(f"the type {tensor.dtype.name} is not supported")
    return np.from_dlpack(tensor if "CPU" in tensor.backing_device else tf.identity(tensor))


def to_tensor(array: Array) -> tf.Tensor:
    """The array must come from aligned_collectives."""
    if array.dtype == tf.bfloat16.as_numpy_dtype:
        return tf.bitcast(to_tensor(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def call_eagerly(
    function: Callable[..., list[Any]], tensors: Sequence[tf.Tensor], dtypes: list[tf.DType]
) -> list[tf.Tensor]:
    """Calls function(*tensors) on the CPU: at once, or else whenever the graph runs."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        refuse_sessions()
    with tf.device("CPU:0"):
        if tf.executing_eagerly():
            return list(map(tf.convert_to_tensor, function(*tensors), dtypes))
        if tf.__internal__.get_enclosing_xla_context():
            raise ValueError(
                "XLA cannot compile Halay's calls; give jit_compile=True only to a function for "
                "the forward and backward passes, and call Halay outside that function"
            )
        return list(tf.py_function(function, tensors, dtypes, CALL_NAME))
