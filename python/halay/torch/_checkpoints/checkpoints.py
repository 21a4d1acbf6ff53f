"""The public class, which gathers the objects' states and hands them to the folder."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halay._core import world
from halay._core.errors import HorovodInternalError
from halay._core.library import c, check, encode
from halay._core.structs import CheckpointsOptions
from halay.torch._checkpoints import encoding, objects, sharing
from halay.torch._checkpoints.folder import Attachment, Folder
from halay.torch._checkpoints.objects import SavedFusedOptimizer, SavedGenerator, SavedObject
from halay.torch._eager import eagerly

# This attachment has the number of ranks, the objects' names, and which of them differed by rank.
_CONTENTS = "/"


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
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}, not an Optimizer")
        targets = {"model": model, "optimizer": optimizer, **others}
        self._objects = objects.adapt({k: one for k, one in targets.items() if one is not None})
        for name, one in self._objects.items():
            if not one.moves_tensors:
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
        step = self._fused.step if self._fused else None
        self._folder = Folder(os.fspath(folder), options, step, params)
        if optimizer is not None and not step:
            optimizer.register_step_post_hook(eagerly(self._folder.count_step))
        self.require_same("objects", ", ".join(sorted(self._objects)))
        # The loss scale is GradScaler's, and one Checkpoints holds all of a run's optimizers.
        for name in *self._allowed, "loss scale", "steps", *["objects"] * loads_only:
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
        if "optimizer" not in self._objects:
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
        tensors: dict[str, Tensor] = {}
        owners: dict[str, str] = {}
        weights: set[str] = set()
        for name, one in (self._objects | objects.generators()).items():
            encoder = encoding.Encoder(name, one.save(), is_model=name == "model")
            tensors |= encoder.tensors
            weights |= encoder.weights
            owners |= dict.fromkeys(encoder.tensors, name)
        equal = self._fused.step.bound.addresses_of_unwritten() if self._fused else ()
        savers, differing, own = sharing.assign(tensors, equal)

        def attach(prefix: str, name: str, rank: int) -> Attachment:
            may_hold_nan = owners[name] not in ("model", "optimizer")
            is_weights = name in weights and not prefix
            return Attachment(prefix + name, tensors[name], rank, is_weights, may_hold_nan)

        rank = world.rank()
        attachments = [attach("", name, by) for name, by in savers.items() if rank in (0, by)]
        attachments += [attach(sharing.own_prefix(), name, rank) for name in sorted(own)]
        if rank == 0:
            by_rank = sorted({owners[name] for name in differing})
            contents = {"ranks": world.size(), "objects": [*self._objects], "differing": by_rank}
            attachments.append(Attachment(_CONTENTS, encoding.to_tensor(contents), 0))
        self._folder.save(attachments)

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

        Returns False if the folder has none. A checkpoint that does not fit changes nothing.
        """
        targets, fused = self._objects | objects.generators(), self._fused
        states: dict[str, Any] = {}

        def is_wanted(name: str) -> bool:
            return name.startswith(sharing.own_prefix()) or name.split("/")[0] in ("", *targets)

        read = partial(self._read, targets, states)
        load = partial(
            self._folder.load, None if path is None else os.fspath(path), is_wanted, read
        )
        if fused:
            fused.write_back()
        try:
            was_found = load()
        except HorovodInternalError:
            if not fused or not fused.unbound:
                raise
            # Adding tensors to the library is collective, so it cannot happen inside the load.
            fused.step.bind_needed(fused.unbound)
            fused.unbound = {}
            was_found = load()
        for name, state in states.items():
            targets[name].load(state)
        return was_found

    def _read(
        self,
        targets: dict[str, SavedObject],
        states: dict[str, Any],
        tensors: dict[str, Tensor],
        weights: set[str],
    ) -> None:
        """Decodes and checks each object's state into `states`, before anything has changed."""
        states.clear()
        if _CONTENTS not in tensors:
            # A C program's checkpoint gives only the model.
            contents: dict[str, Any] = {"ranks": 0, "objects": ["model"], "differing": []}
            pairs = [[name, {"tensor": name}] for name in weights]
            tensors["model/"] = encoding.to_tensor({"dict": [pairs, None]})
        else:
            contents = encoding.from_tensor(tensors[_CONTENTS])
        prefix = sharing.own_prefix()
        own = tensors | {
            k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)
        }
        for name, target in targets.items():
            is_generator, differs = (
                isinstance(target, SavedGenerator),
                name in contents["differing"],
            )
            source = own if is_generator or contents["ranks"] == world.size() else tensors
            # A rank that the saving job lacked must not repeat rank 0's random numbers.
            is_new = differs and world.rank() >= contents["ranks"]
            if is_generator and (is_new or f"{name}/" not in source):
                continue
            try:
                states[name] = _decode_and_check(name, target, source)
            except ValueError as error:
                if name in ("model", "optimizer"):
                    raise ValueError(f"the {name} does not fit: {error}") from None
                if name not in self._allowed:
                    raise ValueError(
                        f"{name!r} does not fit: {error}; to start it afresh, allow a change of "
                        f"{name!r}"
                    ) from None
            if differs and source is tensors and not target.moves_tensors and world.rank() == 0:
                warnings.warn(
                    f"{name!r} differed between the {contents['ranks']} ranks that saved it, and "
                    f"all {world.size()} now get rank 0's",
                    stacklevel=1,
                )
        if self._fused and self._fused.unbound:
            raise ValueError("the optimizer lacks state for parameters that were trained")
        if set(contents["objects"]) <= self._allowed | self._objects.keys():
            self._allow_change("objects")


def _decode_and_check(name: str, target: SavedObject, tensors: dict[str, Tensor]) -> Any:
    if f"{name}/" not in tensors:
        raise ValueError("the checkpoint was saved without it")
    uses_gpu = not target.moves_tensors and torch.cuda.is_initialized()
    state = encoding.decode(encoding.from_tensor(tensors[f"{name}/"]), tensors, uses_gpu)
    target.check(state)
    return state
