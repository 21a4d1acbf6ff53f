"""The autograd hooks on an optimizer's parameters, which make gradients lazy as a pass ends."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd import Variable
from torch.optim import Optimizer
from torch.utils import _foreach_utils
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from halay.torch import _unused
from halay.torch._eager import eagerly
from halay.torch._groups import are_same, params_of
from halay.torch._last_pass import LastPass
from halay.torch._lazy import Lazy, current_pass

# PyTorch uses its multi-tensor kernels only on the types in this list.
_FOREACH_TYPES: list[type] = getattr(_foreach_utils, "_foreach_supported_types", [])

# This has the Gradients of every live optimizer. If several share a parameter, the one that was
# made or used last owns its gradient, and comes last here.
registry: list[Any] = []


class _Unreduced(Lazy):
    """This rank's local gradient. Each optimizer has a subclass, which names its owner."""

    owner: Hooks

    def compute(self) -> None:
        self.owner.read(self)

    def on_zeroing(self) -> None:
        self.owner.on_zeroing(self)


class Hooks:
    """None of this waits for another rank. A subclass says what happens to the gradients."""

    def __init__(self, optimizer: Optimizer, is_reducing: bool) -> None:
        self.optimizer = weakref.ref(optimizer)
        # A lone rank needs no hooks, until a weighted loss leaves it gradients to divide.
        self.is_reducing = is_reducing
        self.names = WeakIdKeyDictionary()
        self.edit_count = 0  # how often the parameters in param_groups have changed
        self.listed: list[Tensor] = []  # as in param_groups
        self.params: list[Tensor] = []  # each once, by name, since ranks may list them differently
        self.owned: list[Tensor] = []

        self.last_pass = LastPass()

        self._unreduced = type("Unreduced", (_Unreduced,), {"owner": self})
        self._watched: dict[int, Tensor] = {}
        self._is_in_pass = False
        self._pass_id = -1
        self._seen: set[int] = set()  # the ids of the parameters that this pass has reached
        self._handles: dict[int, RemovableHandle] = {}
        registry.append(self)
        _FOREACH_TYPES.append(self._unreduced)
        self.close = weakref.finalize(optimizer, self._close)
        self.close.atexit = False

    def on_new_pass(self, param: Tensor) -> None:
        """Runs when a backward pass has given its first gradient, to this parameter."""
        raise NotImplementedError

    def on_pass_without(self, reached: Hooks) -> None:
        """Runs after a backward pass that reached another optimizer's parameters, but not these."""
        raise NotImplementedError

    def read(self, grad: Tensor) -> None:
        raise NotImplementedError

    def test_for_none(self) -> None:
        raise NotImplementedError

    def on_zeroing(self, grad: Tensor) -> None:
        raise NotImplementedError

    # ---- Parameters.

    def name_of(self, param: Tensor) -> str:
        if param not in self.names:
            for i, group in enumerate(self._groups()):
                for j, other in enumerate(group["params"]):
                    self.names.setdefault(other, f"parameter {j} of group {i}")
        return str(self.names[param])

    def _groups(self) -> list[dict[str, Any]]:
        return getattr(self.optimizer(), "param_groups", [])

    def refresh_params(self) -> None:
        """The program may edit param_groups at any time."""
        listed = params_of(self._groups())
        if not are_same(listed, self.listed):
            self._set_params(listed)

    def take_ownership(self) -> None:
        """The optimizer that is about to be used takes over the parameters that it shares."""
        self.refresh_params()
        if len(self.owned) < len(self.params):
            registry.remove(self)
            registry.append(self)
            _assign_owners()

    def _set_params(self, listed: list[Tensor]) -> None:
        unique = {id(param): param for param in listed}
        for key in self._handles.keys() - unique.keys():
            self._handles.pop(key).remove()
        for key, param in unique.items():
            if self.is_reducing and key not in self._handles:
                self._add_hook(param)
        self.listed, self.params = listed, sorted(unique.values(), key=self.name_of)
        self.edit_count += 1
        _assign_owners()

    def _add_hook(self, param: Tensor) -> None:
        """A frozen parameter gets a hook too, because it may be unfrozen later."""
        if not (param.is_floating_point() or param.is_complex()) or param.is_inference():
            return
        is_trained = param.requires_grad
        param.requires_grad_()
        self._handles[id(param)] = param.register_post_accumulate_grad_hook(self._on_gradient)
        param.requires_grad_(is_trained)

    def _close(self) -> None:
        _FOREACH_TYPES.remove(self._unreduced)
        self.unwatch()
        self.optimizer, self.last_pass.on_ready = lambda: None, None  # type: ignore[assignment]
        self._set_params([])
        registry.remove(self)

    # ---- The backward pass.

    def _on_gradient(self, param: Tensor) -> None:
        if not self._is_in_pass:
            self._on_first_gradient(param)
        # The gradient is in cache now, so this is several times faster than in make_lazy.
        grad = param.grad
        if type(grad) is Tensor:
            grad.__class__ = self._unreduced
        self._seen.add(id(param))
        if self.last_pass.on_ready and len(self.owned) == len(self.params):
            self.last_pass.count(param)

    @eagerly
    def _on_first_gradient(self, param: Tensor) -> None:
        self.on_new_pass(param)
        self._seen.clear()
        self._pass_id = current_pass()
        self._is_in_pass, callback = True, partial(self._end_pass)
        Variable._execution_engine.queue_callback(callback)
        # A pass that fails never runs its callbacks, but it does drop them.
        self._callback_ref = weakref.ref(callback, lambda _: setattr(self, "_is_in_pass", False))

    def _end_pass(self) -> None:
        self._is_in_pass = False
        listed = sum(len(group["params"]) for group in self._groups())
        is_every_gradient_lazy = len(self._seen) == len(self.owned) == listed
        self.unwatch() if is_every_gradient_lazy else self.make_lazy()
        for other in registry[:]:
            if other._pass_id != self._pass_id:
                other.on_pass_without(self)

    def make_lazy(self) -> None:
        self.refresh_params()
        self.unwatch()
        for param in self.owned:
            grad = param.grad
            if grad is not None:
                self.make_one_lazy(grad)
            elif param.requires_grad:
                self._watched[id(param)] = param
                _unused.watch(param, self.test_for_none)

    def make_one_lazy(self, grad: Tensor) -> None:
        if type(grad) is Tensor or isinstance(grad, _Unreduced):
            grad.__class__ = self._unreduced

    def unwatch(self) -> None:
        while self._watched:
            _unused.unwatch(self._watched.popitem()[1])


def _assign_owners() -> None:
    taken: set[int] = set()
    for hooks in registry[::-1]:
        hooks.owned = [param for param in hooks.params if id(param) not in taken]
        taken.update(map(id, hooks.params))
