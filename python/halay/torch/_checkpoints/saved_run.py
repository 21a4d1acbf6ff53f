"""The objects that one checkpoint or snapshot holds, for hvd.Checkpoints and for TorchState."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from halay._core.errors import HorovodInternalError
from halay._core.structs import CheckpointsOptions
from halay.torch._checkpoints import objects
from halay.torch._checkpoints.attachments import Reader, make_attachments
from halay.torch._checkpoints.folder import Attachment, Folder
from halay.torch._checkpoints.objects import SavedFusedOptimizer
from halay.torch._distributed import _Distributed
from halay.torch._eager import eagerly
from halay.torch._groups import params_of


class SavedRun:
    def __init__(self, targets: dict[str, Any]) -> None:
        self.objects = objects.adapt(targets)
        self.optimizer = targets.get("optimizer")
        saved = self.objects.get("optimizer")
        self.fused = saved if isinstance(saved, SavedFusedOptimizer) else None
        # Only such an optimizer's steps are counted as they happen.
        self.has_halay_optimizer = bool(self.fused) or isinstance(self.optimizer, _Distributed)
        self._modules = [one for one in targets.values() if isinstance(one, nn.Module)]

    def open(self, path: str | None, options: CheckpointsOptions) -> Folder:
        """Collective."""
        params = (param for module in self._modules for param in module.parameters())
        fused_step = self.fused.fused_step if self.fused else None
        folder = Folder(path, options, self.optimizer, fused_step, params)
        if isinstance(self.optimizer, _Distributed):
            self.optimizer._after_step += (eagerly(folder.count_step),)
        # Two of the library's checks do not apply. GradScaler keeps the loss scale, and a second
        # folder, as for the best model, need not resume from the same step.
        folder.allow_changes("loss scale", "steps")
        return folder

    @eagerly
    def attachments(self) -> list[Attachment]:
        """Collective."""
        equal = self.fused.fused_step.bound.addresses_of_unwritten() if self.fused else ()
        params = params_of(getattr(self.optimizer, "param_groups", []))
        trained = {param.data_ptr() for param in params if param.requires_grad}
        return make_attachments(self.objects | objects.generators(), equal, trained)

    @eagerly
    def load(self, folder: Folder, path: str | None, allowed_changes: set[str]) -> bool:
        """Collective. Returns whether there was anything to load."""
        targets, fused = self.objects | objects.generators(), self.fused
        reader = Reader(targets, allowed_changes)

        def read(tensors: dict[str, Tensor], weights: set[str]) -> None:
            reader.read(tensors, weights)
            if fused and fused.frozen_with_state:
                raise ValueError("the optimizer has no room for the state of frozen parameters")

        if fused:
            fused.write_back()
        try:
            was_found = folder.load(path, reader.is_wanted, read)
        except HorovodInternalError:
            if not fused or not fused.frozen_with_state:
                raise
            # Making that room is collective, so it cannot happen inside the load.
            fused.fused_step.bind_needed(fused.frozen_with_state)
            fused.frozen_with_state = {}
            was_found = folder.load(path, reader.is_wanted, read)
        if was_found and set(reader.saved_names) <= allowed_changes | self.objects.keys():
            folder.allow_changes("objects")
        for name, state in reader.states.items():
            targets[name].load(state)
        return was_found
