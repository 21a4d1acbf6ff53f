"""Operations on all of a model's tensors. map() runs their loops faster than Python code would."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

gradient_of, version_of = attrgetter("grad"), attrgetter("_version")
_bytes_of, dtype_of = attrgetter("nbytes"), attrgetter("dtype")


def sizes_if_contiguous(grads: list[Any]) -> list[int] | None:
    """Returns the gradients' sizes in bytes, or None if any is missing, sparse or strided."""
    if type(None) in set(map(type, grads)) or not all(map(Tensor.is_contiguous, grads)):
        return None
    return list(map(_bytes_of, grads))


def _can_increment_lists() -> bool:
    try:
        torch.autograd.graph.increment_version([])
    except (TypeError, RuntimeError):
        return False
    return True


_CAN_INCREMENT_LISTS = _can_increment_lists()


def increment_versions(tensors: list[Tensor]) -> None:
    """Tells autograd that the library writes to these tensors."""
    for argument in [tensors] if _CAN_INCREMENT_LISTS else tensors:
        torch.autograd.graph.increment_version(argument)


def is_memory_shared(tensor: Tensor) -> bool:
    """Whether another tensor uses this one's storage."""
    storage = tensor.untyped_storage()
    # The tensor and `storage` are two users.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def may_have_aliases(tensor: Tensor) -> bool:
    """PyTorch cannot resize memory that belongs to NumPy or is shared with another process."""
    return is_memory_shared(tensor) or not tensor.untyped_storage().resizable()


def tensors_among(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, (list, tuple)):
            yield from tensors_among(argument)
        elif isinstance(argument, Tensor):
            yield argument


def remove_hooks(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
