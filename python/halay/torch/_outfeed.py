"""A queue of records of a fused optimizer's gradients, or of their statistics."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from halay._core.errors import HorovodInternalError
from halay._core.library import c, check, create, encode, encode_list
from halay._core.structs import OutfeedEntry, OutfeedOptions
from halay.torch._bound_params import BoundParam, BoundParams
from halay.torch._eager import eagerly
from halay.torch._lazy import current_pass
from halay.torch._tensor_lists import remove_hooks


class Outfeed:
    """The step makes the records, except in the mode "after_compute".

    Autograd adds up the micro-batches before the library sees them. So in that mode hooks enqueue
    each gradient as a record of its own, and dequeue() joins those of one backward pass.
    """

    def __init__(
        self,
        bound: BoundParams,
        mode: str,
        filters: str | Iterable[str] | None,
        every_steps: int,
        capacity_bytes: int,
    ) -> None:
        if every_steps < 1 or capacity_bytes < 1:
            raise ValueError("an outfeed's every_steps and capacity_bytes must be at least 1")
        self._bound, self._mode, self._every_steps = bound, mode, every_steps
        self._queue = create(c.halay_outfeed_create, bound.context.handle, capacity_bytes)
        self._hooks: list[RemovableHandle] = []
        self._passes: list[int] = []  # the backward pass of each record that a hook has made
        self._remove_hooks = weakref.finalize(self, remove_hooks, self._hooks)
        texts = None if filters is None else encode_list(filters)
        if mode == "after_compute":
            self._add_hooks(None if texts is None else list(texts))
            return
        options = OutfeedOptions(
            mode=encode(mode), filters=texts, filter_count=len(texts or []), every_steps=every_steps
        )
        check(c.halay_optimizer_add_outfeed(bound.handle, self._queue, ctypes.byref(options)))

    def _add_hooks(self, filters: list[Any] | None) -> None:
        for one in self._bound.by_id.values():
            key = encode(f"{one.name}_grad")
            if one.param.requires_grad and (filters is None or any(f in key for f in filters)):
                hook = partial(Outfeed._enqueue, weakref.proxy(self), one, key)
                self._hooks.append(one.param.register_hook(hook))
        if filters and not self._hooks:
            raise ValueError(
                "none of the outfeed's filters is part of any key, such as "
                f"'{self._bound.all[0].name}_grad'; they are plain text"
            )

    @eagerly
    def _enqueue(self, param: BoundParam, key: bytes, grad: Tensor) -> None:
        if not self._bound.is_open():
            return
        if c.halay_optimizer_steps_taken(self._bound.handle) % self._every_steps == 0:
            values = param.new_host_tensor().copy_(grad.detach().to_dense())
            check(c.halay_outfeed_enqueue(self._queue, key, values.data_ptr(), values.numel()))
            self._passes.append(current_pass())

    def dequeue(self) -> list[dict[str, Any]]:
        """Takes out all records, oldest first. A gradient is a float32 tensor on the CPU."""
        if not self._bound.is_open():
            raise HorovodInternalError("this outfeed's optimizer was closed, or Halay shut down")
        count, entry = ctypes.c_size_t(), OutfeedEntry()
        check(c.halay_outfeed_dequeue(self._queue, ctypes.byref(count)))
        numbers, self._passes = self._passes or range(count.value), []
        params = {f"{one.name}_grad": one for one in self._bound.all}
        records: dict[int, dict[str, Any]] = {}
        for record, number in enumerate(numbers):
            for index in range(c.halay_outfeed_entry_count(self._queue, record)):
                check(c.halay_outfeed_read(self._queue, record, index, ctypes.byref(entry)))
                key = entry.key.decode(errors="surrogateescape")
                records.setdefault(number, {})[key] = (
                    entry.values[0]
                    if self._mode == "statistics"
                    else self._copy(entry, params[key])
                )
        return list(records.values())

    def _copy(self, entry: OutfeedEntry, param: BoundParam) -> Tensor:
        values = param.new_host_tensor()
        ctypes.memmove(values.data_ptr(), entry.values, values.nbytes)
        # For `maximize`, the step is given the negated gradient.
        return torch.neg(values) if param.is_negated and self._mode == "before_apply" else values
