"""DistributedOptimizer, which makes any PyTorch optimizer allreduce its gradients before a step."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay._core import world
from halay._core.compression import Compression
from halay._core.handles import ALLREDUCE
from halay._core.operations import reduce_options
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average
from halay.torch import _progress
from halay.torch._autograd import collectives
from halay.torch._callers import is_attribute_read_by_scaler, scale_of_scaler
from halay.torch._devices import bind_gpu_of
from halay.torch._eager import eagerly, is_compiling
from halay.torch._fused import FusedOptimizer
from halay.torch._gradients import Gradients
from halay.torch._groups import params_of, update_groups
from halay.torch._intents import STEP, Flag, all_flags
from halay.torch._overlap import EarlyAllreduces
from halay.torch._reducer import Reducer
from halay.torch._replicas import TorchReplicaCheck
from halay.torch._report import StepReport


class _BatchSkipped(Exception):
    """Ends a step before the wrapped optimizer updates, even from inside its closure."""


@dataclass
class _StepState:
    """This is a separate object, so that writes through Lightning's proxy reach the optimizer."""

    synchronized_by: str = ""
    skips_synchronize: bool = False
    flags_for_scaler: int = 0  # those of all ranks, from the reduction that GradScaler has set off
    # These are for step_report. Tensors stay unread, since reading would wait for the GPU.
    was_skipped: Tensor | bool = False
    loss_scale: float = 1.0
    norm: Tensor | float = math.nan
    next_norm: Tensor | float = math.nan


class _Distributed(Optimizer):
    """A mixin that DistributedOptimizer puts before the wrapped optimizer's class in the MRO."""

    _gradients: Gradients
    _replica_check: TorchReplicaCheck
    _overlap: EarlyAllreduces
    op: int
    process_set: ProcessSet
    _step_state: _StepState
    # Unlike PyTorch's hooks, these also run after a skipped batch.
    _after_step: tuple[Callable[[], None], ...] = ()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        # GradScaler fails on a rank that has no gradient at all, so that rank must get the others'.
        # It has no hook, but it reads param_groups first, so that read triggers the reduction.
        if not is_compiling() and is_attribute_read_by_scaler():
            state = self._step_state
            if self._gradients.has_unreduced_pass or state.synchronized_by != "program":
                state.flags_for_scaler, self._gradients.skips_batch = self._reduce(), False
            state.synchronized_by = "scaler"
            # On an overflow, GradScaler never calls step(), so the batch may end here.
            _progress.steps += 1
            state.was_skipped, state.norm = True, math.nan
            state.loss_scale = scale_of_scaler() or 1.0
        try:
            return self.__dict__["param_groups"]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError("param_groups") from None  # A proxy then asks its optimizer.

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.__dict__["param_groups"] = groups

    @property
    def backward_passes_per_step(self) -> int:
        return self._gradients.last_pass.passes_per_step or 1

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int | None) -> None:
        self._gradients.last_pass.set_passes_per_step(passes)

    def no_sync(self) -> AbstractContextManager[None]:
        """Says that the backward passes inside this context are not the last before a step."""
        return self._gradients.last_pass.no_sync()

    @eagerly
    def _reduce(self) -> int:
        """Returns the flags of all ranks."""
        if not self._gradients.is_reducing:
            return Flag.SKIPS_BATCH * self._gradients.skips_batch
        # As in Horovod, ranks may edit their gradients differently after synchronize().
        flags = self._gradients.make_equal(may_differ=self._step_state.synchronized_by == "program")
        self._prepare_overlap()
        return flags

    def _prepare_overlap(self) -> None:
        if self._overlap.prepare():
            self._gradients.last_pass.on_ready = self._overlap.on_ready

    def synchronize(self) -> None:
        """Collective. Reduces the gradients now, as reading one of them would."""
        self._reduce()
        self._step_state.synchronized_by = "program"

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Collective. Clips the reduced gradients to this global 2-norm, and returns their norm."""
        self._gradients.reduce_replaced()
        self._gradients.read_all()
        state = self._step_state
        state.next_norm = torch.nn.utils.clip_grad_norm_(params_of(self.param_groups), max_norm)
        return state.next_norm

    def skip_batch(self) -> None:
        """Makes the next step() change nothing on any rank. One rank may call this alone."""
        self._gradients.skips_batch = True

    @property
    def step_report(self) -> StepReport:
        """The norm is the one that optimizer.clip_grad_norm_ found."""
        state = self._step_state
        return StepReport(bool(state.was_skipped), float(state.norm), state.loss_scale)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this context, step() uses the gradients as synchronize() has left them."""
        self._step_state.skips_synchronize = True
        try:
            yield
        finally:
            self._step_state.skips_synchronize = False

    def _synchronize_for_step(self) -> None:
        gradients = self._gradients
        state = self._step_state
        by = "" if gradients.has_unreduced_pass else state.synchronized_by
        if by == "program" and not state.skips_synchronize:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(), which may send the gradients twice; "
                "put the step inside `with optimizer.skip_synchronize():`",
                stacklevel=3,
            )
        if not by or (by == "program" and not state.skips_synchronize):
            flags = self._reduce()
        else:
            flags = all_flags(eagerly(gradients.begin_call)(STEP))
        if state.synchronized_by == "scaler":
            flags |= state.flags_for_scaler
        state.synchronized_by, state.flags_for_scaler = "", 0
        # GradScaler leaves the skipping to an optimizer that has `fused=True`.
        state.was_skipped = bool(flags & Flag.SKIPS_BATCH) or getattr(self, "found_inf", False)
        state.norm, state.next_norm = state.next_norm, math.nan
        gradients.reset()
        if flags & Flag.SKIPS_BATCH:
            raise _BatchSkipped

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def evaluate() -> Any:
            assert closure is not None
            loss = closure()
            self._synchronize_for_step()
            if isinstance(self, torch.optim.LBFGS) and self._gradients.has_peers:
                # LBFGS's line search branches on the loss, and all ranks must branch alike.
                loss = torch.as_tensor(loss).detach()
                return collectives.allreduce(loss, op=self.op, process_set=self.process_set)
            return loss

        try:
            if closure is None:
                self._synchronize_for_step()
            result = super().step() if closure is None else super().step(evaluate)
        except _BatchSkipped:
            result = None
        if self._gradients.has_peers:
            self._replica_check.after_step(self._named_parameters)
        for hook in self._after_step:
            hook()
        return result

    def _named_parameters(self) -> list[tuple[str, Tensor]]:
        return [(repr(self._gradients.name_of(param)), param) for param in self._gradients.params]

    # This stops PyTorch from adding step hooks here; the wrapped class's step already runs them.
    step.hooked = True  # type: ignore[attr-defined]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Updates the group dicts in place, since the wrapped optimizer's scheduler shares them."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        update_groups(groups, self.param_groups)
        self.param_groups = groups

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle has the wrapped optimizer's class, and does not reduce gradients."""
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        if self._step_state.synchronized_by == "scaler":
            self._gradients.skips_batch = False  # GradScaler has skipped that step itself.
        self._step_state.synchronized_by, self._step_state.next_norm = "", math.nan
        self._gradients.before_zero_grad(bool(keywords.get("set_to_none", all(arguments))))
        super().zero_grad(*arguments, **keywords)

    @contextmanager
    def _while_joined(self) -> Iterator[None]:
        yield
        self._overlap.end_join()


def _read_names(optimizer: Optimizer, named_parameters: Iterable[Any] | None) -> list[Any]:
    """Returns pairs of a parameter and its name. A parameter's first name comes last."""
    if named_parameters is None:
        named = (zip(one["params"], one.get("param_names", [])) for one in optimizer.param_groups)
        return [pair for pairs in named for pair in pairs]
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError(
            "named_parameters must be (name, parameter) pairs, as from model.named_parameters()"
        )
    repeated = [name for name, uses in Counter(name for name, _ in pairs).items() if uses > 1]
    if repeated:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {id(param) for _, param in pairs}
    for i, group in enumerate(optimizer.param_groups):
        for j, param in enumerate(group["params"]):
            if id(param) not in names:
                raise ValueError(f"named_parameters lacks parameter {j} of group {i}")
    return [(param, name) for name, param in reversed(pairs)]


def _check_groups(groups: object) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    members = [one for group in groups for one in group] if isinstance(groups, list) else [None]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("groups must be a number from 1, or a list of lists of parameters")
    if len(set(map(id, members))) < len(members):
        raise ValueError("groups has a parameter twice")


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int | None = None,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> _Distributed:
    """Returns an optimizer of the same class and state that first reduces the ranks' gradients.

    Between GPUs or hosts, the allreduces start during a step's last backward pass, which is guessed
    from earlier steps unless `backward_passes_per_step` is given. `groups`, a count or lists of
    parameters, says which gradients go together.
    """
    if averages_gradients(optimizer):
        raise ValueError(
            f"this {type(optimizer).__name__} averages gradients already; use it as it is"
        )
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    if num_groups:
        warnings.warn("num_groups is now called groups", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    _check_groups(groups)
    factors = 1 / gradient_predivide_factor, gradient_predivide_factor
    options = reduce_options(ALLREDUCE, op, *factors, in_place=True)

    result = object.__new__(type(optimizer))
    vars(result).update(vars(optimizer))
    names = _read_names(optimizer, named_parameters)
    reducer = Reducer(options, op, compression, sparse_as_dense, process_set)
    return make_distributed(result, names, reducer, backward_passes_per_step, groups)


def averages_gradients(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, (FusedOptimizer, _Distributed))


def make_distributed(
    optimizer: Optimizer,
    names: Iterable[tuple[Tensor, str]],
    reducer: Reducer,
    backward_passes_per_step: int | None = None,
    groups: int | list[list[Tensor]] | None = None,
) -> _Distributed:
    """Changes the optimizer's class in place, and returns the optimizer."""
    base = type(optimizer)
    optimizer.__class__ = type(base.__name__, (_Distributed, base), {})
    assert isinstance(optimizer, _Distributed)
    # An LR scheduler patches `step` on the instance, and that patch calls the old class's step.
    vars(optimizer).pop("step", None)
    optimizer._step_state = _StepState()
    optimizer._gradients = gradients = Gradients(optimizer, reducer)
    gradients.names.update(names)
    optimizer._replica_check = TorchReplicaCheck(reducer.process_set)
    optimizer.op, optimizer.process_set = reducer.op, reducer.process_set
    optimizer.set_backward_passes_per_step(backward_passes_per_step)
    optimizer._overlap = EarlyAllreduces(gradients, groups)
    if gradients.has_peers:
        # Binding now lets the library allocate before a backward pass can fill the GPU.
        bind_gpu_of(params_of(optimizer.param_groups), world.current_context())
        gradients.take_ownership()
        optimizer._prepare_overlap()
    return optimizer
