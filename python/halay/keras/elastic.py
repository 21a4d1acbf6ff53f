"""horovod.keras.elastic's interface. The callbacks may be listed in any order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from halay.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from halay.keras._backend import backend, keras
from halay.keras.callbacks import Logs

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(ObjectState):
    """The model must be built. The optimizer defaults to the one that it was compiled with."""

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **values: Any):
        self.model = model
        self.optimizer: Any = optimizer or getattr(model, "optimizer", None)
        if not model.built or self.optimizer is None:
            raise ValueError("KerasState needs a model that is built, and compiled or an optimizer")
        if not self.optimizer.built:
            self.optimizer.build(model.trainable_variables)
        super().__init__(**values)
        self.save()

    def _variables(self) -> list[Any]:
        if hasattr(self.model, "state_sync"):
            # During an epoch on JAX, the values are kept apart from the variables.
            self.model.state_sync()
        return [*self.model.weights, *self.optimizer.variables]

    def save(self) -> None:
        super().save()
        self._saved_variables = [one.numpy().copy() for one in self._variables()]

    def restore(self) -> None:
        super().restore()
        variables, saved = self._variables(), self._saved_variables
        if len(saved) != len(variables):
            raise ValueError(
                f"the commit has {len(saved)} variables, but now {len(variables)} exist"
            )
        for variable, value in zip(variables, saved):
            variable.assign(value.copy())

    def sync(self) -> None:
        backend.broadcast_variables(self._variables(), 0)
        super().sync()

    def _has_loaded_checkpoint(self) -> bool:
        return bool(self.optimizer.iterations.numpy() > 0)


class _StateCallback(keras.callbacks.Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class CommitStateCallback(_StateCallback):
    """Commits every `batches_per_commit` batches, and after each epoch.

    A commit waits until the next batch or epoch begins, so that it follows the other callbacks.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = batches_per_commit
        self._batches, self._is_due = 0, False

    def _commit_if_due(self, *_: object, **__: object) -> None:
        if self._is_due:
            self._batches, self._is_due = 0, False
            self.state.commit()

    on_train_batch_begin = on_epoch_begin = on_train_end = _commit_if_due

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not getattr(self.model, "_halay_skips_batch", False):
            self._batches += 1
            self._is_due = self._batches >= self.batches_per_commit

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._is_due = True


class UpdateBatchStateCallback(_StateCallback):
    """Counts the epoch's finished batches in state.batch. A resumed epoch skips them."""

    def on_train_begin(self, logs: Logs = None) -> None:
        model = self.model
        self._train_function = model.train_function

        def train_or_skip(batches: list[Any], train: Callable[[list[Any]], Any]) -> Any:
            remaining = batches[max(self.state.batch - self._batch, 0) :]
            self._batch += len(batches)
            model._halay_skips_batch = not remaining
            return train(remaining) if remaining else {}

        backend.intercept_batches(model, train_or_skip)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._batch = batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = max(self.state.batch, self._batch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0

    def on_train_end(self, logs: Logs = None) -> None:
        self.model.train_function, self.model._halay_skips_batch = self._train_function, False


class UpdateEpochStateCallback(_StateCallback):
    """Counts the finished epochs in state.epoch."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
