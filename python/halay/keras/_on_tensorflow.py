"""What halay.keras does differently on TensorFlow; _backend.py describes the names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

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
