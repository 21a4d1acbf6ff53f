"""Marks a fused optimizer's gradients ready, so that the library sums them during the pass."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from halay._core.library import c, check
from halay.torch._bound_params import BoundParam, BoundParams
from halay.torch._last_pass import LastPass
from halay.torch._lazy import no_dispatch


class _Mark(NamedTuple):
    grad: Tensor | None
    version: int
    given: Tensor | None  # keeps the memory that the library reads, whatever becomes of `grad`


class ReadyMarks:
    def __init__(self, bound: BoundParams, last_pass: LastPass) -> None:
        self.bound, self.last_pass = bound, last_pass
        self.by_index: dict[int, _Mark] = {}

    def mark(self, param: Tensor) -> None:
        bound = self.bound.by_id.get(id(param))
        if bound is None or bound.index in self.by_index:
            return
        with no_dispatch():
            self.bound.use_current_stream([bound])
            if not self.by_index:
                self._mark_unused()
            if bound.index not in self.by_index:
                self._mark(bound)

    def _mark_unused(self) -> None:
        """A bucket travels only once all of its tensors are marked."""
        for bound in self.bound.all:
            if bound.param.grad is None and self.last_pass.is_unused(bound.param):
                self._mark(bound)

    def _mark(self, bound: BoundParam) -> None:
        bound.check_unchanged()
        grad, given = bound.param.grad, bound.find_gradient()
        self.by_index[bound.index] = _Mark(
            grad, 0 if grad is None else grad._version, None if given is None else given.detach()
        )
        self.bound.set_gradients(bound.index, [given])
        check(c.halay_param_ready(bound.handle))

    def has_any_changed(self) -> bool:
        params = self.bound.params
        return any(
            params[index].grad is not grad or (grad is not None and grad._version != version)
            for index, (grad, version, _) in self.by_index.items()
        )

    def withdraw(self) -> None:
        """Collective. The next step then reduces all the gradients afresh."""
        check(c.halay_withdraw_gradients(self.bound.handle))
        self.by_index.clear()
