"""hvd.weighted, which makes a step use the mean over all samples instead of over the ranks.

A weighted loss is a sum over samples, and so are its gradients. Each optimizer adds up the counts
of the backward passes that reach it. The total travels with the rank's intent, and the sum of the
gradients is divided by the total of all ranks.
"""

from __future__ import annotations

import math
import weakref
from functools import partial
from typing import Any, Callable, NoReturn, SupportsFloat

import torch
from torch import Tensor
from torch.autograd import Variable

from halay.torch import _progress
from halay.torch._eager import eagerly
from halay.torch._hooks import registry
from halay.torch._intents import Flag, Intent, all_flags
from halay.torch._tensor_lists import remove_hooks, tensors_among


class SampleWeight:
    """Describes the backward passes whose gradients an optimizer holds on this rank."""

    def __init__(self) -> None:
        self.total, self.flags = 0.0, 0
        self.zeroed: set[int] = set()  # the ids of the gradients zeroed since the latest pass

    def note_pass(self) -> None:
        self.zeroed.clear()
        if weighted_pass := _WeightedPass.current():
            weighted_pass.reached.add(self)
        else:
            self.flags |= Flag.HAS_UNWEIGHTED_PASS
            self.flags |= Flag.LACKS_SAMPLE_WEIGHT * _progress.batch.is_from_unequal_shares

    def forget_if_dropped(self, params: list[Tensor]) -> None:
        """The program may drop gradients without the optimizer, as with model.zero_grad()."""
        if all(param.grad is None or id(param.grad) in self.zeroed for param in params):
            self.total, self.flags = 0.0, 0


class _WeightedPass:
    """Autograd calls this as the pass ends, and frees it without a call if the pass fails."""

    current: Callable[[], _WeightedPass | None] = lambda: None

    def __init__(self, count: float) -> None:
        self.count = count
        self.reached: set[SampleWeight] = set()
        # A mean over no samples may have NaN as its gradient. The pass still runs, since the model
        # may have collectives in it.
        params = {} if count else {id(p): p for one in registry[:] for p in one.params}
        hooks = [p.register_hook(torch.zeros_like) for p in params.values() if p.requires_grad]
        self._remove_hooks = weakref.finalize(self, remove_hooks, hooks)

    def __call__(self) -> None:
        _WeightedPass.current = lambda: None
        self._remove_hooks()
        for weight in self.reached:
            weight.total += self.count


def _begin_pass(count: float, _: Tensor) -> None:
    if _WeightedPass.current():
        _refuse_further_terms()
    for gradients in registry[:]:
        gradients.sample_weight.forget_if_dropped(gradients.params)
    weighted_pass = _WeightedPass(count)
    _WeightedPass.current = weakref.ref(weighted_pass)
    Variable._execution_engine.queue_callback(weighted_pass)


def _refuse_further_terms(*_: object) -> NoReturn:
    raise ValueError(
        "the result of hvd.weighted was combined with another loss, which the step would also "
        "divide by the count. Add up a micro-batch's terms first, and give hvd.weighted their sum"
    )


class _WeightedLoss(Tensor):
    """The result of hvd.weighted, which refuses a backward pass through a sum with another loss."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_on_loss(func, args, kwargs or {})


@eagerly
def _call_on_loss(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    operands = list(tensors_among([args, *kwargs.values()]))
    losses = [one for one in operands if type(one) is _WeightedLoss]
    # The losses are plain tensors during the call. no_dispatch() would not do, since within
    # backward() it would also keep lazy gradients from seeing what the program's hooks do.
    for loss in losses:
        loss.__class__ = Tensor  # type: ignore[assignment]
    try:
        has_further_terms = sum(one.requires_grad for one in operands) > 1
        result = func(*args, **kwargs)
        if type(result) is Tensor and result.grad_fn:
            losses.append(result)  # type: ignore[arg-type]
            if has_further_terms:
                result.register_hook(_refuse_further_terms)
        return result
    finally:
        for loss in losses:
            loss.__class__ = _WeightedLoss


@eagerly
def weighted(loss: Tensor, count: SupportsFloat) -> Tensor:
    """Returns `loss * count` to call backward() on, given the mean loss over `count` samples.

    The next step then uses the mean over the samples of all ranks and micro-batches. With a count
    of 0, the gradients are zero, even if the loss is NaN.
    """
    number = float(count)
    if not 0 <= number < math.inf:
        raise ValueError(f"the count is {number:g}, but must be finite and not negative")
    for gradients in registry[:]:
        gradients.start_reducing()
    # A float16 loss could overflow.
    total = loss.to(torch.promote_types(loss.dtype, torch.float32)) * number
    if not number:
        total = total.nan_to_num().requires_grad_()
    if total.requires_grad:
        total.register_hook(partial(_begin_pass, number))
        total.__class__ = _WeightedLoss
    return total


def total_of_all_ranks(intents: list[Intent]) -> float:
    """Returns 0 if no rank has a weighted loss. All ranks get the same result or error."""
    flags, total = all_flags(intents), math.fsum(one.sample_weight for one in intents)
    if flags & Flag.SKIPS_BATCH:
        return total
    if total and flags & Flag.HAS_UNWEIGHTED_PASS:
        rank = next(i for i, one in enumerate(intents) if one.flags & Flag.HAS_UNWEIGHTED_PASS)
        raise ValueError(
            f"rank {rank} ran a backward pass without hvd.weighted, but another pass of this step "
            "used it; use it for all of a step's passes or for none"
        )
    if flags & Flag.LACKS_SAMPLE_WEIGHT:
        raise ValueError(
            f"the sampler has batches that do not divide evenly among {len(intents)} ranks, so a "
            "mean over the ranks would weight their samples unequally; call "
            "hvd.weighted(loss, count).backward(), or use drop_last and a batch size that divides"
        )
    return total
