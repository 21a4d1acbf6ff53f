"""A batch sampler whose global batches are the same on any number of ranks."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NoReturn, TypeVar

import torch

from halay._core import world
from halay._core.library import c, check, create
from halay._core.structs import Batch, SamplerOptions
from halay.torch import _progress

T = TypeVar("T")

# The collector may free a sampler on any thread, while a step reads the context's list of them. So
# its handle waits here until the next sampler is made.
_dropped_handles: list[int] = []


class Sampler(torch.utils.data.Sampler[list[int]]):
    """Yields this rank's share of each batch, for a DataLoader's `batch_sampler`.

    Construction is collective. `data` is the data set or its length. An epoch has each sample once,
    with no padding, and the next loop begins the next epoch. With a `micro_batch_size`, a share
    consists of whole micro-batches, as hvd.ReproducibleLoader needs.
    """

    def __init__(
        self,
        data: Sized | int,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        micro_batch_size: int = 0,
    ) -> None:
        while _dropped_handles:
            c.halay_sampler_destroy(_dropped_handles.pop())
        self._length = len(data) if isinstance(data, Sized) else data
        self.global_batch_size, self.shuffle, self.seed = global_batch_size, shuffle, int(seed)
        options = SamplerOptions(
            in_order=not shuffle, drop_last=drop_last, seed=seed, micro_batch_size=micro_batch_size
        )
        self.micro_batch_size = micro_batch_size
        arguments = self._length, global_batch_size, ctypes.byref(options)
        context = world.context_to_communicate()
        self._handle = create(c.halay_sampler_create, context.handle, *arguments)
        weakref.finalize(self, _dropped_handles.append, self._handle)
        self.epoch = 0
        # These count samples on all ranks. The first is how many of the epoch's the program has
        # taken, and the second how many of those it had taken since a step, as of its latest batch.
        self._position = self._untrained = 0
        self._steps_at_start = self._steps_at_batch = _progress.steps
        self._loop_start = 0  # the position at which the latest loop began
        self._is_in_loaded_epoch = self._has_plain_loader = False
        last = 0 if drop_last else self._length % global_batch_size
        sizes = [size for size in (min(global_batch_size, self._length), last) if size]
        unit = world.size() * (micro_batch_size or 1)
        self._has_unequal_shares = world.size() > 1 and any(size % unit for size in sizes)
        self._has_empty_shares = any(size < world.size() for size in sizes) or bool(
            micro_batch_size and self._has_unequal_shares
        )

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return int(c.halay_sampler_steps_per_epoch(self._handle))

    def set_epoch(self, epoch: int) -> None:
        """Optional. Setting the current epoch again keeps the position, as after a resume."""
        if self._is_in_loaded_epoch and epoch < self.epoch:
            raise ValueError(
                f"the sampler has resumed in epoch {self.epoch}, and set_epoch({epoch}) would "
                "train on earlier epochs again; loop over range(sampler.epoch, epochs)"
            )
        if epoch != self.epoch:
            self._move_to(epoch, 0)

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self._position, self._loop_start = epoch, position, position
        self._untrained, self._is_in_loaded_epoch = 0, False

    def __reduce__(self) -> NoReturn:
        raise TypeError("an hvd.Sampler cannot be copied or pickled; save its state_dict()")

    def __iter__(self) -> Iterator[list[int]]:
        """This serves PyTorch's own DataLoader, which cannot collate an empty share."""
        if self.shuffle and self._has_empty_shares:
            raise ValueError(
                "a batch has fewer samples than there are ranks, so some ranks would miss a step; "
                "use hvd.DataLoader, or drop_last"
            )
        self._has_plain_loader = True
        self._begin_loop()
        yield from (share for share, _ in self._follow(self._shares()) if share)

    # ---- For hvd.DataLoader.

    def _begin_loop(self) -> None:
        """Decides where a loop begins if the one before was left early."""
        has_stepped = _progress.steps != self._steps_at_batch
        took_one_batch = self._position - self._loop_start <= self.global_batch_size
        if self._position == self._loop_start or (took_one_batch and not has_stepped):
            self._position = self._loop_start  # At most, the program has looked at a batch.
        elif not self.shuffle or self._has_plain_loader:
            self._position = 0
        self._loop_start, self._untrained = self._position, 0
        self._steps_at_batch = _progress.steps

    def _batch_at(self, epoch: int, position: int) -> tuple[list[int], int]:
        """Returns this rank's share, and the size of the global batch, which is 0 at the end."""
        batch = Batch()
        check(c.halay_sampler_seek(self._handle, epoch, position))
        check(c.halay_sampler_next(self._handle, ctypes.byref(batch)))
        # Seeking back makes halay_step's checks ignore the batch, which may only be prefetched.
        check(c.halay_sampler_seek(self._handle, epoch, position))
        self._share_start = batch.first
        return batch.samples[: batch.count], batch.global_count

    def _first_micro_batch(self) -> int:
        """Returns the index in its batch of the first micro-batch that _follow has just yielded."""
        return int(self._share_start) // self.micro_batch_size

    def _shares(self) -> Iterator[list[int]]:
        """Yields the rest of the epoch, and leaves the position where it is."""
        epoch, position = self.epoch, self._position
        while (batch := self._batch_at(epoch, position))[1]:
            yield batch[0]
            position += batch[1]

    def _follow(self, batches: Iterable[T]) -> Iterator[tuple[T, int]]:
        """Yields each batch with the length of this rank's share, and moves the position."""
        try:
            for batch in batches:
                share, size = self._batch_at(self.epoch, self._position)
                self._note_batch(size)
                expected = self.epoch, self._position
                try:
                    yield batch, len(share)
                except GeneratorExit:
                    self._end_epoch_if_trained(expected)
                    raise
                if (self.epoch, self._position) != expected:
                    raise RuntimeError(
                        "the sampler was moved during a loop over its batches, as by a load or by "
                        "another loop; leave this loop, and start a new one"
                    )
        finally:
            _progress.batch = _progress.Batch()
        self._move_to(self.epoch + 1, 0)

    def _end_epoch_if_trained(self, place: tuple[int, int]) -> None:
        """A loop that is left after its last batch would otherwise be followed by an empty one."""
        whole_batches = len(self) * self.global_batch_size
        is_at_end = place == (self.epoch, self._position) and place[1] >= min(
            whole_batches, self._length
        )
        if is_at_end and _progress.steps != self._steps_at_batch:
            self._move_to(self.epoch + 1, 0)

    def _note_batch(self, size: int) -> None:
        self._position += size
        if _progress.steps != self._steps_at_batch:
            self._untrained, self._steps_at_batch = 0, _progress.steps
        if torch.is_grad_enabled():
            self._untrained += size
            number = 0 if self._has_plain_loader else hash((self.epoch, self._position))
            _progress.batch = _progress.Batch(number, self._has_unequal_shares)

    # ---- State. The batch size is not saved, so a resumed job may change it.

    def _order(self) -> str:
        order = f"with seed {self.seed}" if self.shuffle else "in order"
        return f"{self._length} samples {order}"

    def state_dict(self) -> dict[str, Any]:
        if self._has_plain_loader:
            raise RuntimeError(
                "PyTorch's DataLoader reads ahead, so the sampler cannot know which batch was "
                "trained on; use hvd.DataLoader in its place"
            )
        # Batches that no step has followed are left for the resumed run. A program that has taken
        # no step of Halay's may use another optimizer, so all its batches count as trained on.
        awaits_step = self._steps_at_start != _progress.steps == self._steps_at_batch
        position = self._position - self._untrained * awaits_step
        return {"order": self._order(), "epoch": self.epoch, "position": position}

    def _check_state(self, state: dict[str, Any]) -> None:
        if state["order"] != self._order():
            raise ValueError(f"it was saved with {state['order']}, but has {self._order()} now")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_state(state)
        check(c.halay_sampler_seek(self._handle, state["epoch"], state["position"]))
        self._move_to(state["epoch"], state["position"])
        self._is_in_loaded_epoch = True
