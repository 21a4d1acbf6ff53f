"""Helpers for Optimizer.param_groups."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor


def params_of(groups: list[dict[str, Any]]) -> list[Any]:
    return list(chain.from_iterable(group["params"] for group in groups))


def are_same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def update_groups(groups: list[dict[str, Any]], new_groups: Iterable[dict[str, Any]]) -> None:
    """Writes in place, since the program or a scheduler may hold a group, or a tensor in it."""
    for group, new in zip(groups, new_groups):
        group.update({key: _written_into(group.get(key), value) for key, value in new.items()})


def _written_into(old: Any, new: Any) -> Any:
    if isinstance(old, Tensor) and new is not None:
        old.detach().copy_(torch.as_tensor(new))
        return old
    if type(old) is type(new) is tuple and len(old) == len(new):
        return tuple(map(_written_into, old, new))
    return new
