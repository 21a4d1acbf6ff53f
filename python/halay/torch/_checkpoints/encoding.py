"""Turns a state_dict into JSON and named tensors, and back. Unlike unpickling, that runs no code.

Lists, strings, numbers, booleans and None are JSON's own. Any other value is {KIND: CONTENTS}.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from importlib import import_module
from typing import Any, Callable

import torch
from torch import Tensor

from halay.torch._adapter import DTYPE_CODES
from halay.torch._autograd import collectives

MAX_DEPTH = 100
_MAX_DIMS = 16
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
# These are the values that are saved by name, such as a defaultdict's factory.
_CONSTANTS: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_CONSTANTS.update((str(one), one) for one in vars(torch).values() if type(one) is torch.dtype)


def to_tensor(data: Any) -> Tensor:
    return collectives.adapter.from_bytes(json.dumps(data).encode())


def from_tensor(text: Tensor) -> Any:
    return json.loads(collectives.adapter.to_bytes(text))


class Encoder:
    """Encodes one object's state. Its tensors are named OBJECT/KEY/KEY, and are not copied."""

    def __init__(self, name: str, state: Any, is_model: bool) -> None:
        self._is_model = is_model
        self._names: dict[object, str] = {}  # so that tied tensors are saved once
        self.weights: set[str] = set()  # the model's own tensors, which keep their plain names
        self.tensors: dict[str, Tensor] = {f"{name}/": torch.empty(0)}
        self.tensors[f"{name}/"] = to_tensor(self._encode(state, [name]))

    def _encode(self, value: Any, path: list[Any]) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")
        if value is None or kind in (bool, int, float, str):
            return value
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"the state of {path[0]!r} has more than {MAX_DEPTH} levels of nesting"
            )
        if isinstance(value, Tensor):
            return self._encode_tensor(value.detach(), path)
        if kind is list:
            return [self._encode(item, [*path, i]) for i, item in enumerate(value)]
        if kind in _MAPPINGS.values():
            pairs = [[self._encode(x, [*path, pair[0]]) for x in pair] for pair in value.items()]
            # A module's state_dict keeps its layers' versions in an attribute.
            versions = self._encode(getattr(value, "_metadata", None), [*path, "_metadata"])
            return {kind.__name__: [pairs, versions]}
        if kind in _SEQUENCES.values():
            return {kind.__name__: self._encode(list(value), path)}
        if kind is defaultdict:
            return {"defaultdict": self._encode([value.default_factory, dict(value)], path)}
        if kind is deque:
            return {"deque": self._encode([list(value), value.maxlen], path)}
        if kind is bytes:
            return {"bytes": self._encode([collectives.adapter.from_bytes(value)], path)}
        if kind is torch.device:
            return {"device": value.type}
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind != "O":
            shape = list(value.shape) if kind is numpy.ndarray else None
            return {"numpy": self._encode([value.tobytes(), value.dtype.str, shape], path)}
        for name, constant in _CONSTANTS.items():
            if value is constant:
                return {"constant": name}
        raise _cannot_save(path, f"a {kind.__name__}")

    def _encode_tensor(self, tensor: Tensor, path: list[Any]) -> Any:
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self._encode(parts, path)}
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_meta or tensor.dim() > _MAX_DIMS:
            raise _cannot_save(path, f"a {type(tensor).__name__} with no plain memory")
        tensor = tensor.resolve_conj().resolve_neg()
        if tensor.dtype not in DTYPE_CODES:
            parts = [
                tensor.flatten().contiguous().view(torch.uint8),
                tensor.dtype,
                list(tensor.shape),
            ]
            return {"view": self._encode(parts, path)}
        identity = tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()
        if identity not in self._names:
            is_weights = self._is_model and len(path) == 2
            name = "/".join(map(str, path[is_weights:]))
            while name in self.tensors:
                name += "'"
            self._names[identity], self.tensors[name] = name, tensor
            if is_weights:
                self.weights.add(name)
        return {"cuda" if tensor.is_cuda else "tensor": self._names[identity]}


def _cannot_save(path: list[Any], what: str) -> TypeError:
    keys = "".join(f"[{key!r}]" for key in path[1:])
    return TypeError(
        f"{path[0]}.state_dict(){keys} is {what}, which a checkpoint cannot hold, since loading "
        "runs no code; use tensors, arrays, numbers, strings and the built-in containers"
    )


def decode(node: Any, tensors: dict[str, Tensor], needs_gpu: Callable[[str], bool]) -> Any:
    """A tensor that was on a GPU goes to the current one, if `needs_gpu` is true of its name."""
    if isinstance(node, list):
        return [decode(item, tensors, needs_gpu) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, contents),) = node.items()
    parts = decode(contents, tensors, needs_gpu)
    if kind in ("tensor", "cuda"):
        goes_back = kind == "cuda" and torch.cuda.is_initialized() and needs_gpu(parts)
        return tensors[parts].cuda() if goes_back else tensors[parts]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](parts)
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(parts[0]))
        if parts[1] is not None:
            mapping._metadata = parts[1]
        return mapping
    return _DECODERS[kind](*parts) if isinstance(parts, list) else _DECODERS[kind](parts)


def _decode_numpy(data: bytes, dtype: str, shape: list[int] | None) -> Any:
    values = import_module("numpy").frombuffer(data, dtype)
    return values[0] if shape is None else values.reshape(shape).copy()


def _decode_sparse(indices: Tensor, values: Tensor, shape: list[int], is_coalesced: bool) -> Tensor:
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return tensor.coalesce() if is_coalesced else tensor


_DECODERS: dict[str, Any] = {
    "defaultdict": defaultdict,
    "deque": deque,
    "bytes": collectives.adapter.to_bytes,
    "device": torch.device,
    "numpy": _decode_numpy,
    "constant": _CONSTANTS.__getitem__,
    "sparse": _decode_sparse,
    "view": lambda data, dtype, shape: data.view(dtype).reshape(shape),
}
