"""Guesses which backward pass gives a parameter its final gradient, so that it can travel at once.

A guess that is too early sends a gradient twice, and one that is too late hides nothing. Neither
changes a result, so the ranks need not guess alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable

import torch
from torch import Tensor

from halay.torch._eager import eagerly


class LastPass:
    """Passes are counted for each parameter, since one pass may reach only some of them."""

    def __init__(self) -> None:
        self.on_ready: Callable[[Tensor], None] | None = None
        self.passes_per_step: int | None = None  # if the program has given it
        self._is_in_no_sync = False
        # These map a parameter's id to its passes: in this batch, in the one before, and expected.
        self._passes: dict[int, int] = {}
        self._earlier: dict[int, int] = {}
        self._expected: dict[int, int] = {}

    def set_passes_per_step(self, passes: int | None) -> None:
        if passes is not None and passes < 1:
            raise ValueError(f"backward_passes_per_step is {passes}, but must be at least 1")
        self.passes_per_step = passes

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._is_in_no_sync = self._is_in_no_sync, True
        try:
            yield
        finally:
            self._is_in_no_sync = before

    @eagerly
    def count(self, param: Tensor) -> None:
        """Call this whenever a pass has added to the parameter's gradient."""
        key = id(param)
        if self._is_in_no_sync and not self.passes_per_step:
            return
        passes = self._passes[key] = self._passes.get(key, 0) + 1
        if passes != (self.passes_per_step or self._expected.get(key)) or self._is_in_no_sync:
            return
        # A pass that is being captured in a CUDA graph computes nothing yet.
        if self.on_ready and not (param.is_cuda and torch.cuda.is_current_stream_capturing()):
            self.on_ready(param)

    def is_unused(self, param: Tensor) -> bool:
        """Whether the parameter is frozen, or has had no gradient in any batch so far."""
        return not param.requires_grad or (bool(self._expected) and id(param) not in self._expected)

    def on_zero_grad(self) -> None:
        """A guess counts dropped passes too, since a loop such as a GAN's drops one each step."""
        if self.passes_per_step:
            self._passes.clear()

    def end_batch(self) -> None:
        """Call this once the gradients are reduced. A late guess costs less than an early one."""
        passes, earlier = self._passes, self._earlier
        if passes:
            self._expected.update((key, max(n, earlier.get(key, 0))) for key, n in passes.items())
            self._passes, self._earlier = {}, passes
