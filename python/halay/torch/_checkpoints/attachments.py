"""Lays the objects' states out as a checkpoint's attachments, and reads them back."""

from __future__ import annotations

import warnings
from collections.abc import Container
from typing import Any

from torch import Tensor

from halay._core import world
from halay.torch._checkpoints import encoding, sharing
from halay.torch._checkpoints.folder import ALLOW_FINITE, ALLOW_INFINITY, ALLOW_NAN, Attachment
from halay.torch._checkpoints.objects import SavedGenerator, SavedObject

# This attachment has the number of ranks, the objects' names, and which of them differed by rank.
_CONTENTS = "/"


class _Encoded:
    """The tensors of several objects, and the object that each belongs to."""

    def __init__(self, objects: dict[str, SavedObject]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.owners: dict[str, str] = {}
        self.weights: set[str] = set()
        for name, one in objects.items():
            encoder = encoding.Encoder(name, one.save(), is_model=name == "model")
            self.tensors |= encoder.tensors
            self.weights |= encoder.weights
            self.owners |= dict.fromkeys(encoder.tensors, name)


def make_attachments(
    objects: dict[str, SavedObject],
    equal_addresses: Container[int],
    trained_addresses: Container[int],
) -> list[Attachment]:
    """Collective. The first addresses are of tensors that are known to be equal on all ranks."""
    encoded, rank = _Encoded(objects), world.rank()
    savers, differing, this_ranks = sharing.assign(encoded.tensors, equal_addresses)

    def attach(prefix: str, name: str, saver: int) -> Attachment:
        tensor = encoded.tensors[name]
        allowed = ALLOW_INFINITY if encoded.owners[name] in ("model", "optimizer") else ALLOW_NAN
        if tensor.data_ptr() in trained_addresses:
            allowed = ALLOW_FINITE
        return Attachment(
            prefix + name, tensor, saver, name in encoded.weights and not prefix, allowed
        )

    attachments = [attach("", name, saver) for name, saver in savers.items() if rank in (0, saver)]
    attachments += [attach(sharing.rank_prefix(), name, rank) for name in sorted(this_ranks)]
    if rank == 0:
        contents = {
            "ranks": world.size(),
            "objects": [name for name in objects if not isinstance(objects[name], SavedGenerator)],
            "differing": sorted({encoded.owners[name] for name in differing}),
        }
        attachments.append(Attachment(_CONTENTS, encoding.to_tensor(contents), 0))
    return attachments


class Reader:
    """Decodes and checks each object's state, before anything has changed."""

    def __init__(self, objects: dict[str, SavedObject], allowed_changes: set[str]) -> None:
        """Collective."""
        self._objects, self._allowed_changes = objects, allowed_changes
        self.states: dict[str, Any] = {}
        self.saved_names: list[str] = []
        generators = _Encoded(
            {k: one for k, one in objects.items() if isinstance(one, SavedGenerator)}
        )
        self._seeded_by_rank = {
            generators.owners.get(name) for name in sharing.assign(generators.tensors, ())[1]
        }

    def is_wanted(self, name: str) -> bool:
        return name.startswith(sharing.rank_prefix()) or name.split("/")[0] in ("", *self._objects)

    def read(self, rank0_tensors: dict[str, Tensor], weights: set[str]) -> None:
        """Raises ValueError if the checkpoint does not fit."""
        if _CONTENTS not in rank0_tensors:
            rank0_tensors |= _describe_c_checkpoint(weights)
        contents, prefix = encoding.from_tensor(rank0_tensors[_CONTENTS]), sharing.rank_prefix()
        this_ranks = rank0_tensors | {
            name.removeprefix(prefix): tensor
            for name, tensor in rank0_tensors.items()
            if name.startswith(prefix)
        }
        self.states, self.saved_names = {}, contents["objects"]
        for name, target in self._objects.items():
            if isinstance(target, SavedGenerator):
                # An added rank must not repeat rank 0's numbers, unless all were seeded alike.
                keeps_seed = world.rank() >= contents["ranks"] and name in self._seeded_by_rank
                if f"{name}/" in this_ranks and not keeps_seed:
                    self._decode(name, this_ranks)
            elif contents["ranks"] == world.size():
                self._decode(name, this_ranks)
            else:
                self._decode(name, rank0_tensors)
                if (
                    type(target) is SavedObject
                    and name in contents["differing"]
                    and not world.rank()
                ):
                    warnings.warn(
                        f"{name!r} differed between the {contents['ranks']} ranks that saved it, "
                        f"and all {world.size()} now get rank 0's",
                        stacklevel=1,
                    )

    def _decode(self, name: str, tensors: dict[str, Tensor]) -> None:
        target = self._objects[name]
        try:
            if f"{name}/" not in tensors:
                raise ValueError("the checkpoint was saved without it")
            state = encoding.decode(
                encoding.from_tensor(tensors[f"{name}/"]), tensors, target.needs_gpu
            )
            target.check(state)
            self.states[name] = state
        except ValueError as error:
            if name in ("model", "optimizer"):
                raise ValueError(f"the {name} does not fit: {error}") from None
            if name not in self._allowed_changes:
                advice = f"to start it afresh, allow a change of {name!r}"
                raise ValueError(f"{name!r} does not fit: {error}; {advice}") from None


def _describe_c_checkpoint(weights: set[str]) -> dict[str, Tensor]:
    """A C program's checkpoint gives only the model."""
    return {
        _CONTENTS: encoding.to_tensor({"ranks": 0, "objects": ["model"], "differing": []}),
        "model/": encoding.to_tensor(
            {"dict": [[[name, {"tensor": name}] for name in weights], None]}
        ),
    }
