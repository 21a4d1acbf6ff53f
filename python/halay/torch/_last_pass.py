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
from halay.torch._lazy import no_dispatch
from halay.torch._tensor_lists import may_have_aliases


def _can_travel(param: Tensor) -> bool:
    """A write through an alias, such as a flat buffer, may leave the gradient's version as it is.

    A gradient of version 0 is new, and its only alias is autograd's. A pass that is being captured
    in a CUDA graph has computed nothing yet.
    """
    grad = param.grad
    with no_dispatch():
        if grad is not None and not grad.is_sparse and grad._version and may_have_aliases(grad):
            return False
    return not (param.is_cuda and torch.cuda.is_current_stream_capturing())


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
        if self.on_ready and _can_travel(param):
            self.on_ready(param)

    def is_unused(self, param: Tensor) -> bool:
        """Whether the parameter is frozen, or has had no gradient in any batch so far."""
        return not param.requires_grad or (bool(self._expected) and id(param) not in self._expected)

    def on_zero_grad(self) -> None:
        """A given count restarts. A guessed one goes on, since a GAN drops a pass in every step."""
        if self.passes_per_step:
            self._passes.clear()

    def end_batch(self) -> None:
        """Call this once the gradients are reduced."""
        passes, earlier = self._passes, self._earlier
        if passes:
            # The larger of two counts is expected, since a late guess costs less than an early one.
            self._expected.update((key, max(n, earlier.get(key, 0))) for key, n in passes.items())
            self._passes, self._earlier = {}, passes
