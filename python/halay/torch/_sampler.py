"""A batch sampler whose global batches are the same on any number of ranks."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

import torch

from halay._core import world
from halay._core.library import c, check, create
from halay._core.structs import Batch, SamplerOptions
from halay.torch._sample_weights import SampleWeight

T = TypeVar("T")

# The collector may free a sampler on any thread, while a step reads the context's list of them. So
# its handle waits here until the next sampler is made.
_dropped_handles: list[int] = []


class Sampler(torch.utils.data.Sampler[list[int]]):
    """Yields this rank's share of each batch, for a DataLoader's `batch_sampler`.

    Construction is collective. `data` is the data set or its length. An epoch has each sample once,
    with no padding, and the next loop begins the next epoch.
    """

    def __init__(
        self,
        data: Sized | int,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        while _dropped_handles:
            c.halay_sampler_destroy(_dropped_handles.pop())
        self.samples = len(data) if isinstance(data, Sized) else data
        self.global_batch_size, self.shuffle, self.seed = global_batch_size, shuffle, int(seed)
        options = SamplerOptions(in_order=not shuffle, drop_last=drop_last, seed=seed)
        arguments = self.samples, global_batch_size, ctypes.byref(options)
        context = world.context_to_communicate()
        self._handle = create(c.halay_sampler_create, context.handle, *arguments)
        weakref.finalize(self, _dropped_handles.append, self._handle)
        self.epoch = 0
        self.position = (
            0  # how many of the epoch's samples the program has been given, on all ranks
        )
        self._is_resuming = self._has_plain_loader = False
        last = 0 if drop_last else self.samples % global_batch_size
        sizes = [size for size in (min(global_batch_size, self.samples), last) if size]
        self._has_unequal_shares = any(size % world.size() for size in sizes)
        self._has_empty_shares = any(size < world.size() for size in sizes)

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return int(c.halay_sampler_steps_per_epoch(self._handle))

    def set_epoch(self, epoch: int) -> None:
        """Optional. Setting the current epoch again keeps the position, as after a resume."""
        if epoch != self.epoch:
            self.epoch, self.position = epoch, 0

    def __iter__(self) -> Iterator[list[int]]:
        """This serves PyTorch's own DataLoader, which cannot collate an empty share."""
        if self.shuffle and self._has_empty_shares:
            raise ValueError(
                "a batch has fewer samples than there are ranks, so some ranks would miss a step; "
                "use hvd.DataLoader, or drop_last"
            )
        self._has_plain_loader, self.position = True, self.position * self._is_resuming
        self._begin_loop()
        yield from (share for share, _ in self._follow(self._shares()) if share)

    # ---- For hvd.DataLoader.

    def _begin_loop(self) -> None:
        """An evaluation that was cut short starts again, but training goes on to new samples."""
        if not self.shuffle and not self._is_resuming:
            self.position = 0
        self._is_resuming = False

    def _batch_at(self, epoch: int, position: int) -> tuple[list[int], int]:
        """Returns this rank's share, and the size of the global batch, which is 0 at the end."""
        batch = Batch()
        check(c.halay_sampler_seek(self._handle, epoch, position))
        check(c.halay_sampler_next(self._handle, ctypes.byref(batch)))
        # Seeking again keeps halay_step from taking a prefetched batch for its own.
        check(c.halay_sampler_seek(self._handle, epoch, position))
        return batch.samples[: batch.count], batch.global_count

    def _shares(self) -> Iterator[list[int]]:
        """Yields the rest of the epoch, and leaves the position where it is."""
        epoch, position = self.epoch, self.position
        while (batch := self._batch_at(epoch, position))[1]:
            yield batch[0]
            position += batch[1]

    def _follow(self, batches: Iterable[T]) -> Iterator[tuple[T, int]]:
        """Moves the position as the program takes each batch. Adds the share's length to it."""
        try:
            for batch in batches:
                share, size = self._batch_at(self.epoch, self.position)
                self.position += size
                expected = self.epoch, self.position
                if torch.is_grad_enabled():
                    SampleWeight.are_shares_unequal = self._has_unequal_shares
                yield batch, len(share)
                if (self.epoch, self.position) != expected:
                    raise RuntimeError(
                        "the sampler was moved during a loop over its batches, as by a load or by "
                        "another loop; leave this loop, and start a new one"
                    )
        finally:
            SampleWeight.are_shares_unequal = False
        self.epoch, self.position = self.epoch + 1, 0

    # ---- State. The batch size is not saved, so a resumed job may change it.

    def _order(self) -> str:
        return f"{self.samples} samples " + (
            f"with seed {self.seed}" if self.shuffle else "in order"
        )

    def state_dict(self) -> dict[str, Any]:
        if self._has_plain_loader:
            raise RuntimeError(
                "PyTorch's DataLoader reads ahead, so the sampler cannot know which batch was "
                "trained on; use hvd.DataLoader in its place"
            )
        return {"order": self._order(), "epoch": self.epoch, "position": self.position}

    def _check_state(self, state: dict[str, Any]) -> None:
        if state["order"] != self._order():
            raise ValueError(f"it was saved with {state['order']}, but has {self._order()} now")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_state(state)
        check(c.halay_sampler_seek(self._handle, state["epoch"], state["position"]))
        self.epoch, self.position, self._is_resuming = state["epoch"], state["position"], True
