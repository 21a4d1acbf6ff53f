"""The public class of hvd.Checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from halay._core.errors import HorovodInternalError
from halay._core.library import c, check, encode
from halay._core.structs import CheckpointsOptions
from halay.torch._checkpoints import encoding, objects
from halay.torch._checkpoints.attachments import Reader, make_attachments
from halay.torch._checkpoints.folder import Folder
from halay.torch._checkpoints.objects import SavedFusedOptimizer, SavedObject
from halay.torch._distributed import _Distributed
from halay.torch._eager import eagerly
from halay.torch._groups import params_of


class Checkpoints:
    """Saves a run to a folder that all ranks share, and resumes it on any number of ranks.

    Construction, save, save_if_due, wait, load and close are collective. `others` are any objects
    with state_dict() and load_state_dict(). Each rank's random generators are saved too.

      keep             how many of the run's newest checkpoints to keep
      every_steps      when save_if_due() saves; by default after the first step and every 600 s
      every_seconds
      stops_on_signal  makes SIGTERM and SIGUSR1 act as request_stop(), and replaces their handlers
      loads_only       never saves, so that the job may train from another run's folder
      allow_changes    the names of objects and settings that may differ from the checkpoint's
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        *,
        keep: int = 3,
        every_steps: int = 0,
        every_seconds: float = 0,
        stops_on_signal: bool = False,
        loads_only: bool = False,
        allow_changes: str | Iterable[str] = (),
        **others: Any,
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}, but must be at least 1")
        targets = {"model": model, "optimizer": optimizer, **others}
        self._objects = objects.adapt({k: one for k, one in targets.items() if one is not None})
        for name, one in self._objects.items():
            if type(one) is SavedObject:
                encoding.Encoder(name, one.save(), False)  # A refusal comes now, not at a save.
        saved = self._objects.get("optimizer")
        self._fused = saved if isinstance(saved, SavedFusedOptimizer) else None
        self._allowed = {allow_changes} if isinstance(allow_changes, str) else set(allow_changes)
        options = CheckpointsOptions(
            stops_on_signal=stops_on_signal,
            keep=keep,
            every_steps=every_steps,
            loads_only=loads_only,
            every_seconds=every_seconds,
        )
        modules = [one for one in targets.values() if isinstance(one, nn.Module)]
        params = (param for module in modules for param in module.parameters())
        fused_step = self._fused.fused_step if self._fused else None
        self._folder = Folder(os.fspath(folder), options, fused_step, params)
        self._optimizer = optimizer
        if isinstance(optimizer, _Distributed):
            optimizer._after_step += (eagerly(self._folder.count_step),)
        self.require_same("objects", ", ".join(sorted(self._objects)))
        if loads_only:
            self._allow_change("objects")
        # Two of the library's checks do not apply. GradScaler keeps the loss scale, and a second
        # folder, as for the best model, need not resume from the same step.
        for name in *self._allowed, "loss scale", "steps":
            self._allow_change(name)

    def _allow_change(self, name: str) -> None:
        check(c.halay_checkpoints_allow_change(self._folder.handle, encode(name)))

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
        if not self._fused and not isinstance(self._optimizer, _Distributed):
            self._folder.count_step()
        if not self.steps_taken or not c.halay_checkpoints_is_due(self._folder.handle):
            return False
        self.save()
        if self.should_stop:
            self.wait()
        return True

    @eagerly
    def save(self) -> None:
        """Copies this rank's share of the state, and returns while a thread writes the copy."""
        equal = self._fused.fused_step.bound.addresses_of_unwritten() if self._fused else ()
        params = params_of(getattr(self._optimizer, "param_groups", []))
        trained = {param.data_ptr() for param in params if param.requires_grad}
        self._folder.save(make_attachments(self._objects | objects.generators(), equal, trained))

    def wait(self) -> None:
        """Waits until the latest save is on disk, and raises its error if it failed."""
        check(c.halay_checkpoints_wait(self._folder.handle))

    def close(self) -> None:
        """Waits for the latest save, and lets another job save in the folder."""
        if self._folder.is_open():
            self._folder.close()

    # ---- Loading.

    @eagerly
    def load(self, path: str | os.PathLike[str] | None = None) -> bool:
        """Loads the folder's newest whole checkpoint, or the one at `path`.

        Returns False if the folder has none. If a module, an optimizer or a sampler does not fit
        the checkpoint, nothing changes.
        """
        targets, fused = self._objects | objects.generators(), self._fused
        reader = Reader(targets, self._allowed)

        def read(tensors: dict[str, Tensor], weights: set[str]) -> None:
            reader.read(tensors, weights)
            if fused and fused.frozen_with_state:
                raise ValueError("the optimizer has no room for the state of frozen parameters")

        arguments = None if path is None else os.fspath(path), reader.is_wanted, read
        if fused:
            fused.write_back()
        try:
            was_found = self._folder.load(*arguments)
        except HorovodInternalError:
            if not fused or not fused.frozen_with_state:
                raise
            # Making that room is collective, so it cannot happen inside the load.
            fused.fused_step.bind_needed(fused.frozen_with_state)
            fused.frozen_with_state = {}
            was_found = self._folder.load(*arguments)
        if was_found and set(reader.saved_names) <= self._allowed | self._objects.keys():
            self._allow_change("objects")
        for name, state in reader.states.items():
            targets[name].load(state)
        return was_found
