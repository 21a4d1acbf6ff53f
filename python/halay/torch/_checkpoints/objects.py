"""How each kind of object is saved, checked against a checkpoint, and loaded."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halay.torch._fused import FusedOptimizer
from halay.torch._fused_state import ParamState
from halay.torch._groups import params_of, update_groups
from halay.torch._sampler import Sampler


class SavedObject:
    """Anything with state_dict and load_state_dict."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def save(self) -> Any:
        return self.target.state_dict()

    def check(self, saved: Any) -> None:
        """Raises ValueError if the state does not fit. This runs before anything is loaded."""
        if isinstance(self.target, Sampler):
            self.target._check_state(saved)

    def needs_gpu(self, tensor_name: str) -> bool:
        """Whether load_state_dict may keep this tensor, instead of copying it to the GPU itself."""
        return True

    def load(self, saved: Any) -> None:
        self.target.load_state_dict(saved)


class SavedGenerator(SavedObject):
    """One of the process's global random generators."""

    def __init__(self, get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> None:
        super().__init__(None)
        self._get_state, self._set_state = get_state, set_state

    def save(self) -> Any:
        return self._get_state()

    def load(self, saved: Any) -> None:
        self._set_state(saved)


def generators() -> dict[str, SavedObject]:
    found: dict[str, SavedObject] = {
        "random.python": SavedGenerator(random.getstate, random.setstate),
        "random.torch": SavedGenerator(torch.get_rng_state, torch.set_rng_state),
    }
    if numpy := sys.modules.get("numpy"):
        found["random.numpy"] = SavedGenerator(numpy.random.get_state, numpy.random.set_state)
    if torch.cuda.is_initialized():
        found["random.cuda"] = SavedGenerator(torch.cuda.get_rng_state, torch.cuda.set_rng_state)
    return found


def _check_same_keys(saved: Any, own: Any, where: str = "") -> None:
    for key in saved:
        if key not in own:
            raise ValueError(f"the checkpoint has {key!r}{where}, but this run does not")
    for key in own:
        if key not in saved:
            raise ValueError(f"this run has {key!r}{where}, but the checkpoint does not")


def _check_shape(name: str, saved: Tensor, own: Tensor) -> None:
    if not nn.parameter.is_lazy(own) and saved.shape != own.shape:
        raise ValueError(f"{name!r} was saved as {list(saved.shape)}, not {list(own.shape)}")


class SavedModule(SavedObject):
    def __init__(self, target: nn.Module) -> None:
        # Without its wrapper, a compiled model has the same keys as the plain one.
        super().__init__(getattr(target, "_orig_mod", target))

    def check(self, saved: Any) -> None:
        own = self.target.state_dict()
        _check_same_keys(saved, own)
        for prefix, module in self.target.named_modules():
            tensors = [*module.named_parameters(prefix, recurse=False)]
            # A module with a loader of its own, such as a quantizer, may resize its buffers.
            if type(module)._load_from_state_dict is nn.Module._load_from_state_dict:
                tensors += module.named_buffers(prefix, recurse=False)
            for key, tensor in tensors:
                if key in saved:
                    _check_shape(key, saved[key], tensor)

    def needs_gpu(self, tensor_name: str) -> bool:
        return "_extra_state" in tensor_name


class SavedOptimizer(SavedObject):
    """State is saved under the parameters' names in the modules, so their order may change."""

    def __init__(self, target: Optimizer, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(target)
        self._modules = modules

    def _named_params(self) -> tuple[dict[int, str], dict[str, Tensor]]:
        """Returns each parameter's name by its id, and the parameters that no module saves."""
        names = {
            id(param): name
            for prefix, module in reversed(list(self._modules.items()))
            for name, param in module.named_parameters("" if prefix == "model" else prefix)
        }
        outside = {
            names.setdefault(id(param), f"parameter {j} of group {i}"): param
            for i, group in enumerate(self.target.param_groups)
            for j, param in enumerate(group["params"])
            if id(param) not in names
        }
        return names, outside

    def _kind(self) -> str:
        return type(self.target).__name__

    def needs_gpu(self, tensor_name: str) -> bool:
        return "/param_groups/" in tensor_name

    def _save_state(self, names: dict[int, str]) -> dict[str, Any]:
        """Returns a state_dict whose "state" has names as its keys."""
        saved = self.target.state_dict()
        pairs = zip(params_of(saved["param_groups"]), params_of(self.target.param_groups))
        keys = {index: names[id(param)] for index, param in pairs}
        return {**saved, "state": {keys.get(key, key): one for key, one in saved["state"].items()}}

    def save(self) -> Any:
        names, outside = self._named_params()
        saved = self._save_state(names)
        saved["param_groups"] = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": sorted(names[id(param)] for param in own["params"])}
            for group, own in zip(saved["param_groups"], self.target.param_groups)
        ]
        return {**saved, "kind": self._kind(), "params_outside_modules": outside}

    def check(self, saved: Any) -> None:
        names, outside = self._named_params()
        groups, own_groups = saved["param_groups"], self.target.param_groups
        if saved["kind"] != self._kind():
            raise ValueError(f"it was saved by {saved['kind']}, but is {self._kind()} now")
        if len(groups) != len(own_groups):
            raise ValueError(f"it was saved with {len(groups)} group(s), not {len(own_groups)}")
        for i, (group, own) in enumerate(zip(groups, own_groups)):
            own_names = dict.fromkeys(names[id(param)] for param in own["params"])
            _check_same_keys(dict.fromkeys(group["params"]), own_names, f" in group {i}")
        for name, param in outside.items():
            _check_shape(name, saved["params_outside_modules"][name], param)

    def load(self, saved: Any) -> None:
        names, outside = self._named_params()
        del saved["kind"]
        with torch.no_grad():
            for name, values in saved.pop("params_outside_modules").items():
                outside[name].copy_(values)
        self._load_state(saved, names)

    def _load_state(self, saved: dict[str, Any], names: dict[int, str]) -> None:
        indices: dict[str, int] = {}
        for group, own in zip(saved["param_groups"], self.target.param_groups):
            group["params"] = [
                indices.setdefault(names[id(p)], len(indices)) for p in own["params"]
            ]
        state = {indices.get(key, key): entry for key, entry in saved["state"].items()}
        self.target.load_state_dict({**saved, "state": state})


class SavedFusedOptimizer(SavedOptimizer):
    """The library saves and loads the sharded state. This has only what Python keeps."""

    target: FusedOptimizer

    def __init__(self, target: FusedOptimizer, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(target, modules)
        self.fused_step = target._prepare()
        # These parameters have state in the checkpoint, but are not yet in the library.
        self.frozen_with_state: dict[Any, Any] = {}

    def _kind(self) -> str:
        return f"hvd.optim.{super()._kind()}"

    def _layouts(self, names: dict[int, str]) -> dict[str, str]:
        """The library knows a tensor by its own name, and its elements by their order in memory."""
        return {
            names[key]: f"{one.name!r} with the strides {one.strides}"
            + " and float32 gradients" * one.holds_master
            for key, one in self.fused_step.bound.by_id.items()
        }

    def write_back(self) -> None:
        """The library must have the program's edits before it saves or replaces the state."""
        bound = self.target._prepare().bound
        bound.use_current_stream(bound.all)
        self.fused_step.state.write_back(self.target.state)

    def _save_state(self, names: dict[int, str]) -> dict[str, Any]:
        self.write_back()
        entries = {
            names.get(id(key), key): entry.local if isinstance(entry, ParamState) else entry
            for key, entry in self.target.state.items()
        }
        bound = self.fused_step.bound.by_id
        return {
            "param_groups": self.target.param_groups,
            "state": {name: entry for name, entry in entries.items() if entry},
            "layouts": self._layouts(names),
            "masters": {names[key]: one.weights for key, one in bound.items() if one.holds_master},
        }

    def check(self, saved: Any) -> None:
        super().check(saved)
        names, _ = self._named_params()
        own, layouts = self._layouts(names), saved["layouts"]
        for name in own.keys() & layouts.keys():
            if own[name] != layouts[name]:
                raise ValueError(f"{name!r} was saved as {layouts[name]}, but is {own[name]} now")
        missing = layouts.keys() - own.keys()
        params = params_of(self.target.param_groups)
        self.frozen_with_state = dict.fromkeys(
            param for param in params if names[id(param)] in missing
        )

    def _load_state(self, saved: dict[str, Any], names: dict[int, str]) -> None:
        optimizer, state = self.target, self.fused_step.state
        for group, own in zip(saved["param_groups"], optimizer.param_groups):
            del group["params"]
            # As in load_state_dict, a state without clipping does not turn off the constructor's.
            group["max_grad_norm"] = group["max_grad_norm"] or own["max_grad_norm"]
        update_groups(optimizer.param_groups, saved["param_groups"])
        state.reset(optimizer.state)
        params = {names[id(param)]: param for param in params_of(optimizer.param_groups)}
        for name, entry in saved["state"].items():
            own = {key: _on_device_of(params.get(name), value) for key, value in entry.items()}
            optimizer.state[params.get(name, name)].update(own)
        for name, master in saved["masters"].items():
            self.fused_step.bound.by_id[id(params[name])].weights.copy_(master)


def _on_device_of(param: Tensor | None, value: Any) -> Any:
    return value.to(param.device) if isinstance(value, Tensor) and param is not None else value


def adapt(targets: Mapping[str, Any]) -> dict[str, SavedObject]:
    """Returns the objects in the order of loading. A fused "optimizer" stays sharded."""
    found: dict[str, SavedObject] = {
        name: SavedModule(one) for name, one in targets.items() if isinstance(one, nn.Module)
    }
    modules = {name: one.target for name, one in found.items()}
    for name, one in targets.items():
        if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
            raise TypeError(
                f"hvd.Checkpoints has no option {name!r}, and cannot save it: the "
                f"type {type(one).__name__} lacks state_dict() or load_state_dict()"
            )
        if name == "optimizer" and isinstance(one, FusedOptimizer):
            found[name] = SavedFusedOptimizer(one, modules)
        elif isinstance(one, Optimizer):
            found[name] = SavedOptimizer(one, modules)
        elif name not in found:
            found[name] = SavedObject(one)
    return found
