"""Reduces an optimizer's gradients when the program first reads one.

p.grad stays PyTorch's, but each backward pass makes it lazy. If nothing reads it, the optimizer's
step reduces it. Otherwise the read reduces all of the optimizer's gradients in place, so the
program sees what it would under DDP. A rank that does not read takes part from its next step,
collective or hvd.join(), and its gradients stay lazy. Such a read is called partial.

Averaging is linear, so a further pass may add to averaged gradients, and they are averaged again.
If no pass follows, the step uses the gradients of the ranks that read, which may have clipped them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay._core import handles, world
from halay._core.errors import HorovodInternalError
from halay._core.reductions import Average
from halay._rendezvous import check_for_late_process_group
from halay.torch import _callers, _intents, _progress, _requests
from halay.torch._autograd import collectives
from halay.torch._gradient_record import GradientRecord
from halay.torch._hooks import Hooks, registry
from halay.torch._intents import (
    JOINED,
    READ,
    READ_OLD,
    REPLACE,
    REQUESTS,
    STEP,
    TEST_FOR_NONE,
    WAIT,
    Flag,
    Intent,
)
from halay.torch._lazy import Lazy, no_dispatch
from halay.torch._reducer import Reducer
from halay.torch._sample_weights import SampleWeight, total_of_all_ranks
from halay.torch._unused import is_watched

_UNEQUAL_READS = (
    "rank {} changed or dropped gradients that it had read, but another rank had not read them at "
    "the same point. Read them on every rank after the same number of backward passes, or call "
    "optimizer.synchronize() on every rank first"
)


@dataclass
class _Reduction:
    """What has happened since the gradients were last reduced, up to the next pass or step."""

    may_accumulate: bool  # Only a plain average over all ranks may be averaged again.
    is_read: bool = False
    is_partial: bool = False
    # This rank had made no pass, so its program saw None for gradients that other ranks had.
    lacked_gradients: bool = False
    # hvd.ReproducibleLoader has made these gradients, and averaging them again could round them.
    is_averaged_by_loader: bool = False
    # This has the gradients as the read left them.
    record: GradientRecord = field(default_factory=GradientRecord)


class Gradients(Hooks):
    def __init__(self, optimizer: Optimizer, reducer: Reducer) -> None:
        self.reducer, self.process_set = reducer, reducer.process_set
        self.context = world.context_to_communicate()
        if world.size() == 1 and self.context.comm is None:
            check_for_late_process_group()
        self.number = next(self.process_set.optimizer_numbers)
        self.has_peers = len(self.process_set.members()) > 1 and bool(self.process_set.included())
        super().__init__(optimizer, self.has_peers)
        if self.has_peers:
            self.context.on_needed = (
                _intents.EXCHANGE_NAME.encode(),
                _requests.take_part_while_waiting,
            )

        # This waits for the allreduces that started during the backward pass, given whether to
        # drop their results. It returns the ids of the parameters whose gradients are done.
        self.finish_overlap: Callable[[bool], set[int]] | None = None
        self.pending_clip: Any = None  # a PendingClip
        self.sample_weight = SampleWeight()
        self.skips_batch = False  # This lasts until the next step, even over zero_grad().
        # This is true if a pass or a zeroing has come since the last step. Lazy gradients are then
        # the next step's.
        self._are_for_next_step = False
        # This counts the passes since the last step, even dropped ones. Reads with equal counts
        # share one allreduce.
        self._pass_count = 0
        # One parameter and its gradient's version show whether the last step's gradients remain.
        self._used_gradient: tuple[Tensor, int] | None = None
        self._reduction: _Reduction | None = None
        self._has_dropped_partial_read = False
        self._is_in_micro_batches = False

    @property
    def is_averaged_by_loader(self) -> bool:
        return self._reduction is not None and self._reduction.is_averaged_by_loader

    @property
    def is_reduced(self) -> bool:
        return self._reduction is not None

    @property
    def is_read(self) -> bool:
        return self._reduction is not None and self._reduction.is_read

    @property
    def has_unreduced_pass(self) -> bool:
        return self._are_for_next_step and not self.is_reduced

    @property
    def has_read_all(self) -> bool:
        """Whether this rank has read every reduced gradient, so that the step may use its own."""
        return self.is_read and self._reduction is not None and not self._reduction.lacked_gradients

    def start_reducing(self) -> None:
        if not self.is_reducing and self.context.is_open and self.process_set.included():
            self.is_reducing = True
            self._set_params(self.listed)
            self.refresh_params()

    def reset(self) -> None:
        """Call this once a step has used the gradients."""
        _progress.steps += 1
        self.skips_batch = False
        self.last_pass.end_batch()
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        if self._reduction and not self._reduction.is_read:
            _end_laziness(self._reduction.record.grads)
        with no_dispatch():
            pairs = ((param, param.grad._version) for param in self.owned if param.grad is not None)
            self._used_gradient = next(pairs, None)
        self._are_for_next_step = self._has_dropped_partial_read = False
        self._pass_count, self._reduction = 0, None
        self.sample_weight = SampleWeight()
        self.unwatch()

    def _close(self) -> None:
        self.finish_overlap = self.pending_clip = self._reduction = self._used_gradient = None
        super()._close()

    # ---- Backward passes and zeroing.

    def on_new_pass(self, param: Tensor) -> None:
        if not self.context.is_open:
            self.last_pass.on_ready = None
        clip, self.pending_clip = self.pending_clip, None
        self._check_pass_after_read(param)
        if clip and clip.has_any_gradient():
            raise RuntimeError(
                "backward() came between optimizer.clip_grad_norm_() and step(); clip after the "
                "last pass, or use torch.nn.utils.clip_grad_norm_"
            )
        self._pass_count += 1
        self.sample_weight.note_pass()
        self._are_for_next_step, self._used_gradient = True, None

    def _check_pass_after_read(self, param: Tensor) -> None:
        """Refuses a pass after a lone reader's edit, or onto what must not be reduced again."""
        last, self._reduction = self._reduction, None
        has_dropped, self._has_dropped_partial_read = self._has_dropped_partial_read, False
        if has_dropped:
            raise RuntimeError(_UNEQUAL_READS.format(world.rank()))
        if last and not last.may_accumulate and last.record.is_any_kept():
            raise RuntimeError(
                "backward() added to gradients that were read or synchronized, which is wrong "
                "with hvd.weighted, with op=hvd.Sum or while a rank is in hvd.join(); read them "
                "only after the last pass"
            )
        if last and last.is_partial:
            earlier = last.record
            if earlier.has_other_values(param.grad) or list(earlier.changed(param.grad)):
                raise RuntimeError(_UNEQUAL_READS.format(world.rank()))

    def on_pass_without(self, reached: Hooks) -> None:
        """Another rank's pass may have reached both optimizers, and one clip may cover both."""
        is_peer = isinstance(reached, Gradients) and reached.process_set is self.process_set
        if not is_peer or not self.context.is_open or self.is_reduced:
            return
        if self._used_gradient:
            param, version = self._used_gradient
            with no_dispatch():
                if param.grad is not None and param.grad._version == version:
                    return
        self._are_for_next_step = True
        self.make_lazy()

    def on_zeroing(self, grad: Tensor) -> None:
        if self.pending_clip:
            self.read(grad)
        self._are_for_next_step = True
        self.sample_weight.zeroed.add(id(grad))

    def before_zero_grad(self, set_to_none: bool) -> None:
        self.take_ownership()
        has_dropped = self._has_dropped_partial_read or self._is_partial_read()
        passes = self._pass_count
        self.last_pass.on_zero_grad()
        self._forget_gradients()
        self.pending_clip, self._has_dropped_partial_read = None, has_dropped
        self._pass_count = passes
        for param in [] if set_to_none else self.params:
            if isinstance(param.grad, Lazy):
                param.grad.__class__ = Tensor  # type: ignore[assignment]

    def _is_partial_read(self) -> bool:
        return self._reduction is not None and self._reduction.is_partial

    # ---- For hvd.ReproducibleLoader, which sums the gradients itself.

    def begin_micro_batches(self) -> None:
        if self.is_averaged_by_loader and any(param.grad is not None for param in self.params):
            raise RuntimeError(
                "a batch of hvd.ReproducibleLoader would replace the gradients of the one before; "
                "call step() or zero_grad() between them"
            )
        self.start_reducing()
        self.before_zero_grad(set_to_none=True)
        for param in self.params:
            param.grad = None
        self._is_in_micro_batches = True

    def end_micro_batches(self) -> None:
        self._is_in_micro_batches = False
        self._reduction = _Reduction(may_accumulate=False, is_averaged_by_loader=True)
        self.end_read()

    def _check_not_in_micro_batches(self) -> None:
        if self._is_in_micro_batches:
            raise RuntimeError(
                "the gradients are incomplete until the loop over a batch of "
                "hvd.ReproducibleLoader has run to its end; read them, clip them and step "
                "after that loop"
            )

    # ---- Reading.

    def read(self, grad: Tensor) -> None:
        """Reduces the gradient. If it is one of the next step's, this reduces all of those."""
        self._check_not_in_micro_batches()
        self.refresh_params()
        if self._are_for_next_step or self.is_reduced or self.pending_clip:
            # Since the backward pass, another optimizer may have taken over the parameter.
            owners = (one for one in registry[:] if any(param.grad is grad for param in one.owned))
            owner = next(owners, None)
            if owner and owner.is_reducing:
                owner.read_all()
                return
        index = next((i for i, param in enumerate(self.params, 1) if param.grad is grad), 0)
        own = Intent(READ_OLD, self.number, 0, index)
        intents = _requests.exchange_and_take_part(own, self.process_set)
        if difference := _intents.describe_difference(own, intents, self.process_set):
            raise HorovodInternalError(
                f"{difference}. Read gradients between backward() and step(), or on every rank "
                "in the same order"
            )
        options = self.reducer.options
        handles.synchronize(collectives.start(options, grad, "an old gradient", self.process_set))
        _end_laziness([grad])

    def read_all(self) -> None:
        self._check_not_in_micro_batches()
        _check_clipped_gradients()
        self.take_ownership()
        while self.is_reducing and not self.is_read:
            own = Intent(READ, self.number, 0, self._pass_count)
            _requests.exchange_and_take_part(own, self.process_set)

    def reduce_replaced(self) -> None:
        """Collective if the program has assigned gradients since it read them."""
        last = self._reduction
        if last and last.is_read:
            reduced = set(map(id, [*last.record.grads, None]))
            if any(id(param.grad) not in reduced for param in self.params):
                self.make_equal(may_differ=True, action=REPLACE)

    def test_for_none(self) -> None:
        """Afterwards p.grad is None only where no rank has a gradient. Nothing is reduced."""
        while self._watched and not self._is_in_micro_batches:
            own = Intent(TEST_FOR_NONE, self.number, 0, self._pass_count)
            _requests.exchange_and_take_part(own, self.process_set)

    def fill_in(self) -> None:
        """Collective. Gives this rank lazy zeros for the gradients that only other ranks have."""
        self.refresh_params()
        missing = [param for param in self.params if param.grad is None]
        with no_dispatch():
            self.reducer.fill_in(self.params, self._name())
        for param in missing:
            if param.grad is not None:
                self.make_one_lazy(param.grad)
        self._are_for_next_step = True

    def _name(self) -> str:
        return f"the gradients of optimizer {self.number}"

    def take_part(self, request: Intent, intents: list[Intent]) -> None:
        """Collective. Some rank reads this optimizer's gradients, or tests one for None."""
        states = _requests.exchange_for_read(*self._state(), self.process_set)
        if request.action == READ:
            self._take_part_in_read(intents, states)
            return
        self.fill_in()
        if intents[self.process_set.rank() or 0] == request:
            self.unwatch()

    def _take_part_in_read(self, intents: list[Intent], states: list[Intent]) -> None:
        """Collective. The readers with the fewest passes get the result.

        The other readers try again, because those ranks may still add to their gradients. `states`
        has each rank's flags and sample weight for this optimizer.
        """
        flags = _intents.all_flags(states)
        self._check_unedited(flags)
        if flags & Flag.IS_UNREDUCED:
            missing = [one for one in self.params if one.grad is None and not is_watched(one)]
            reduction = self._reduce(intents, total_of_all_ranks(states))
            reduction.lacked_gradients = any(param.grad is not None for param in missing)
        reads = [one for one in intents if one[:2] == (READ, self.number)]
        fewest = min(one.detail for one in reads)
        readers = [one for one in reads if one.detail == fewest or not flags & Flag.IS_UNREDUCED]
        if intents[self.process_set.rank() or 0] in readers:
            self.end_read(len(readers) < sum(one.action != JOINED for one in intents))
        elif flags & Flag.IS_UNREDUCED:
            reduction.is_partial = True
            reduction.record = GradientRecord(self.params)
            for grad in reduction.record.grads:
                self.make_one_lazy(grad)

    def _reduce(
        self, intents: list[Intent], total_weight: float, reader_count: int = 0
    ) -> _Reduction:
        """Collective. Reducer.run describes `reader_count`."""
        if total_weight and self.reducer.op != Average:
            raise ValueError("hvd.weighted needs an optimizer with op=hvd.Average")
        self.refresh_params()
        has_joined_ranks = any(one.action == JOINED for one in intents)
        params = self.params
        with no_dispatch(), torch.no_grad():
            # A rank that has joined may have sent gradients that it then dropped.
            if self.finish_overlap and (done := self.finish_overlap(has_joined_ranks)):
                params = [param for param in params if id(param) not in done]
            self.reducer.run(params, self._name(), reader_count)
            grads = [param.grad for param in self.params if param.grad is not None]
            if total_weight and grads:
                torch._foreach_mul_(grads, len(intents) / total_weight)
        self.sample_weight.total = 0.0
        self.last_pass.end_batch()
        self._has_dropped_partial_read = False
        self._reduction = _Reduction(
            self.reducer.op == Average and not has_joined_ranks and not total_weight
        )
        return self._reduction

    def end_read(self, is_partial: bool = False) -> None:
        """Hands the reduced gradients to the program."""
        reduction = self._reduction
        assert reduction
        reduction.is_read, reduction.is_partial = True, is_partial
        self.unwatch()
        reduction.record = GradientRecord(self.params, has_checksums=is_partial)
        _end_laziness(reduction.record.grads)
        clip, self.pending_clip = self.pending_clip, None
        if clip:
            clip.apply()

    def _state(self) -> tuple[int, float]:
        """Returns this rank's flags and its sample weight."""
        weight = self.sample_weight
        if weight.total:
            weight.forget_if_dropped(self.params)
        flags = weight.flags | Flag.SKIPS_BATCH * self.skips_batch
        if self._reduction is None:
            flags |= Flag.IS_UNREDUCED | Flag.HAS_READ * self._has_dropped_partial_read
        else:
            flags |= Flag.HAS_READ * self.is_read | Flag.HAS_READ_ALL * self.has_read_all
        return flags, weight.total

    def _check_unedited(self, flags: int) -> None:
        """Collective. Another rank's further pass must not be averaged with clipped gradients."""
        if flags & Flag.SKIPS_BATCH or not (flags & Flag.IS_UNREDUCED and flags & Flag.HAS_READ):
            return

        def is_edit(param: Tensor) -> bool:
            # Dropping or zeroing after a read by all ranks is no edit, because every rank does it.
            grad = param.grad
            return self._is_partial_read() or (grad is not None and bool(grad.to_dense().any()))

        last, has_edited = self._reduction, self._has_dropped_partial_read
        if last and last.is_read:
            with no_dispatch():
                has_edited = any(map(is_edit, last.record.changed()))
            has_edited = has_edited or last.record.has_other_values()
        ranks = self.process_set.members()
        own = [int(has_edited and rank == world.rank()) for rank in ranks]
        edits = _intents.sum_integers(own, "edits after a read", self.process_set)
        if any(edits):
            raise HorovodInternalError(_UNEQUAL_READS.format(ranks[edits.index(1)]))

    # ---- The optimizer's own calls.

    def begin_call(
        self, action: str, get_flags: Callable[[], int] = lambda: 0, detail: int = 0
    ) -> list[Intent]:
        """Collective. Takes part in other ranks' reads until all ranks have come to this call."""
        self._check_not_in_micro_batches()
        # During a step, another thread may still submit the collective that a rank waits for.
        reasons_to_retry = (*REQUESTS, WAIT) if action == STEP else REQUESTS
        batch = _progress.batch.number if action == STEP else 0
        while True:
            flags, weight = self._state()
            own = Intent(action, self.number, flags | get_flags(), detail, weight, batch)
            if not self.is_reducing:
                return [own]
            intents = _requests.exchange_and_take_part(own, self.process_set)
            if not any(one.action in reasons_to_retry for one in intents):
                break
        if difference := _intents.describe_difference(own, intents, self.process_set):
            raise HorovodInternalError(
                f"{difference}. All ranks must call state_dict(), read optimizer.state, assign "
                "gradients and step their optimizers together"
            )
        if len({one.batch for one in intents} - {0}) > 1:
            raise HorovodInternalError(
                "the ranks step on different batches of their hvd.Sampler. Every rank must take "
                "every batch and call step(), even after skip_batch()"
            )
        self._check_unedited(_intents.all_flags(intents))
        return intents

    def make_equal(self, may_differ: bool, action: str = STEP) -> int:
        """Collective. Afterwards all ranks have the same gradients, which are reduced only once.

        `may_differ` says that the program may have edited the reduced gradients on this rank alone.
        The result has the flags of all ranks.
        """

        def get_flags() -> int:
            last = self._reduction
            if last is None or not last.is_read or last.is_averaged_by_loader:
                return 0
            return Flag.MAY_DIFFER * (may_differ or not last.record.are_all_kept())

        self.take_ownership()
        intents = self.begin_call(action, get_flags)
        flags = _intents.all_flags(intents)
        are_readers = [
            bool(one.flags & Flag.HAS_READ_ALL) for one in intents if one.action != JOINED
        ]
        if flags & Flag.IS_UNREDUCED:
            self._reduce(intents, total_of_all_ranks(intents))
        elif any(are_readers) and (not all(are_readers) or flags & Flag.MAY_DIFFER):
            for param in [] if self.has_read_all else self.params:
                param.grad = None
            self._reduce(intents, 0, sum(are_readers))
        self.end_read()
        return flags


def _refuse_second_order(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "a gradient from backward(create_graph=True) was averaged over the ranks, so it cannot be "
        "differentiated again; take it from torch.autograd.grad, and average it with hvd.allreduce"
    )


def _end_laziness(grads: Sequence[Tensor]) -> None:
    for grad in grads:
        if issubclass(type(grad), Lazy):
            grad.__class__ = Tensor
        if grad.requires_grad:
            grad.register_hook(_refuse_second_order)


def _check_clipped_gradients() -> None:
    """DDP averages a whole model's gradients, but Halay knows only its optimizers' parameters."""
    others = {id(param) for param in _callers.params_being_clipped() if param.grad is not None}
    if others and others - {id(param) for one in registry[:] for param in one.params}:
        raise ValueError(
            "clip_grad_norm_ was given parameters that are in no Halay optimizer, so their "
            "gradients are not averaged; freeze them with requires_grad_(False), leave them out, "
            "or add them to the optimizer with lr=0"
        )
