"""Watches p.grad of the parameters that this rank's backward pass did not use.

Another rank may have used one, so even whether p.grad is None depends on the others. There is no
gradient to make lazy, so the parameter gets a subclass in which `grad` is a property.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, Callable

import torch
from torch import Tensor

from halay.torch import _callers
from halay.torch._eager import eagerly
from halay.torch._lazy import current_pass

_grad: Any = Tensor.grad
# This maps the id of each watched parameter to the function that asks the other ranks about it.
_askers: dict[int, Callable[[], None]] = {}


def is_watched(param: Tensor) -> bool:
    return id(param) in _askers


def watch(param: Tensor, ask: Callable[[], None]) -> None:
    if not hasattr(type(param), "_unwatched_class"):
        param.__class__ = _watched_class(type(param))
    _askers[id(param)] = ask


def unwatch(param: Tensor) -> None:
    _askers.pop(id(param), None)
    param.__class__ = getattr(type(param), "_unwatched_class", type(param))


@eagerly
def _get_grad(param: Tensor) -> Tensor | None:
    if _grad.__get__(param) is None and is_watched(param) and current_pass() == -1:
        caller = sys._getframe(2)
        is_halays = str(caller.f_globals.get("__name__")).startswith("halay.")
        if caller.f_code.co_name == "zero_grad":
            unwatch(param)
        elif not (is_halays or _callers.is_in_module_to() or _callers.overflow_flags() is not None):
            _askers[id(param)]()
    return _grad.__get__(param)  # type: ignore[no-any-return]


def _set_grad(param: Tensor, grad: Tensor | None) -> None:
    unwatch(param)
    param.grad = grad


@cache
def _watched_class(base: type) -> type:
    members = {"grad": property(_get_grad, _set_grad), "_unwatched_class": base}
    if base is Tensor:
        # Without this, the results of operations would have the subclass too.
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(base.__name__, (base,), members)
