"""broadcast_parameters and broadcast_optimizer_state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from halay._core import world
from halay._core.collectives import broadcast_options
from halay._core.errors import HorovodInternalError
from halay._core.process_sets import global_process_set
from halay.torch._autograd import collectives
from halay.torch._fused import FusedOptimizer, update_group


def _broadcast_in_place(tensors: list[Tensor], root_rank: int, name: str) -> None:
    if tensors:
        collectives.run(broadcast_options(root_rank, True), tensors, name, global_process_set)


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites `params`, a state_dict(), named_parameters() or parameters(), with the root's."""
    if not isinstance(params, Iterable) or isinstance(params, Tensor):
        raise ValueError(f"params must be a dict or a list, not a {type(params).__name__}")
    items = sorted(params.items()) if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(items)]
    tensors = [(name, value) for name, value in named if isinstance(value, Tensor)]
    _check_same_model([(name, tuple(one.shape), one.dtype) for name, one in tensors], root_rank)
    # Tied tensors are sent only once.
    unique = {(one.data_ptr(), one.shape, one.stride()): one for _, one in tensors}
    _broadcast_in_place([*unique.values()], root_rank, "broadcast_parameters")
    for tensor in unique.values():
        # A fused optimizer notices written weights by their version.
        torch.autograd.graph.increment_version(tensor)


def _check_same_model(layout: list[Any], root_rank: int) -> None:
    roots = collectives.broadcast_object(layout, root_rank, "the model's layout")
    differences = (pair for pair in zip_longest(layout, roots) if pair[0] != pair[1])
    first_by_rank = collectives.allgather_object(next(differences, None), "its differences")
    for rank, found in enumerate(first_by_rank):
        if found:
            own, theirs = (item or "nothing" for item in found)
            raise HorovodInternalError(
                f"broadcast_parameters: rank {rank} has {own} where rank {root_rank} has {theirs}"
            )


class _TensorSpec(NamedTuple):
    """Replaces a tensor in the pickled state; the tensor's data is broadcast separately."""

    shape: torch.Size
    dtype: torch.dtype


def _map_nested(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: _map_nested(item, kind, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_nested(item, kind, change) for item in value)
    return value


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: object = None
) -> None:
    """Gives every rank the root's state and hyperparameters, even a rank with no state yet."""
    if isinstance(optimizer, FusedOptimizer):
        optimizer.broadcast(root_rank)
        return
    is_root = world.rank() == root_rank
    tensors: list[Tensor] = []

    def to_spec(tensor: Tensor) -> Tensor | _TensorSpec:
        if tensor.layout is not torch.strided:
            return tensor.cpu()
        tensors.append(tensor.detach().cpu())
        return _TensorSpec(tensor.shape, tensor.dtype)

    def allocate(spec: _TensorSpec) -> Tensor:
        tensors.append(torch.empty(spec.shape, dtype=spec.dtype, device="cpu"))
        return tensors[-1]

    state = _map_nested(optimizer.state_dict(), Tensor, to_spec) if is_root else None
    state = collectives.broadcast_object(state, root_rank, "the optimizer's layout")
    if not is_root:
        state = _map_nested(state, _TensorSpec, allocate)
    _broadcast_in_place(tensors, root_rank, "optimizer state")
    if not is_root:
        groups = optimizer.param_groups
        optimizer.load_state_dict(state)
        for group, loaded in zip(groups, optimizer.param_groups):
            update_group(group, loaded)
            loaded.update({key: group[key] for key in loaded})
