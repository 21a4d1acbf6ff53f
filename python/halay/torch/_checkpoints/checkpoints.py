"""The public class of hvd.Checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from halay._core.library import c, check, encode
from halay._core.structs import CheckpointsOptions
from halay.torch._checkpoints import encoding
from halay.torch._checkpoints.objects import SavedObject
from halay.torch._checkpoints.saved_run import SavedRun


class Checkpoints:
    """Saves a run to a folder that all ranks share, and resumes it on any number of ranks.

    Construction, save, save_if_due, wait, load and close are collective. `others` are any objects
    with state_dict() and load_state_dict(). Each rank's random generators are saved too.

      keep             how many of the run's newest checkpoints to keep
      every_steps      when save_if_due() saves; by default after the first step and every 600 s
      every_seconds
      snapshot_every_steps
                       makes save_if_due() and load() use snapshots too, under halayrun --elastic;
                       the folder may then be None
      stops_on_signal  makes SIGTERM and SIGUSR1 act as request_stop(), and replaces their handlers
      loads_only       never saves, so that the job may train from another run's folder
      allow_changes    the names of objects and settings that may differ from the checkpoint's
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        *,
        keep: int = 3,
        every_steps: int = 0,
        every_seconds: float = 0,
        snapshot_every_steps: int = 0,
        stops_on_signal: bool = False,
        loads_only: bool = False,
        allow_changes: str | Iterable[str] = (),
        **others: Any,
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}, but must be at least 1")
        targets = {"model": model, "optimizer": optimizer, **others}
        self._run = SavedRun({k: one for k, one in targets.items() if one is not None})
        for name, one in self._run.objects.items():
            if type(one) is SavedObject:
                encoding.Encoder(name, one.save(), False)  # A refusal comes now, not at a save.
        self._allowed = {allow_changes} if isinstance(allow_changes, str) else set(allow_changes)
        options = CheckpointsOptions(
            stops_on_signal=stops_on_signal,
            keep=keep,
            every_steps=every_steps,
            loads_only=loads_only,
            every_seconds=every_seconds,
            snapshot_every_steps=snapshot_every_steps,
        )
        self._folder = self._run.open(None if folder is None else os.fspath(folder), options)
        self.require_same("objects", ", ".join(sorted(self._run.objects)))
        self._folder.allow_changes(*self._allowed, *["objects"] * loads_only)

    def require_same(self, name: str, value: object) -> None:
        """Saves a setting as text. After a load, the first step or save fails if it has changed."""
        handle = self._folder.handle
        check(c.halay_checkpoints_require_same(handle, encode(name), encode(str(value))))

    @property
    def steps_taken(self) -> int:
        """The optimizer's steps, including those before a resume."""
        return int(c.halay_optimizer_steps_taken(self._folder.optimizer))

    def request_stop(self) -> None:
        """One rank may call this alone. After the next step, should_stop is true on all ranks."""
        check(c.halay_request_stop(self._folder.optimizer))

    @property
    def should_stop(self) -> bool:
        return bool(c.halay_should_stop(self._folder.optimizer))

    # ---- Saving.

    def save_if_due(self) -> bool:
        """Call this after each step. Returns whether it saved. On a stop, it saves and waits."""
        if not self._run.has_halay_optimizer:
            self._folder.count_step()
        if not self.steps_taken or not c.halay_checkpoints_is_due(self._folder.handle):
            return False
        self._folder.save(c.halay_checkpoints_save_attached_if_due, self._run.attachments())
        return True

    def save(self) -> None:
        """Copies this rank's share of the state, and returns while a thread writes the copy."""
        self._folder.save(c.halay_checkpoints_save_attached, self._run.attachments())

    def wait(self) -> None:
        """Waits until the latest save is on disk, and raises its error if it failed."""
        check(c.halay_checkpoints_wait(self._folder.handle))

    def close(self) -> None:
        """Waits for the latest save, and lets another job save in the folder."""
        if self._folder.is_open():
            self._folder.close()

    # ---- Loading.

    def load(self, path: str | os.PathLike[str] | None = None) -> bool:
        """Loads the folder's newest whole checkpoint, or the one at `path`.

        Returns False if the folder has none. If a module, an optimizer or a sampler does not fit
        the checkpoint, nothing changes.
        """
        return self._run.load(
            self._folder, None if path is None else os.fspath(path), self._allowed
        )
