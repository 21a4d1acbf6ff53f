"""Tensors whose values are computed when the program first reads them.

A tensor becomes lazy by an assignment to its __class__, which makes PyTorch pass every call on it
to __torch_function__. The tensor stays the same object, and turns back into a plain one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor

from halay.torch import _callers
from halay.torch._eager import eagerly
from halay.torch._tensor_lists import increment_versions, tensors_among

# Inside this context, lazy tensors act as plain ones.
no_dispatch = torch._C.DisableTorchFunctionSubclass
# The number of the backward pass that this thread is in, or -1.
current_pass = torch._C._current_graph_task_id

_PROPERTIES = "shape ndim dtype device layout is_cpu is_cuda is_meta is_sparse is_leaf grad_fn"
_METHODS = "size dim numel nelement element_size stride is_floating_point requires_grad_ detach_"
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in [*_PROPERTIES.split(), "requires_grad"]),
    *(getattr(Tensor, name) for name in [*_METHODS.split(), "__hash__", "__len__"]),
    torch.zeros_like,
    torch.empty_like,
}
_ZEROING = {Tensor.zero_, torch.zero_, torch._foreach_zero_}
_ALIASING = {Tensor.data.__get__, Tensor.detach, torch.detach}  # type: ignore[attr-defined]
# These let the program change a tensor without changing its version.
_UNVERSIONED = {Tensor.data.__get__, Tensor.data.__set__, Tensor.numpy, Tensor.data_ptr}  # type: ignore[attr-defined]


class Lazy(Tensor):
    def compute(self) -> None:
        """Gives this tensor its values."""
        raise NotImplementedError

    def on_zeroing(self) -> None:
        """Runs before the program zeroes this tensor, which needs none of its values."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(func, args, kwargs or {})


class _Alias(Lazy):
    """The .data or .detach() of a lazy tensor, which the program may take only to zero it."""

    source: Tensor

    def compute(self) -> None:
        if isinstance(self.source, Lazy):
            self.source.compute()
        self.__class__ = Tensor  # type: ignore[assignment]
        self.data = vars(self).pop("source").data

    def on_zeroing(self) -> None:
        increment_versions([self.source])
        if isinstance(self.source, Lazy):
            self.source.on_zeroing()


def _lazy_among(arguments: Iterable[Any]) -> Iterator[Lazy]:
    """A tensor is tested only in its turn, since computing one may compute the others."""
    for tensor in tensors_among(arguments):
        if type(tensor) is not Tensor and isinstance(tensor, Lazy):
            yield tensor


@eagerly
def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with no_dispatch():
        # A hook in the backward pass sees this rank's own gradient, as it does under DDP.
        if func in _NEED_NO_VALUES or current_pass() != -1:
            if func in _UNVERSIONED:
                increment_versions(args[:1])  # The gradient may have begun to travel.
            return func(*args, **kwargs)
        if _callers.is_in_module_to():
            return func(*args, **kwargs)
        if func in _ALIASING:
            alias = func(*args, **kwargs)
            alias.__class__, alias.source = _Alias, args[0]
            return alias
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            # A fused step finds infinities in its own shard, and then sets GradScaler's flag.
            flags = _callers.overflow_flags()
            if flags is not None:
                return flags.append(args[1])
        for tensor in _lazy_among([args, *kwargs.values()]):
            tensor.on_zeroing() if func in _ZEROING else tensor.compute()
        return func(*args, **kwargs)
