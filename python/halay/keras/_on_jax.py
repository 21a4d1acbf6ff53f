"""What halay.keras does differently on JAX; _backend.py describes the names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from halay._core import world
from halay.jax import broadcast_parameters
from halay.jax._gradients import Reducer as Reducer


def broadcast_variables(variables: Iterable[Any], root_rank: int) -> None:
    variables = list(variables)
    values = broadcast_parameters([variable.value for variable in variables], root_rank)
    for variable, value in zip(variables, values):
        variable.assign(value)


def call_once_built(model: Any, function: Callable[[], None]) -> None:
    function()


def bind_gpu(variables: Iterable[Any], context: world.Context) -> None:
    """JAX's arrays pass through the host, so the context needs no GPU."""


def intercept_batches(model: Any, function: Callable[..., Any]) -> None:
    if model.steps_per_execution > 1:
        raise ValueError(
            "Halay's learning-rate callbacks and UpdateBatchStateCallback act on every batch, so "
            "on JAX they need steps_per_execution=1"
        )
    train_function = model.train_function

    def take_batch(state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        def train(batches: list[Any]) -> Any:
            nonlocal state
            logs, state = train_function(state, iter(batches))
            return logs

        return function([next(iterator)], train), state

    model.train_function = take_batch
