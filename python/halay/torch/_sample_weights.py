"""hvd.weighted, which makes a step use the mean over all samples instead of over the ranks.

A weighted loss is a sum over samples, and so are its gradients. Each optimizer adds up the counts
of the backward passes that reach it. The total travels with the rank's intent, and the sum of the
gradients is divided by the total of all ranks.
"""

from __future__ import annotations

import math
import weakref
from functools import partial
from typing import Callable, SupportsFloat

import torch
from torch import Tensor
from torch.autograd import Variable

from halay.torch._eager import eagerly
from halay.torch._hooks import registry
from halay.torch._intents import Flag, Intent, all_flags


class SampleWeight:
    """Describes the backward passes whose gradients an optimizer holds on this rank."""

    # A sampler sets this while the program works on one of its batches.
    are_shares_unequal = False

    def __init__(self) -> None:
        self.total, self.flags = 0.0, 0
        self.zeroed: set[int] = set()  # the ids of the gradients zeroed since the latest pass

    def note_pass(self) -> None:
        self.zeroed.clear()
        if weighted_pass := _WeightedPass.current():
            weighted_pass.reached.add(self)
        else:
            self.flags |= Flag.HAS_UNWEIGHTED_PASS
            self.flags |= Flag.LACKS_SAMPLE_WEIGHT * self.are_shares_unequal

    def forget_if_dropped(self, params: list[Tensor]) -> None:
        """The program may drop gradients without the optimizer, as with model.zero_grad()."""
        if all(param.grad is None or id(param.grad) in self.zeroed for param in params):
            self.total, self.flags = 0.0, 0


class _WeightedPass:
    """Autograd calls this as the pass ends, and frees it without a call if the pass fails."""

    current: Callable[[], _WeightedPass | None] = lambda: None

    def __init__(self) -> None:
        self.count = 0.0
        self.reached: set[SampleWeight] = set()

    def __call__(self) -> None:
        _WeightedPass.current = lambda: None
        for weight in self.reached:
            weight.total += self.count


def _begin_pass(count: float, _: Tensor) -> None:
    """One pass may have several weighted losses, whose counts add up."""
    weighted_pass = _WeightedPass.current()
    if not weighted_pass:
        for gradients in registry[:]:
            gradients.sample_weight.forget_if_dropped(gradients.params)
        weighted_pass = _WeightedPass()
        _WeightedPass.current = weakref.ref(weighted_pass)
        Variable._execution_engine.queue_callback(weighted_pass)
    weighted_pass.count += count


@eagerly
def weighted(loss: Tensor, count: SupportsFloat) -> Tensor:
    """Returns the loss to call backward() on, given its mean over `count` samples or tokens.

    The next step then uses the mean over the samples of all ranks and micro-batches. With a count
    of 0, the result has no gradients, even if the loss is NaN.
    """
    number = float(count)
    if not 0 <= number < math.inf:
        raise ValueError(f"the count is {number:g}, but must be finite and not negative")
    for gradients in registry[:]:
        gradients.start_reducing()
    if number == 0:
        return torch.zeros((), device=loss.device, requires_grad=True)
    # A float16 loss could overflow.
    total = loss.to(torch.promote_types(loss.dtype, torch.float32)) * number
    if total.requires_grad:
        total.register_hook(partial(_begin_pass, number))
    return total


def total_of_all_ranks(intents: list[Intent]) -> float:
    """Returns 0 if no rank has a weighted loss. All ranks get the same result or error."""
    flags, total = all_flags(intents), math.fsum(one.sample_weight for one in intents)
    if flags & Flag.SKIPS_BATCH:
        return total
    if total and flags & Flag.HAS_UNWEIGHTED_PASS:
        rank = next(i for i, one in enumerate(intents) if one.flags & Flag.HAS_UNWEIGHTED_PASS)
        raise ValueError(
            f"a backward pass on rank {rank} had no hvd.weighted, but another of this step had; "
            "use it for all of a step's losses or for none"
        )
    if flags & Flag.LACKS_SAMPLE_WEIGHT:
        raise ValueError(
            f"the sampler has batches that do not divide evenly among {len(intents)} ranks, so a "
            "mean over the ranks would weight their samples unequally; call "
            "hvd.weighted(loss, count).backward(), or use drop_last and a batch size that divides"
        )
    return total
