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


def call_once_built(model: Any, function: Callable[[], None]) -> None:
    """On TensorFlow, Keras leaves the building of a model to its first step."""
    # A model with no `call`, such as a GAN, never counts as built.
    layers = (one for one in model._flatten_layers() if type(one).call is not keras.Model.call)
    if all(layer.built for layer in layers):
        function()
        return
    train_function = model.train_function

    def build_and_train(batches: list[Any], train: Callable[[list[Any]], Any]) -> Any:
        if model.train_function is train_function:
            return train(batches)  # A callback that splits an execution calls this for each batch.
        model.train_function = train_function
        if model.run_eagerly:
            model._symbolic_build(data_batch=batches[0])
        else:
            # Tracing a step makes its variables, and does not run it.
            step = model._make_function(model.train_step)
            tf.function(lambda: step(batches[:1]), autograph=False).get_concrete_function()
        function()
        return train(batches)

    intercept_batches(model, build_and_train)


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
