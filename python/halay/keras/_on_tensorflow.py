"""What halay.keras does differently on TensorFlow; _backend.py describes the names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import keras
import tensorflow as tf

from halay._core import world
from halay.tensorflow._operations import broadcast_variables as broadcast_variables
from halay.tensorflow._tape import Reducer as Reducer


def bind_gpu(variables: Iterable[Any], context: world.Context) -> None:
    """TensorFlow's tensors pass through the host, so the context needs no GPU."""


def intercept_batches(model: Any, function: Callable[..., Any]) -> None:
    train, count = model.train_function, model.steps_per_execution

    def take_batches(iterator: Iterable[Any]) -> Any:
        batches = list(islice(iterator, count))
        if not batches:
            raise StopIteration  # Keras ends the epoch on this.
        return function(batches, train)

    model.train_function = take_batches


def _make_function(self: Any, step_function: Callable[[Any], Any]) -> Any:
    if not (self.jit_compile and world.is_initialized()):
        return _make_plain_function(self, step_function)

    def step_in_jit_scope(data: Any) -> Any:
        with tf.xla.experimental.jit_scope():
            return step_function(data)

    self.jit_compile = False
    try:
        return _make_plain_function(self, step_in_jit_scope)
    finally:
        self.jit_compile = True


# With jit_compile, which is Keras's default on GPUs, XLA must compile the whole step, and it cannot
# call Python. In a jit_scope it compiles the operations around Halay's instead. Any training or
# test step may call Halay, so all of them are compiled that way.
_make_plain_function = keras.Model._make_function
keras.Model._make_function = _make_function
