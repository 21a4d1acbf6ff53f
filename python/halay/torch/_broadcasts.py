"""broadcast_parameters and broadcast_optimizer_state."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from halay._core import world
from halay._core.collectives import broadcast_options
from halay._core.errors import HorovodInternalError
from halay._core.process_sets import global_process_set
from halay.torch._adapter import DTYPE_CODES
from halay.torch._autograd import collectives
from halay.torch._checksum import checksum
from halay.torch._fused import FusedOptimizer
from halay.torch._groups import update_groups

_COMPRESSED_ROWS = torch.sparse_csr, torch.sparse_bsr
_COMPRESSED_COLUMNS = torch.sparse_csc, torch.sparse_bsc


def _broadcast_in_place(tensors: list[Tensor], root_rank: int, name: str) -> None:
    if tensors:
        collectives.run(broadcast_options(root_rank, True), tensors, name, global_process_set)


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites `params`, a state_dict(), named_parameters() or parameters(), with the root's."""
    if not isinstance(params, Iterable) or isinstance(params, Tensor):
        raise ValueError(f"params must be a dict or a list, not a {type(params).__name__}")
    items = sorted(params.items()) if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(items)]
    layout: list[tuple[Any, str]] = []
    parts: list[Tensor] = []
    for name, value in named:
        # A module's extra state may be a copy, which only load_state_dict can give back to it.
        if isinstance(value, Tensor) and not str(name).endswith("_extra_state"):
            own = writable_parts(value)
            layout.append((name, _describe(value, own)))
            parts += own
        else:
            layout.append((name, f"a {type(value).__name__} with the hash {_hash(value)}"))
    _check_same_model(layout, root_rank)
    # Tied tensors are sent only once.
    unique = {(one.data_ptr(), one.dtype, one.shape, one.stride()): one for one in parts}
    _broadcast_in_place([*unique.values()], root_rank, "broadcast_parameters")
    for part in parts:
        # A fused optimizer notices written weights by their version.
        torch.autograd.graph.increment_version(part)


def writable_parts(tensor: Tensor) -> list[Tensor]:
    """Returns dense views of the tensor's memory, in types that the library can send."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in _COMPRESSED_ROWS:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in _COMPRESSED_COLUMNS:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        parts = [tensor]
    return list(map(_writable_view, parts))


def _writable_view(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():
        # PyTorch refuses to write to an expanded tensor, whose elements share memory.
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    is_float8 = tensor.is_floating_point() and tensor.dtype not in DTYPE_CODES
    return tensor.view(torch.uint8) if is_float8 else tensor


def _describe(tensor: Tensor, parts: list[Tensor]) -> str:
    text = f"{tensor.dtype} {list(tensor.shape)}"
    if tensor.layout is not torch.strided:
        text += f", {tensor.layout} rather than dense"
    if tensor.is_sparse and tensor.is_coalesced():
        text += ", coalesced"
    if parts[-1].shape != tensor.shape:
        text += f", stored as {list(parts[-1].shape)}"
    return text


class _ValuePickler(pickle.Pickler):
    """Gives equal bytes for equal values. A tensor's own pickle holds its address and device."""

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, Tensor):
            return None
        plain = value.dequantize() if value.is_quantized else value.detach()
        return f"{value.dtype} {value.shape} {int(checksum(plain))}"


def _hash(value: object) -> str:
    file = io.BytesIO()
    pickler = _ValuePickler(file)
    pickler.fast = True  # The memo would make the bytes depend on which objects are identical.
    pickler.dump(value)
    return hashlib.sha256(file.getvalue()).hexdigest()[:16]


def _check_same_model(layout: list[tuple[Any, str]], root_rank: int) -> None:
    roots = collectives.broadcast_object(layout, root_rank, "the model's layout")
    differences = (pair for pair in zip_longest(layout, roots) if pair[0] != pair[1])
    first_by_rank = collectives.allgather_object(next(differences, None), "its differences")
    for rank, found in enumerate(first_by_rank):
        if found:
            own, theirs = ("{!r} ({})".format(*item) if item else "nothing" for item in found)
            raise HorovodInternalError(
                f"broadcast_parameters: rank {rank} has {own} where rank {root_rank} has {theirs}. "
                "It can only overwrite tensors in place, so build the same model on all ranks. "
                "For extra state or a sparse tensor of another size, use "
                f"model.load_state_dict(hvd.broadcast_object(model.state_dict(), {root_rank})) "
                "instead"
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
        # A load replaces the groups, but the program may still hold them or their tensors.
        groups = optimizer.param_groups
        optimizer.load_state_dict(state)
        update_groups(groups, optimizer.param_groups)
        optimizer.param_groups[:] = groups
