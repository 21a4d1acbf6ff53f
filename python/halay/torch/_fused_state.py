"""Converts the library's sharded state to and from the format of PyTorch's state_dict."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halay._core import world
from halay._core.errors import HorovodInternalError
from halay._core.library import c, check
from halay.torch._bound_param import BoundParam

_MASTER = "master_weights"


def gather(
    bound_params: Iterable[BoundParam], slots: dict[str, str]
) -> dict[Tensor, dict[str, Tensor]]:
    states = {}
    try:
        for bound in bound_params:
            count = c.halay_param_update_count(bound.handle)
            if count <= 0:
                continue
            state = {key: bound.read(slot) for key, slot in slots.items()}
            if bound.param.dtype != torch.float32:
                state[_MASTER] = bound.read("master")
            states[bound.param] = {"step": torch.tensor(float(count), device="cpu"), **state}
    except HorovodInternalError as error:
        raise HorovodInternalError(
            f"{error}; the state is sharded, so all {world.size()} ranks must call state_dict()"
        ) from None
    return states


def check_shapes(
    bound_params: dict[int, BoundParam], states: dict[int, dict[str, Any]], slots: dict[str, str]
) -> None:
    for identity, bound in bound_params.items():
        state = states[identity]
        if state and not slots.keys() <= state.keys():
            raise ValueError(
                f"the state of {bound.name!r} has {list(state)}, but needs {list(slots)}"
            )
        for key in (*slots, _MASTER):
            if state.get(key) is not None and state[key].shape != bound.param.shape:
                raise ValueError(
                    f"{key!r} of {bound.name!r} has the shape {list(state[key].shape)}, "
                    f"not {list(bound.param.shape)}"
                )


def load(bound: BoundParam, state: dict[str, Any], slots: dict[str, str]) -> None:
    """PyTorch's SGD saves no step count. A count of 1 is enough to mark the first step as done."""
    has_state = any(state.get(key) is not None for key in slots)
    if has_state or c.halay_param_update_count(bound.handle) > 0:
        for key, slot in slots.items():
            bound.write(slot, state.get(key))
    count = int(state.get("step", 1)) if has_state else 0
    check(c.halay_param_set_update_count(bound.handle, count))
    if state.get(_MASTER) is not None and bound.param.dtype != torch.float32:
        bound.loaded_master = state[_MASTER].to("cpu", torch.float32, copy=True)
