"""The library's learning-rate schedules, as LRSchedulers for any optimizer. Step one each batch."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from halay._core import world
from halay._core.library import c, check, create, encode


class _Schedule(LRScheduler):
    """Multiplies each group's initial rate by a halay_schedule.

    Every subclass also takes:
      warmup_steps     the steps over which the rate rises
      warmup_mode      "shift" starts the schedule after the warm-up, and "mask" keeps its timing
      staircase_steps  holds each rate for this many steps
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        warmup_steps: int = 0,
        warmup_mode: str = "shift",
        staircase_steps: int = 1,
        last_epoch: int = -1,
    ) -> None:
        self.warmup_steps, self.warmup_mode = warmup_steps, warmup_mode
        self.staircase_steps = staircase_steps
        super().__init__(optimizer, last_epoch)

    def _create(self) -> int:
        """A schedule is made for each use, so that the scheduler's state is plain data."""
        raise NotImplementedError

    def _factor(self, step: int) -> float:
        schedule, factor = self._create(), ctypes.c_double()
        try:
            check(
                c.halay_schedule_add_warmup(schedule, encode(self.warmup_mode), self.warmup_steps)
            )
            check(c.halay_schedule_add_staircase(schedule, self.staircase_steps))
            check(c.halay_schedule_rate(schedule, step, ctypes.byref(factor)))
        finally:
            c.halay_schedule_destroy(schedule)
        return factor.value

    def get_lr(self) -> list[Any]:
        factor = self._factor(self.last_epoch)
        return [base * factor for base in self.base_lrs]


class WarmupConstantLR(_Schedule):
    """Keeps the initial rate after the warm-up."""

    def _create(self) -> int:
        return create(c.halay_schedule_constant, 1)


class WarmupCosineLR(_Schedule):
    """Falls along half a cosine, to 0 after `decay_steps`."""

    def __init__(self, optimizer: Optimizer, decay_steps: int, **warmup: Any) -> None:
        self.decay_steps = decay_steps
        super().__init__(optimizer, **warmup)

    def _create(self) -> int:
        return create(c.halay_schedule_cosine, 1, self.decay_steps)


class WarmupPolynomialLR(_Schedule):
    """Falls to `end_factor` times the initial rate after `decay_steps`; by default, linearly."""

    def __init__(
        self,
        optimizer: Optimizer,
        decay_steps: int,
        power: float = 1,
        end_factor: float = 0,
        **warmup: Any,
    ) -> None:
        self.decay_steps, self.power, self.end_factor = decay_steps, power, end_factor
        super().__init__(optimizer, **warmup)

    def _create(self) -> int:
        return create(c.halay_schedule_polynomial, 1, self.end_factor, self.decay_steps, self.power)


class WarmupSteppedLR(_Schedule):
    """Multiplies the initial rate by factors[i] up to and including the step boundaries[i]."""

    def __init__(
        self,
        optimizer: Optimizer,
        boundaries: Sequence[int],
        factors: Sequence[float],
        **warmup: Any,
    ) -> None:
        self.boundaries, self.factors = list(boundaries), list(factors)
        super().__init__(optimizer, **warmup)

    def _create(self) -> int:
        count = len(self.boundaries)
        if len(self.factors) != count + 1:
            raise ValueError(
                f"{count} boundaries need {count + 1} factors, not {len(self.factors)}"
            )
        boundaries = (ctypes.c_int64 * count)(*self.boundaries)
        factors = (ctypes.c_double * (count + 1))(*self.factors)
        return create(c.halay_schedule_stepped, boundaries, count, factors)


class GradualWarmupLR(LRScheduler):
    """Horovod's warm-up, which rises to the initial rate from that rate / `start_divisor`.

    The divisor defaults to the number of ranks. It is saved, so a resume on other ranks keeps it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        start_divisor: float | None = None,
        last_epoch: int = -1,
    ) -> None:
        self.warmup_steps = warmup_steps
        self.start_divisor = world.size() if start_divisor is None else start_divisor
        if warmup_steps < 1 or not self.start_divisor >= 1:
            raise ValueError("warmup_steps and start_divisor must be at least 1")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        progress = min(1, (self.last_epoch + 1) / self.warmup_steps)
        factor = (1 + (self.start_divisor - 1) * progress) / self.start_divisor
        return [base * factor for base in self.base_lrs]
