"""Horovod's Keras callbacks. `device` is ignored."""

from __future__ import annotations

import ctypes
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Optional

import numpy as np

from halay._core import world
from halay._core.library import c, check
from halay._core.metrics import average_metrics
from halay._core.replicas import is_replica_check_on
from halay._core.structs import LrScheduleOptions, LrWarmupOptions
from halay.keras._backend import backend, keras
from halay.keras._lr_runner import LrRunner
from halay.keras._optimizer import is_distributed, unchecked_variables
from halay.numpy import allreduce

Logs = Optional[dict[str, Any]]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the root's weights and optimizer state, before the first batch."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local: list[Any] = []
        for variable in local_variables or []:
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable out of the broadcast, and out of the replica check."""
        self._local.append(var)
        unchecked_variables[id(var)] = var

    def on_train_begin(self, logs: Logs = None) -> None:
        model, self.broadcast_done = self.model, False
        # A program's own step may average the gradients in some other way.
        has_own_step = type(model).train_step is not keras.Model.train_step
        is_averaging = has_own_step or is_distributed(model.optimizer)
        if not is_averaging and world.size() > 1 and is_replica_check_on():
            raise ValueError(
                "the ranks would train apart, because the model's optimizer does not average; wrap "
                "it in hvd.DistributedOptimizer, or load the model with hvd.load_model. If the "
                "ranks are meant to differ, set HALAY_REPLICA_CHECK=off"
            )

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            backend.call_once_built(self.model, self._broadcast)

    def _broadcast(self) -> None:
        optimizer = self.model.optimizer
        # A rank that loaded a checkpoint has optimizer variables; the others must make theirs.
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        local = set(map(id, self._local))
        variables = [*self.model.weights, *optimizer.variables]
        shared = [one for one in variables if id(one) not in local]
        backend.broadcast_variables(shared, self.root_rank)
        self.broadcast_done = True


class MetricAverageCallback(keras.callbacks.Callback):
    """After an epoch, replaces each metric with its mean over the ranks, for later callbacks."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        scalars, arrays = {}, {}
        for name, metric in sorted(logs.items()):
            value = keras.ops.convert_to_numpy(metric) if keras.ops.is_tensor(metric) else metric
            if isinstance(value, np.ndarray) and value.ndim:
                arrays[name] = value
            elif isinstance(value, (numbers.Real, np.ndarray)):
                scalars[name] = value
        logs.update(average_metrics(scalars))
        for name, value in arrays.items():
            logs[name] = allreduce(value, name=f"metric {name}")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """On rank 0, saves the model whenever `monitor` improves. List it after MetricAverageCallback.

    As in Horovod, `filepath` may also be assigned afterwards.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: Any = None,
        initial_value_threshold: float | None = None,
    ) -> None:
        # Keras's constructor insists on a path with the right ending.
        path = filepath or (".weights.h5" if save_weights_only else ".keras")
        options = save_weights_only, mode, save_freq, initial_value_threshold
        super().__init__(path, monitor, verbose, True, *options)
        if not filepath:
            self.filepath = ""

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self.filepath:
            raise ValueError("BestModelCheckpoint needs a filepath, as in filepath='best.keras'")
        self.filepath = str(self.filepath)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if world.rank() == 0:
            super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if world.rank() == 0:
            super().on_epoch_end(epoch, logs)


class _LrCallback(keras.callbacks.Callback):
    # The runner of the fit that is starting. Keras calls on_train_begin on one callback after
    # another, and this is how the later ones find the runner that the first has made.
    _latest: LrRunner | None = None

    def __init__(
        self,
        initial_lr: float,
        start_epoch: int,
        end_epoch: float | None,
        momentum_correction: bool,
        steps_per_epoch: int | None,
    ) -> None:
        super().__init__()
        if initial_lr is None or not initial_lr > 0:
            raise ValueError(f"initial_lr must be above 0, not {initial_lr}")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch

    def is_active_in(self, epoch: int) -> bool:
        return self.start_epoch <= epoch < (math.inf if self.end_epoch is None else self.end_epoch)

    def _add_to(self, runner: LrRunner) -> None:
        raise NotImplementedError

    def on_train_begin(self, logs: Logs = None) -> None:
        runner = _LrCallback._latest
        if not runner or self in runner.callbacks or runner.callbacks[0].model is not self.model:
            runner = LrRunner(self.model.optimizer, self.params.get("steps") or 0)
        self._add_to(runner)
        runner.callbacks.append(self)
        self._runner = _LrCallback._latest = runner
        self._drives_runner = len(runner.callbacks) == 1

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        _LrCallback._latest = None
        if self._drives_runner:
            self._runner.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._drives_runner:
            # On JAX, reading self.model copies the step's state back into the variables.
            model = self.model
            self._runner.begin_batch(batch)
            if model.steps_per_execution > 1:
                self._runner.split_next_execution(model, batch)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._drives_runner:
            self._runner.end_batch()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._drives_runner:
            self._runner.end_epoch()
        if logs is not None:
            logs["lr"] = self._runner.lr


class LearningRateScheduleCallback(_LrCallback):
    """From start_epoch until end_epoch, the rate is initial_lr * multiplier(epoch).

    With staircase=False the epoch is fractional, so the rate changes at every batch. If
    `multiplier` is a number, it is raised to the power of the epochs since start_epoch.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__(initial_lr, start_epoch, end_epoch, momentum_correction, steps_per_epoch)
        self.multiplier, self.staircase = multiplier, staircase

    def _factor(self, epoch: float) -> float:
        if callable(self.multiplier):
            return self.multiplier(int(epoch) if self.staircase else epoch)
        return float(self.multiplier ** (epoch - self.start_epoch))

    def _add_to(self, runner: LrRunner) -> None:
        if not self.is_active_in(self.start_epoch):
            return
        options = LrScheduleOptions(
            multiplier=runner.c_multiplier(self._factor),
            initial_lr=self.initial_lr,
            start_epoch=math.ceil(self.start_epoch),
            end_epoch=math.ceil(self.end_epoch or 0),
            every_batch=not self.staircase,
            steps_per_epoch=self.steps_per_epoch or 0,
        )
        check(c.halay_callbacks_add_lr_schedule(runner.handle, ctypes.byref(options)))


class LearningRateWarmupCallback(_LrCallback):
    """Raises the rate linearly from initial_lr / size() to initial_lr."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(initial_lr, 0, warmup_epochs, momentum_correction, steps_per_epoch)
        self.warmup_epochs, self.verbose = warmup_epochs, verbose

    def _add_to(self, runner: LrRunner) -> None:
        options = LrWarmupOptions(
            initial_lr=self.initial_lr,
            verbose=self.verbose > 0,
            steps_per_epoch=self.steps_per_epoch or 0,
        )
        epochs = self.warmup_epochs
        check(c.halay_callbacks_add_lr_warmup(runner.handle, epochs, ctypes.byref(options)))
