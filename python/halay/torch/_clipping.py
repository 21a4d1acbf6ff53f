"""A fused optimizer's clip_grad_norm_, which leaves the clipping to the step if it can."""

from __future__ import annotations

import weakref
from typing import Callable

from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from halay.torch._gradients import Gradients
from halay.torch._groups import are_same
from halay.torch._lazy import Lazy


class _Norm(Lazy):
    find: Callable[[], object]

    def compute(self) -> None:
        self.find()
        if isinstance(self, Lazy):
            raise RuntimeError("this norm was never computed, since its gradients were dropped")


class PendingClip:
    """If the program reads a gradient or the norm before the step, PyTorch's function clips."""

    def __init__(self, gradients: Gradients, max_norm: float, norm: Tensor) -> None:
        self.gradients, self.max_norm = gradients, max_norm
        gradients.pending_clip = self
        gradients.make_lazy()
        self._grads = [param.grad for param in gradients.params]
        self._norm = weakref.ref(norm)
        self._from_step: Callable[[], float] | None = None
        norm.__class__, norm.find = _Norm, self.find_norm  # type: ignore[attr-defined]

    def apply(self) -> None:
        self._grads = []
        self._set_norm(clip_grad_norm_(self.gradients.params, self.max_norm))

    def has_any_gradient(self) -> bool:
        pairs = zip(self.gradients.params, self._grads)
        return any(grad is not None and param.grad is grad for param, grad in pairs)

    def apply_if_gradients_were_replaced(self) -> None:
        """The norm must cover the gradients as they were, though the step will not use them."""
        params = self.gradients.params
        old, new = self._grads, [param.grad for param in params]
        if are_same(old, new):
            return
        for param, grad in zip(params, old):
            param.grad = grad
        self.gradients.read_all()
        for param, before, after in zip(params, old, new):
            if after is not before:
                param.grad = after

    def take_norm_from(self, get_norm: Callable[[], float]) -> None:
        """The step has clipped. Its norm is fetched later, since that waits for the GPU."""
        self._from_step, self._grads = get_norm, []

    def find_norm(self) -> None:
        if self.gradients.pending_clip is self:
            self.gradients.read_all()
        elif self._from_step and isinstance(self._norm(), Lazy):
            self._set_norm(self._from_step())

    def _set_norm(self, value: Tensor | float) -> None:
        norm = self._norm()
        if norm is not None:
            norm.__class__ = Tensor
            delattr(norm, "find")
            norm.fill_(value)  # Unlike a copy from the host, this does not wait for the GPU.
