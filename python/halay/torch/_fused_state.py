"""The library's sharded state, to and from the format of PyTorch's state_dict."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halay._core import world
from halay._core.errors import HorovodInternalError
from halay._core.library import c, check
from halay.torch._resident import Resident

_MASTER = "master_weights"


def gather(residents: Iterable[Resident], slots: dict[str, str]) -> dict[Tensor, dict[str, Tensor]]:
    states = {}
    try:
        for resident in residents:
            count = c.halay_param_update_count(resident.handle)
            if count <= 0:
                continue
            state = {key: resident.read(slot) for key, slot in slots.items()}
            if resident.param.dtype != torch.float32:
                state[_MASTER] = resident.read("master")
            states[resident.param] = {"step": torch.tensor(float(count), device="cpu"), **state}
    except HorovodInternalError as error:
        raise HorovodInternalError(
            f"{error}; the state is sharded, so all {world.size()} ranks must call state_dict()"
        ) from None
    return states


def check_shapes(
    residents: dict[int, Resident], states: dict[int, dict[str, Any]], slots: dict[str, str]
) -> None:
    for identity, resident in residents.items():
        state = states[identity]
        if state and not slots.keys() <= state.keys():
            raise ValueError(
                f"the state of {resident.name!r} has {list(state)}, but needs {list(slots)}"
            )
        for key in (*slots, _MASTER):
            if state.get(key) is not None and state[key].shape != resident.param.shape:
                raise ValueError(
                    f"{key!r} of {resident.name!r} has the shape {list(state[key].shape)}, "
                    f"not {list(resident.param.shape)}"
                )


def install(resident: Resident, state: dict[str, Any], slots: dict[str, str]) -> None:
    """PyTorch's SGD keeps no count, and needs to know only that the first step is past."""
    has_state = any(state.get(key) is not None for key in slots)
    if has_state or c.halay_param_update_count(resident.handle) > 0:
        for key, slot in slots.items():
            resident.write(slot, state.get(key))
    check(
        c.halay_param_set_update_count(
            resident.handle, int(state.get("step", 1)) if has_state else 0
        )
    )
    if state.get(_MASTER) is not None and resident.param.dtype != torch.float32:
        resident.loaded_master = state[_MASTER].to("cpu", torch.float32, copy=True)
