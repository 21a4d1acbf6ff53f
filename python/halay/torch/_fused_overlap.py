"""Chooses how a fused optimizer's gradients travel during the backward pass.

The library's sums serve only a step, so a program that reads its gradients gets allreduces instead.
The ranks need not choose alike, since a step undoes whatever any rank has started in vain.
"""

from __future__ import annotations

from halay.torch._bound_params import BoundParams
from halay.torch._gradients import Gradients
from halay.torch._intents import Flag
from halay.torch._overlap import EarlyAllreduces
from halay.torch._ready_marks import ReadyMarks


class FusedOverlap:
    def __init__(self, gradients: Gradients, bound: BoundParams) -> None:
        self.gradients = gradients
        self.marks = ReadyMarks(bound, gradients.last_pass)
        self.allreduces = EarlyAllreduces(gradients, None)
        # The flag starts as true, so that a read in the first step makes the second expect one.
        self._was_last_step_read = True

    def prepare(self, was_read: bool | None = None) -> None:
        """Call this at the start, and after each step with whether its gradients were read."""
        # A program that reads only now and then, to log a norm, keeps the faster marks.
        expects_read = was_read and self._was_last_step_read
        if was_read is not None:
            self._was_last_step_read = was_read
        if self.allreduces.prepare():
            self.gradients.last_pass.on_ready = (
                self.allreduces.on_ready if expects_read else self.marks.mark
            )

    def flags(self, has_new_loss_scale: bool) -> int:
        has_marks = bool(self.marks.by_index)
        # The library refuses a new loss scale while gradients are marked ready.
        are_stale = has_marks and (has_new_loss_scale or self.marks.has_any_changed())
        return (
            Flag.HAS_CHANGED_READY_GRADIENTS * are_stale
            | Flag.HAS_STARTED_ALLREDUCES * self.allreduces.has_started()
        )

    def undo_wrong_guesses(self, flags: int) -> None:
        """Collective. `flags` has those of all ranks."""
        if flags & Flag.HAS_STARTED_ALLREDUCES:
            self.allreduces.finish(drops_results=True)
        if flags & Flag.HAS_CHANGED_READY_GRADIENTS:
            self.marks.withdraw()
