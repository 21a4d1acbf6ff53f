"""Drives one halay_optimizer for a fused optimizer, and keeps the ranks' calls to it alike."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from halay._core import structs, world
from halay._core.errors import HorovodInternalError
from halay._core.library import c, check, create, encode, encode_list
from halay._core.process_sets import global_process_set
from halay.torch._bound_params import Algorithm, BoundGroup, BoundParams, can_be_trained
from halay.torch._callers import scale_of_scaler
from halay.torch._clipping import PendingClip
from halay.torch._fused_overlap import FusedOverlap
from halay.torch._fused_state import FusedState
from halay.torch._gradients import Gradients
from halay.torch._intents import OTHER_CALL, STEP, Flag, all_flags, sum_integers
from halay.torch._report import StepReport
from halay.torch._sample_weights import total_of_all_ranks

_DYNAMIC_SCALE = 2
MAX_FLOAT32 = 3.4e38


class StepInputs(NamedTuple):
    flags: int  # those of all ranks
    loss_scale: float | None
    grads: list[Tensor | None]
    lacks_gradients: bool
    sample_weight: float | None


def take_step(optimizer: int) -> None:
    """Calls halay_step, and renews any stop, which the library reports for only one step."""
    if c.halay_should_stop(optimizer):
        check(c.halay_request_stop(optimizer))
    check(c.halay_step(optimizer, None))


class FusedStep:
    def __init__(
        self,
        gradients: Gradients,
        preset: str,
        strategy: str,
        compression: int,
    ) -> None:
        self.gradients, self.context = gradients, gradients.context
        _destroy_dropped(self.context)
        options = structs.OptimizerOptions(
            strategy=encode(strategy), compression=compression, borrows_gradients=True
        )
        arguments = self.context.handle, encode(preset), ctypes.byref(options)
        self.bound = BoundParams(create(c.halay_optimizer_create, *arguments), self.context)
        self.state = FusedState(self.bound, partial(gradients.begin_call, OTHER_CALL))
        self.context.optimizers.append(self)
        self.last_clip: PendingClip | None = None
        self._unbound: list[Tensor] = []
        self._groups: list[tuple[dict[str, Any], BoundGroup]] = []
        self._preset = preset
        # A halay_group cannot change its preset, so the key is an index and a preset.
        self._group_handles = {(0, preset): int(c.halay_optimizer_group(self.bound.handle, 0))}
        self._assignment: object = None
        self._hyperparameters: dict[int, object] = {}  # by the group's handle
        self._loss_scale: float | None = None
        self.overlap = FusedOverlap(gradients, self.bound)
        self._flags = 0  # of all ranks, in the latest step
        self.has_stepped = False
        self._grad_scaler_scale = 1.0

    def check_open(self) -> None:
        if not self.bound.handle or world.context_to_communicate() is not self.context:
            raise HorovodInternalError("this optimizer was closed, or made before hvd.shutdown()")

    def destroy(self) -> None:
        self.fetch_last_norm()
        check(c.halay_optimizer_destroy(self.bound.handle))
        self.context.optimizers.remove(self)
        self.bound.clear()
        self.state.entries, self._groups, self._unbound = [], [], []
        self.overlap.marks.by_index.clear()

    # ---- Groups and parameters.

    def set_patterns(self, list_name: str, patterns: str | Iterable[str]) -> None:
        texts = encode_list(patterns)
        check(
            c.halay_optimizer_set_patterns(self.bound.handle, encode(list_name), texts, len(texts))
        )

    def set_limits(self, max_norm: float, skip_norm: float) -> None:
        handle = self.bound.handle
        check(
            c.halay_optimizer_set(handle, b"max_grad_norm", 0 if max_norm == math.inf else max_norm)
        )
        check(c.halay_optimizer_set(handle, b"skip_grad_norm", min(skip_norm, MAX_FLOAT32)))

    def bind_group(self, index: int, algorithm: Algorithm, values: dict[str, Any]) -> BoundGroup:
        """Returns the library's group for param_groups[index], with these hyperparameters."""
        optimizer, preset = self.bound.handle, algorithm.preset
        if (index, preset) not in self._group_handles:
            self._group_handles[index, preset] = (
                create(c.halay_optimizer_add_group, optimizer)
                if preset == self._preset
                else create(c.halay_optimizer_add_preset_group, optimizer, encode(preset))
            )
        handle = self._group_handles[index, preset]
        numbers = {name: float(value) for name, value in values.items()}
        # During hvd.join() the library takes other ranks' values, so a join voids the cache.
        if self._hyperparameters.get(handle) != (numbers, self.context.join_count):
            self._hyperparameters[handle] = None
            for name, number in numbers.items():
                check(c.halay_group_set(handle, encode(name), number))
            self._hyperparameters[handle] = numbers, self.context.join_count
        return BoundGroup(handle, algorithm)

    def set_groups(self, groups: list[tuple[dict[str, Any], BoundGroup]]) -> None:
        self._groups = groups
        self.gradients.take_ownership()
        shapes = [
            (len(one["params"]), bool(one.get("maximize")), own.handle) for one, own in groups
        ]
        if self._assignment != (self.gradients.edit_count, shapes):
            self._assign_groups()
            self._assignment = self.gradients.edit_count, shapes

    def _assign_groups(self) -> None:
        by_id = self.bound.by_id
        listed = set(map(id, self.gradients.params))
        for bound in [bound for key, bound in by_id.items() if key not in listed]:
            self.bound.remove(bound)
        self._unbound = [param for param in self.gradients.params if id(param) not in by_id]
        for group, bound_group in self._groups:
            for bound in filter(None, map(by_id.get, map(id, group["params"]))):
                check(c.halay_param_set_group(bound.handle, bound_group.handle))
                bound.is_negated = bool(group.get("maximize"))
        self.bound.refresh_layouts()

    def bind_needed(self, state: dict[Any, Any] | None = None) -> None:
        """Collective. A frozen parameter enters the library only once some rank trains it."""
        if not self._unbound:
            return
        needs = [int(_is_trained(param) or param in (state or {})) for param in self._unbound]
        needs.append(len(self.overlap.marks.by_index))
        *counts, marks = sum_integers(needs, "which parameters are trained", global_process_set)
        needed = {id(param) for param, count in zip(self._unbound, counts) if count}
        if not needed and not self.bound.all:
            # The library needs at least one tensor.
            needed = {id(next(filter(can_be_trained, self._unbound), self._unbound[0]))}
        if not needed:
            return
        if marks:
            self.overlap.marks.withdraw()
        in_order = {id(param): param for param in self.gradients.listed if id(param) in needed}
        groups = {id(param): bound for group, bound in self._groups for param in group["params"]}
        self.bound.add(
            (self.gradients.name_of(one), one, groups[key]) for key, one in in_order.items()
        )
        self._assign_groups()

    # ---- The step. These methods expect no_dispatch().

    def exchange_flags(self, loss_scale: float | None, has_overflowed: bool) -> StepInputs:
        """Collective. Returns once all ranks are in this step, and know what it must do."""
        grads: list[Tensor | None] = []
        lacking: list[Tensor] = []

        def get_flags() -> int:
            grads[:], lacking[:] = self.bound.find_gradients()
            is_missing_or_new = any(map(_is_trained, chain(lacking, self._unbound)))
            return (
                Flag.HAS_MISSING_OR_NEW_GRADIENTS * is_missing_or_new
                | Flag.HAS_OVERFLOWED * has_overflowed
                | self.overlap.flags(has_new_loss_scale=loss_scale != self._loss_scale)
            )

        # After scaler.unscale_ the step gets a scale of 1, so the library cannot compare scales.
        scale = scale_of_scaler() if loss_scale == 1 else 0.0
        scale_bits = _leading_bits(scale)
        intents = self.gradients.begin_call(STEP, get_flags, scale_bits)
        for rank, other in enumerate(intents):
            if scale and other.detail not in (0, scale_bits):
                raise HorovodInternalError(
                    f"GradScaler's scale is {scale:g} on rank {world.rank()}, but not on rank "
                    f"{rank}; load the same scaler.state_dict() on every rank"
                )
        flags = all_flags(intents)
        if self.gradients.pending_clip and not flags & Flag.IS_UNREDUCED:
            # Another rank has clipped already, so this one computes the norm in the same way.
            self.gradients.end_read()
        self._grad_scaler_scale = scale or loss_scale or 1.0
        weight = self.gradients.sample_weight.total if total_of_all_ranks(intents) else None
        return StepInputs(flags, loss_scale, grads, bool(lacking), weight)

    def run(self, inputs: StepInputs, state: dict[Any, Any]) -> None:
        handle, gradients = self.bound.handle, self.gradients
        flags, loss_scale, grads, lacks_gradients, sample_weight = inputs
        self.overlap.undo_wrong_guesses(flags)
        if flags & Flag.HAS_MISSING_OR_NEW_GRADIENTS:
            self.bind_needed()
            grads += [bound.find_gradient() for bound in self.bound.all[len(grads) :]]
            # Wrappers such as Lookahead expect p.grad to be None on all ranks or on none.
            gradients.fill_in()
        if loss_scale != self._loss_scale:
            self._set_loss_scale(loss_scale)
        # After a read, only the readers' gradients count, since the program may have clipped them.
        is_read = flags & Flag.HAS_READ_ALL and not flags & Flag.IS_UNREDUCED
        counts = gradients.has_read_all
        if gradients.is_averaged_by_loader and world.local_size() == world.size():
            # Within a host the library would average the equal copies, and that may round.
            counts = world.rank() == 0
        if is_read:
            sample_weight = counts
        self._flags, self.has_stepped = flags, True
        if is_read and not counts:
            grads = [None] * len(grads)
        for index, mark in self.overlap.marks.by_index.items():
            grads[index] = mark.given
        updated = self.bound.params
        if lacks_gradients or flags & Flag.HAS_MISSING_OR_NEW_GRADIENTS:
            updated = [param for param in updated if param.grad is not None]
        with self.writing_weights(state, updated):
            self.bound.set_gradients(0, grads)
            if flags & (Flag.SKIPS_BATCH | Flag.HAS_OVERFLOWED):
                check(c.halay_skip_batch(handle))
            elif sample_weight is not None:
                check(c.halay_set_sample_weight(handle, sample_weight))
            if is_read and counts:
                check(c.halay_expect_equal_gradients(handle))
            take_step(handle)
        self.overlap.prepare(was_read=bool(is_read))

    def _set_loss_scale(self, scale: float | None) -> None:
        """A dynamic scale makes the step skip an overflow. GradScaler alone changes the scale."""
        options = structs.LossScale(
            mode=_DYNAMIC_SCALE, scale=scale or 1, factor=1, min_scale=2.0**-126
        )
        given = None if scale is None else ctypes.byref(options)
        check(c.halay_optimizer_set_loss_scale(self.bound.handle, given))
        self._loss_scale = scale

    def report(self) -> StepReport:
        self.check_open()
        report = structs.StepReport()
        check(c.halay_last_step_report(self.bound.handle, ctypes.byref(report)))
        return StepReport(report.skipped, report.grad_norm, self._grad_scaler_scale)

    def fetch_last_norm(self) -> None:
        """The library keeps only the latest step's norm."""
        clip = self.last_clip
        if clip and clip is not self.gradients.pending_clip:
            self.last_clip = None
            clip.find_norm()

    def has_overflowed(self) -> bool:
        """A batch that was skipped for another reason must not lower the loss scale."""
        if self._flags & (Flag.HAS_OVERFLOWED | Flag.SKIPS_BATCH):
            return bool(self._flags & Flag.HAS_OVERFLOWED)
        report = self.report()
        return report.skipped and not math.isfinite(report.grad_norm)

    def gradient_norm(self, factor: float = 1.0) -> float:
        return self.report().grad_norm * factor

    # ---- Weights and state.

    @contextmanager
    def writing_weights(self, state: dict[Any, Any], updated: list[Tensor]) -> Iterator[None]:
        self.bound.set_weights()
        # The tensors are still in cache now, which they will not be after the call.
        self.bound.invalidate_graphs(updated)
        self.state.write_back(state)
        steps = c.halay_optimizer_steps_taken(self.bound.handle)
        try:
            yield
        finally:
            self.bound.copy_weights_back()
            if c.halay_optimizer_steps_taken(self.bound.handle) > steps:
                self.overlap.marks.by_index.clear()
                self.gradients.reset()
                self.state.populate(state)

    def broadcast(self, root_rank: int, state: dict[Any, Any]) -> None:
        self.gradients.begin_call(OTHER_CALL)
        self.bind_needed(state)
        with self.writing_weights(state, []):
            check(c.halay_optimizer_broadcast(self.bound.handle, root_rank))
        if any(entry.count() for entry in self.state.entries):
            self.state.populate(state)

    def gather_state(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """This skips set_weights, since the program may have swapped in other weights to save."""
        self.bound.use_current_stream(self.bound.all)
        self.state.write_back(state)
        return self.state.gather(state)


def _leading_bits(scale: float) -> int:
    """Returns as many bits of a positive float32 as fit into Intent.detail."""
    return int.from_bytes(struct.pack("<f", scale), "little") >> 7


def _is_trained(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _destroy_dropped(context: world.Context) -> None:
    """Collective. Ranks free Python objects at different times, so they must agree on these."""
    steps = context.optimizers[:]
    dropped = [int(step.gradients.optimizer() is None) for step in steps]
    counts = sum_integers(dropped, "which optimizers were dropped", global_process_set)
    for step, count in zip(steps, counts):
        if count == world.size():
            step.destroy()
