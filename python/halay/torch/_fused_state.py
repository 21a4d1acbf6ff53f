"""Shows the library's sharded state as Optimizer.state, in the format of PyTorch's optimizers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Callable

import torch
from torch import Tensor

from halay._core.library import c, check, encode
from halay.torch._bound_params import BoundParam, BoundParams, keep_if_rounds_to
from halay.torch._groups import are_same

_STEP, _MASTER = "step", "master_weights"


class ParamState(MutableMapping[str, Any]):
    """One parameter's entry. Reading a state tensor gathers it, so all ranks must read it.

    What the program has read or assigned stays here until the optimizer's next call writes it back.
    Keys that the library does not know, such as a wrapper's, stay for good.
    """

    def __init__(self, bound: BoundParam, fused_state: FusedState) -> None:
        self.bound, self.fused_state = bound, fused_state
        has_master = bound.param_dtype is not torch.float32
        self.slots = bound.slots | ({_MASTER: "master"} if has_master else {})
        self.local: dict[str, Any] = {}

    def count(self) -> int:
        return (
            int(c.halay_param_update_count(self.bound.handle))
            if self.fused_state.bound.is_open()
            else 0
        )

    def _is_stored(self, key: object) -> bool:
        return (key == _STEP or key in self.slots) and self.count() > 0

    def __contains__(self, key: object) -> bool:
        return key in self.local or self._is_stored(key)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*filter(self._is_stored, [_STEP, *self.slots]), *self.local]))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, key: str) -> Any:
        if key not in self.local and self._is_stored(key):
            if key != _STEP:
                self.fused_state.begin_call()
            value = self.read(key)
            self[key] = value if key == _STEP else value.to(self.bound.device)
        return self.local[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.local[key] = value
        self.fused_state.touched[self.bound.index] = self

    def __delitem__(self, key: str) -> None:
        """Without any of its state, the parameter starts afresh."""
        if not self._is_stored(key):
            del self.local[key]
            return
        extras = {k: v for k, v in self.local.items() if k != _STEP and k not in self.slots}
        self.replace(extras)

    def clear(self) -> None:
        self.replace({})

    def __repr__(self) -> str:
        return f"<sharded state with the keys {list(self)}>"

    def replace(self, entry: dict[str, Any]) -> None:
        has_state = any(entry.get(key) is not None for key in self.bound.slots)
        if not has_state and self.count() > 0:
            for key in self.bound.slots:
                self._write(key, torch.zeros(()))
            check(c.halay_param_set_update_count(self.bound.handle, 0))
        # PyTorch's SGD saves no step count. A count of 1 marks its first step as done.
        self.local = {_STEP: 1, **entry} if has_state else dict(entry)

    def write_back(self) -> None:
        local, bound = self.local, self.bound
        _check_shapes(bound.name, bound.param, local, self.slots)
        if any(local.get(key, 0) is None for key in self.bound.slots):
            self.replace({key: local[key] for key in local.keys() - {_STEP, *self.bound.slots}})
        step = self.local.pop(_STEP, None)
        if step is not None and int(step) != self.count():
            check(c.halay_param_set_update_count(bound.handle, int(step)))
        for key in self.slots.keys() & self.local.keys():
            values = self.local.pop(key)
            if key == _MASTER:
                # The program may load the model after the optimizer, and the model's weights win.
                weights = (bound.param.data if bound.holds_master else bound.weights).cpu()
                values = keep_if_rounds_to(values.to("cpu", torch.float32), weights)
            self._write(key, values)

    def read(self, key: str) -> Tensor:
        if key == _STEP:
            return torch.tensor(float(self.count()), device="cpu")
        if key == _MASTER and self.bound.holds_master:
            return self.bound.new_host_tensor().copy_(self.bound.weights)
        values, slot = self.bound.new_host_tensor(), encode(self.slots[key])
        check(c.halay_param_read_state(self.bound.handle, slot, values.data_ptr(), values.numel()))
        return values

    def _write(self, key: str, values: Tensor) -> None:
        if key == _MASTER and self.bound.holds_master:
            self.bound.weights.copy_(values)
            return
        own, slot = self.bound.new_host_tensor().copy_(values.detach()), encode(self.slots[key])
        check(c.halay_param_write_state(self.bound.handle, slot, own.data_ptr(), own.numel()))


class FusedState:
    """Keeps Optimizer.state and the library's state equal."""

    def __init__(self, bound: BoundParams, begin_call: Callable[[], object]) -> None:
        self.bound, self.begin_call = bound, begin_call
        self.entries: list[ParamState] = []
        self.touched: dict[int, ParamState] = {}
        # These are Optimizer.state's values, and len(entries), as of the last populate().
        self._values: list[Any] = []
        self._entry_count = 0

    def write_back(self, state: dict[Any, Any]) -> None:
        """Writes to the library what the program has loaded, edited, replaced or deleted."""
        self.entries += [ParamState(one, self) for one in self.bound.all[len(self.entries) :]]
        if not self._is_populated(state):
            # An entry may have moved to another parameter, so all are copied before any is reset.
            found = ((own, state.get(own.bound.param, {})) for own in self._listed_entries())
            for own, entry in [(own, dict(entry)) for own, entry in found if entry is not own]:
                own.replace(entry)
                if entry:
                    state[own.bound.param] = self.touched[own.bound.index] = own
                else:
                    state.pop(own.bound.param, None)
        for own in list(self.touched.values()):
            own.write_back()
        self.touched.clear()

    def populate(self, state: dict[Any, Any]) -> None:
        """Call this after a step. Other code treats an empty state as a fresh optimizer's."""
        if not self._is_populated(state):
            state.update((own.bound.param, own) for own in self._listed_entries())
            self._values, self._entry_count = list(state.values()), len(self.entries)

    def reset(self, state: dict[Any, Any]) -> None:
        """Call this after the library has loaded its state, to drop what the program had added."""
        state.clear()
        self.touched.clear()
        self.entries = [ParamState(one, self) for one in self.bound.all]
        self._entry_count = -1
        if any(own.count() for own in self.entries):
            self.populate(state)

    def _is_populated(self, state: dict[Any, Any]) -> bool:
        has_all = self._entry_count == len(self.entries)
        return has_all and are_same(list(state.values()), self._values)

    def _listed_entries(self) -> list[ParamState]:
        return [self.entries[bound.index] for bound in self.bound.by_id.values()]

    def gather(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """Returns the state as plain dicts. It is collective once any parameter has state."""
        if any(own.count() > 0 for own in self.entries):
            self.begin_call()
        result = {key: entry for key, entry in state.items() if not isinstance(entry, ParamState)}
        for own in self._listed_entries():
            entry = {key: own.local[key] if key in own.local else own.read(key) for key in own}
            if entry:
                result[own.bound.param] = entry
        return result


def check_entry(name: str, param: Tensor, entry: Mapping[str, Any], slots: dict[str, str]) -> None:
    if not entry.keys() >= slots.keys():
        raise ValueError(f"the state of {name!r} has {list(entry)}, but needs {list(slots)}")
    _check_shapes(name, param, entry, [*slots, _MASTER])


def _check_shapes(name: str, param: Tensor, entry: Mapping[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if entry.get(key) is not None and entry[key].shape != param.shape:
            raise ValueError(
                f"{key!r} of {name!r} has the shape {list(entry[key].shape)}, "
                f"not {list(param.shape)}"
            )


def copy_of_entry(entry: Mapping[str, Any], param: Tensor, slots: dict[str, str]) -> dict[str, Any]:
    """PyTorch's own load would round the state to a 16-bit parameter's type."""

    def copy_of(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        is_the_librarys = key in (_STEP, _MASTER, *slots)
        return value.detach().to("cpu" if is_the_librarys else param.device, copy=True)

    return {key: copy_of(key, value) for key, value in entry.items()}
