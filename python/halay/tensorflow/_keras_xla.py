"""Lets a Keras step that has jit_compile, which is the default on GPUs, call Halay.

Keras has XLA compile the whole step, and XLA cannot call Python. In a jit_scope, XLA compiles the
operations around Halay's instead. Any training or test step may call Halay, so all get that scope.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from halay._core import world


def patch_keras() -> None:
    make_plain_function = getattr(keras.Model, "_make_function", None)
    if make_plain_function is None or keras.backend.backend() != "tensorflow":
        return

    def make_function(model: Any, step_function: Callable[[Any], Any]) -> Any:
        if not (model.jit_compile and world.is_initialized()):
            return make_plain_function(model, step_function)

        def step_in_jit_scope(data: Any) -> Any:
            with tf.xla.experimental.jit_scope():
                return step_function(data)

        model.jit_compile = False
        try:
            return make_plain_function(model, step_in_jit_scope)
        finally:
            model.jit_compile = True

    keras.Model._make_function = make_function
