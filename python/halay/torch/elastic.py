"""horovod.torch.elastic's interface."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from halay import elastic
from halay._core import snapshots, world
from halay._core.library import c, check
from halay._core.structs import CheckpointsOptions
from halay.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from halay.torch._broadcasts import broadcast_optimizer_state, broadcast_parameters
from halay.torch._checkpoints.folder import Folder, find_folder
from halay.torch._checkpoints.saved_run import SavedRun
from halay.torch._fused import FusedOptimizer

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]


class _TorchSnapshots(elastic._Snapshots):
    """Saves the state's objects as hvd.Checkpoints does, with each rank saving its share."""

    def __init__(self, state: TorchState) -> None:
        super().__init__()
        self._state = state
        self._folder: Folder | None = None
        self._optimizer: Optimizer | None = None
        # These are the objects' states at the latest commit. Until the first commit after a
        # restart, the snapshot serves in their place, which makes the restart faster.
        self.copies: dict[str, Any] | None = None
        self.resumed_path: str | None = None

    def folder(self) -> Folder:
        """An hvd.Checkpoints of the same optimizer shares its folder, and so its step count."""
        saved = self._state._saved_run()
        if not (self._folder and self._folder.is_open() and self._optimizer is saved.optimizer):
            shared = find_folder(saved.optimizer) if saved.has_halay_optimizer else None
            if shared and shared.has_snapshots:
                raise ValueError(
                    "state.commit() takes the snapshots, so give hvd.Checkpoints no "
                    "snapshot_every_steps"
                )
            self._folder = shared or saved.open(None, CheckpointsOptions())
            self._optimizer = saved.optimizer
        return self._folder

    def handle(self) -> int:
        return self.folder().handle

    def take(self, data: bytes) -> None:
        saved, folder = self._state._saved_run(), self.folder()
        if not saved.has_halay_optimizer and self.has_progressed(data):
            folder.count_step()
        self.attach_state(data)
        folder.save(c.halay_checkpoints_snapshot, saved.attachments())

    def load(self, path: str) -> None:
        self._state._saved_run().load(self.folder(), path, set())
        self.copies, self.resumed_path = None, path


class TorchState(ObjectState):
    """Objects with state_dict and load_state_dict are restored in place, and others are replaced.

    commit, sync and, with a fused optimizer, restore are collective.
    """

    _snapshots: _TorchSnapshots

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **others: Any
    ) -> None:
        given = {"model": model, "optimizer": optimizer, **others}
        objects = {name: one for name, one in given.items() if hasattr(one, "load_state_dict")}
        super().__init__(**{name: one for name, one in given.items() if name not in objects})
        vars(self).update(objects)
        self._object_names, self._is_resuming = list(objects), False
        self._snapshots = _TorchSnapshots(self)
        # Copying a fused optimizer's state is collective, and its ranks may differ until sync().
        is_fused = any(isinstance(one, FusedOptimizer) for one in objects.values())
        if not is_fused and not snapshots.path_to_resume():
            self.save()

    def _names_outside_snapshots(self) -> set[str]:
        return super()._names_outside_snapshots() | {"_object_names", "_is_resuming"}

    def _saved_run(self) -> SavedRun:
        return SavedRun({name: getattr(self, name) for name in self._object_names})

    def save(self) -> None:
        super().save()
        if self._is_resuming:
            return
        saved = self._saved_run()
        copies = {name: copy.deepcopy(one.save()) for name, one in saved.objects.items()}
        if saved.fused:
            check(c.halay_optimizer_stash_state(saved.fused.fused_step.bound.handle))
        self._snapshots.copies = copies

    def restore(self) -> None:
        super().restore()
        own, saved = self._snapshots, self._saved_run()
        if self._is_resuming:
            return
        if own.copies is None and own.resumed_path:
            own.load(own.resumed_path)
            return
        if own.copies is None:
            raise RuntimeError("there is nothing to restore before state.sync() or state.commit()")
        if saved.fused:
            saved.fused.write_back()
            check(c.halay_optimizer_restore_state(saved.fused.fused_step.bound.handle))
        for name, one in saved.objects.items():
            one.load(copy.deepcopy(own.copies[name]))

    def sync(self) -> None:
        for one in (getattr(self, name) for name in self._object_names):
            if isinstance(one, nn.Module):
                broadcast_parameters(one.state_dict(), 0)
            elif isinstance(one, Optimizer):
                broadcast_optimizer_state(one, 0)
            elif (state := self._bcast_object(one.state_dict())) and world.rank() != 0:
                one.load_state_dict(state)
        super().sync()

    def _restore_resumed(self) -> None:
        """The snapshot has just given the objects their states."""
        self._is_resuming = True
        try:
            super()._restore_resumed()
        finally:
            self._is_resuming = False

    def _begin(self) -> None:
        super()._begin()
        if self._snapshots.is_active:
            self._snapshots.folder()  # From here on it counts the optimizer's steps.

    def _has_loaded_checkpoint(self) -> bool:
        """Training has not begun, so any optimizer state or step count came from a checkpoint."""
        objects = (getattr(self, name) for name in self._object_names)
        entries = (e for one in objects if isinstance(one, Optimizer) for e in one.state.values())
        steps = c.halay_optimizer_steps_taken(self._snapshots.folder().optimizer)
        return steps > 0 or any(entry and entry.get("step", 1) > 0 for entry in entries)


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Divides the samples that the epoch has yet to train on among the ranks.

    Give it to a TorchState, call record_batch after each batch, and call set_epoch at the end of
    each epoch. Samples are repeated so that all ranks get equally many.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Begins that epoch afresh."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Says that every rank has trained on `batch_size` more samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        self.rank, self.num_replicas = world.rank(), world.size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        remaining = self.remaining_indices
        places = range(self.rank, self.total_size, self.num_replicas)
        self.indices = [remaining[place % len(remaining)] for place in places]
        return iter(self.indices)
