"""Runs the library's learning-rate callbacks during Model.fit.

They need a halay_optimizer, so they act on a dummy, whose rate is copied to and from Keras's.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

from halay._core import world
from halay._core.library import c, check, create, last_exception
from halay._core.structs import Loop, Multiplier
from halay.keras._backend import backend, keras

# A context keeps its one dummy, because destroying an optimizer would be a collective call.
_dummy_optimizers: weakref.WeakKeyDictionary[world.Context, int] = weakref.WeakKeyDictionary()


class LrRunner:
    """All learning-rate callbacks of a fit share one runner, so a resumed run finds its rate."""

    def __init__(self, optimizer: Any, steps_per_epoch: int) -> None:
        context = world.current_context()
        if context not in _dummy_optimizers:
            backend.bind_gpu(optimizer.variables, context)
            _dummy_optimizers[context] = create(
                c.halay_optimizer_create, context.handle, b"sgd", None
            )
        self.dummy_optimizer = _dummy_optimizers[context]
        self.handle = create(c.halay_callbacks_create, self.dummy_optimizer)
        weakref.finalize(self, c.halay_callbacks_destroy, self.handle)
        self.optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self.loop = Loop(steps_per_epoch=steps_per_epoch)
        self.callbacks: list[Any] = []
        self.has_begun = False
        self._functions: list[object] = []
        self._errors: list[BaseException] = []
        self._used_lr: float | None = None  # the rate that the latest batch used

    def c_multiplier(self, multiplier: Callable[[float], float]) -> Any:
        errors = self._errors

        def guarded(user: object, epoch: float) -> float:
            try:
                return float(multiplier(epoch))
            except BaseException as error:
                errors.append(error)
                return math.nan

        self._functions.append(Multiplier(guarded))
        return self._functions[-1]

    @property
    def lr(self) -> float:
        return float(self.optimizer.learning_rate)

    def begin_epoch(self, epoch: int) -> None:
        if not self.has_begun:
            self.has_begun = True
            check(c.halay_on_train_begin(self.handle, ctypes.byref(self.loop)))
        self.epoch = epoch
        check(c.halay_on_epoch_begin(self.handle, epoch))

    def begin_batch(self, batch: int) -> None:
        self._set_lr(batch)
        # On JAX the optimizer's variables cannot be read once the step has run.
        self._used_lr = self.lr

    def _set_lr(self, batch: int) -> None:
        before, after = self.lr, ctypes.c_double()
        check(c.halay_optimizer_set(self.dummy_optimizer, b"lr", before))
        status = c.halay_on_batch_begin(self.handle, batch)
        if status:
            raise self._errors.pop() if self._errors else last_exception(status)
        check(c.halay_optimizer_get(self.dummy_optimizer, b"lr", ctypes.byref(after)))
        if after.value == before:
            return
        active = [callback for callback in self.callbacks if callback.is_active_in(self.epoch)]
        # The library checks for an overwritten rate by counting steps, but the dummy takes none.
        is_base = any(math.isclose(before, one.initial_lr, rel_tol=1e-6) for one in active)
        if self._used_lr not in (None, before) and not is_base:
            raise ValueError(
                f"the learning rate was set to {before:g}, but in epoch {self.epoch} "
                f"{type(active[-1]).__name__} would overwrite it before any step; "
                "keep the two to different epochs"
            )
        self.optimizer.learning_rate = after.value
        if (
            active
            and all(callback.momentum_correction for callback in active)
            and before > 0
            and isinstance(self.optimizer, keras.optimizers.SGD)
        ):
            # A compiled step holds the momentum as a constant, so the buffers are scaled instead.
            ratio = self.lr / before
            for buffer in getattr(self.optimizer, "momentums", []):
                if buffer is not None:
                    buffer.assign(buffer * ratio)

    def split_next_execution(self, model: Any, first_batch: int) -> None:
        """Sets each batch's rate, though Keras calls back once in steps_per_execution batches."""
        train_function = model.train_function

        def train_one_by_one(batches: list[Any], train: Callable[[list[Any]], Any]) -> Any:
            model.train_function = train_function
            logs = train(batches[:1])
            for index, batch in enumerate(batches[1:], first_batch + 1):
                self.end_batch()
                self.begin_batch(index)
                logs = train([batch])
            return logs

        backend.intercept_batches(model, train_one_by_one)

    def end_batch(self) -> None:
        check(c.halay_on_batch_end(self.handle, None))

    def end_epoch(self) -> None:
        check(c.halay_on_epoch_end(self.handle, None))
