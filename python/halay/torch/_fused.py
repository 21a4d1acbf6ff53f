"""The base class of the fused optimizers: torch.optim.Optimizer's interface over halay_step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, ClassVar, NoReturn

import torch
from torch import Tensor

from halay._core import world
from halay._core.compression import COMPRESSION_CODES, Compression
from halay._core.library import c, check
from halay.torch._autograd import collectives
from halay.torch._bound_params import Algorithm, can_be_trained
from halay.torch._callers import add_missing_overflow_flag
from halay.torch._clipping import PendingClip
from halay.torch._devices import bind_gpu_of
from halay.torch._eager import eagerly
from halay.torch._fused_state import check_entry, copy_of_entry
from halay.torch._fused_step import MAX_FLOAT32, FusedStep
from halay.torch._gradients import Gradients
from halay.torch._groups import params_of, update_groups
from halay.torch._lazy import no_dispatch
from halay.torch._outfeed import Outfeed
from halay.torch._reducer import averaging_reducer
from halay.torch._report import StepReport


class FusedOptimizer(torch.optim.Optimizer):
    """Construction, step and state_dict are collective. All ranks start from rank 0's weights.

    Every subclass also takes:
      max_grad_norm             clips the averaged gradients to this global norm
      skip_grad_norm            skips a step whose norm is above this, or is not finite
      no_decay, no_adapt        regular expressions for the names of parameters that get no weight
                                decay, or in Lamb no trust ratio
      grad_dtype                torch.float32 accumulates 16-bit parameters' gradients in that type
      strategy                  "auto", or else "sharded", "hybrid" or "replicated"
      compression               hvd.Compression.bf16 or fp16, the type that gradients are sent in
      backward_passes_per_step  how many backward passes a step has; by default it is guessed
    """

    _algorithm: Algorithm
    _unsupported: ClassVar[tuple[str, ...]] = ("capturable", "differentiable")
    # This makes GradScaler leave the decision to skip to step(), where the ranks can agree on it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        *,
        skip_grad_norm: float | None = None,
        no_decay: str | Iterable[str] | None = None,
        no_adapt: str | Iterable[str] | None = None,
        grad_dtype: torch.dtype | None = None,
        _preset: str | None = None,
        strategy: str = "auto",
        compression: Any = Compression.none,
        backward_passes_per_step: int | None = None,
    ) -> None:
        if compression not in COMPRESSION_CODES:
            raise ValueError("compression must be hvd.Compression.none, fp16 or bf16")
        if grad_dtype not in (None, torch.float32):
            raise ValueError(f"grad_dtype is {grad_dtype}, but must be torch.float32 or None")
        if grad_dtype and not hasattr(Tensor, "grad_dtype"):
            raise ValueError(f"grad_dtype needs PyTorch 2.10 or later, not {torch.__version__}")
        self.skip_grad_norm, self._grad_dtype = skip_grad_norm, grad_dtype
        self._outfeeds: list[Outfeed] = []
        self._gradients = Gradients(self, averaging_reducer(compression, sparse_as_dense=True))
        self._gradients.last_pass.set_passes_per_step(backward_passes_per_step)
        # GradScaler's own found_inf tensors, when it has left the search for infinities to step().
        self._overflow_flags: list[Tensor] = []
        self._step: FusedStep | None = None
        super().__init__(params, defaults)
        if (no_decay or no_adapt) and not self._gradients.names:
            raise ValueError("no_decay and no_adapt match names, so give model.named_parameters()")
        bind_gpu_of(params_of(self.param_groups), world.context_to_communicate())
        if _preset:
            self._algorithm = self._algorithm._replace(preset=_preset)
        self._step = FusedStep(
            self._gradients, self._algorithm.preset, strategy, COMPRESSION_CODES[compression]
        )
        for list_name, patterns in ("no_decay", no_decay), ("no_adapt", no_adapt):
            if patterns is not None:
                self._step.set_patterns(list_name, patterns)
        self.broadcast(0)
        self._broadcast_frozen(self._gradients.params)
        self._step.overlap.prepare()

    @property
    def strategy(self) -> str:
        """The strategy in use: "sharded", "hybrid" or "replicated"."""
        assert self._step
        self._step.check_open()
        return str(c.halay_optimizer_strategy(self._step.bound.handle).decode())

    def _algorithm_of(self, group: dict[str, Any]) -> Algorithm:
        return self._algorithm

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns a param group's hyperparameters, under the library's names."""
        raise NotImplementedError

    def _prepare(self, max_norm: float = math.inf) -> FusedStep:
        """Passes on the groups and their hyperparameters. This is local."""
        step, groups = self._step, self.param_groups
        assert step
        step.check_open()
        limits = {group.get("max_grad_norm") or math.inf for group in groups}
        if len(limits) > 1:
            raise ValueError("max_grad_norm covers all groups, so it must be the same in each")
        for group in groups:
            if option := next(filter(group.get, self._unsupported), None):
                raise ValueError(f"the fused step has no {option}; use hvd.DistributedOptimizer")
        step.set_limits(min(max_norm, *limits), self.skip_grad_norm or 0)
        bound = [
            step.bind_group(index, self._algorithm_of(group), self._hyperparameters(group))
            for index, group in enumerate(groups)
        ]
        step.set_groups(list(zip(groups, bound)))
        return step

    # ---- Parameters.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._add_named_group(param_group)
        if not self._step:
            return
        try:
            self._prepare().bind_needed()
        except BaseException:
            self.param_groups.pop()
            raise
        for param in self.param_groups[-1]["params"]:
            collectives.broadcast_(param.data, 0, "an added parameter")

    def _add_named_group(self, group: dict[str, Any]) -> None:
        """Takes pairs from named_parameters() on any PyTorch, and in only some of the groups."""
        is_list = isinstance(group, dict) and not isinstance(group["params"], (Tensor, set))
        items = list(group["params"]) if is_list else []
        pairs = [item for item in items if isinstance(item, tuple)]
        if is_list:
            group["params"] = [item[1] if isinstance(item, tuple) else item for item in items]
        is_named = "param_names" in self.param_groups[0] if self.param_groups else bool(pairs)
        if is_named and isinstance(group, dict):
            group.setdefault("param_names", [])
        super().add_param_group(group)
        for param in filter(can_be_trained, group["params"] if self._grad_dtype else []):
            param.grad_dtype = self._grad_dtype
        self._gradients.names.update((param, name) for name, param in reversed(pairs))
        if is_named and not group["param_names"]:
            group["param_names"] = list(map(self._gradients.name_of, group["params"]))

    def _broadcast_frozen(self, params: list[Tensor]) -> None:
        """A frozen parameter is not in the library, so that it takes no memory there."""
        bound = self._prepare().bound.by_id
        for param in params:
            if id(param) not in bound and can_be_trained(param):
                collectives.broadcast_(param.data, 0, self._gradients.name_of(param))

    # ---- The step.

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Collective. Clips the averaged gradients to this global 2-norm, and returns their norm.

        The step does the clipping at no extra traffic, unless the norm is read before it.
        """
        gradients = self._gradients
        gradients.take_ownership()
        gradients.reduce_replaced()
        if gradients.pending_clip or not max_norm > 0:
            gradients.read_all()
        if not gradients.is_reducing or gradients.is_read:
            return torch.nn.utils.clip_grad_norm_(gradients.params, max_norm)
        step = self._prepare()
        step.fetch_last_norm()
        norm = torch.zeros((), device=gradients.params[0].device)
        step.last_clip = PendingClip(gradients, float(max_norm), norm)
        return norm

    def synchronize(self) -> None:
        """Collective. Averages the gradients now, as reading one of them would."""
        self._gradients.reduce_replaced()
        self._gradients.read_all()

    def no_sync(self) -> AbstractContextManager[None]:
        """Says that the backward passes inside this context are not the last before a step."""
        return self._gradients.last_pass.no_sync()

    def skip_batch(self) -> None:
        """Makes the next step() change nothing on any rank. One rank may call this alone."""
        self._gradients.skips_batch = True

    def skip_synchronize(self) -> AbstractContextManager[None]:
        """Does nothing, since a step after synchronize() gives the same result with or without."""
        return nullcontext()

    @eagerly
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages the gradients and updates the weights.

        NaN or infinity raises FloatingPointError on all ranks; on a GPU, a later call raises it.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        flags, self._overflow_flags = self._overflow_flags, []
        try:
            with no_dispatch():
                self._take_step(flags)
        except BaseException:
            # GradScaler deletes these only if step returns, and would reuse a stale scale.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        return loss

    def _take_step(self, overflow_flags: list[Tensor]) -> None:
        gradients = self._gradients
        step = self._prepare()
        step.fetch_last_norm()
        if gradients.pending_clip:
            gradients.pending_clip.apply_if_gradients_were_replaced()
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is not None and not overflow_flags:
            overflow_flags = add_missing_overflow_flag()
        scale = 1.0 if grad_scale is None else float(grad_scale)
        inputs = step.exchange_flags(None if found_inf is None else scale, bool(found_inf))
        clip, gradients.pending_clip = gradients.pending_clip, None
        if clip:
            # The limit stays finite, because the library computes a norm only if it clips.
            self._prepare(min(clip.max_norm / scale, MAX_FLOAT32))
        step.run(inputs, self.state)
        if clip:
            clip.take_norm_from(partial(step.gradient_norm, scale))
        if overflow_flags and step.has_overflowed():
            for flag in overflow_flags:
                flag.fill_(1)

    @property
    def grad_norm(self) -> float:
        """The last step's global gradient norm, before clipping; NaN if it computed none."""
        assert self._step
        return self._step.gradient_norm()

    @property
    def step_report(self) -> StepReport:
        """On a GPU, this waits for the step's norm."""
        assert self._step
        return self._step.report() if self._step.has_stepped else StepReport(False, math.nan, 1.0)

    def add_outfeed(
        self,
        mode: str = "statistics",
        filters: str | Iterable[str] | None = None,
        every_steps: int = 1,
        capacity_bytes: int = 256 << 20,
    ) -> Outfeed:
        """Starts recording on this rank. `mode` may also be "before_apply" or "after_compute".

        Only the keys that contain one of the `filters` are kept.
        """
        feed = Outfeed(self._prepare().bound, mode, filters, every_steps, capacity_bytes)
        self._outfeeds.append(feed)
        return feed

    def remove_outfeeds(self) -> None:
        """Stops the recording. The records so far can still be dequeued."""
        check(c.halay_optimizer_remove_outfeeds(self._prepare().bound.handle))
        self._remove_outfeed_hooks()

    def _remove_outfeed_hooks(self) -> None:
        while self._outfeeds:
            self._outfeeds.pop()._remove_hooks()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.before_zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    @contextmanager
    def _while_joined(self) -> Iterator[None]:
        """A rank in hvd.join() takes the others' steps inside the library."""
        step = self._prepare()
        step.fetch_last_norm()
        with step.writing_weights(self.state, self._gradients.params):
            yield
        step.overlap.allreduces.end_join()

    # ---- State.

    def broadcast(self, root_rank: int) -> None:
        """Gives every rank the root's weights, state and hyperparameters."""
        groups = self.param_groups
        own = [{key: group[key] for key in group if key != "params"} for group in groups]
        update_groups(groups, collectives.broadcast_object(own, root_rank, "hyperparameters"))
        self._prepare().broadcast(root_rank, self.state)

    def state_dict(self) -> dict[str, Any]:
        """Collective. Every rank gets the whole state, in PyTorch's format."""
        sharded = self.state

        def gather(_: object) -> None:
            self.state = defaultdict(dict, self._prepare().gather_state(sharded))

        def restore(*_: object) -> None:
            self.state = sharded

        # `gather` runs after the program's pre-hooks, and `restore` before its post-hooks.
        before = self.register_state_dict_pre_hook(gather)
        after = self.register_state_dict_post_hook(restore, prepend=True)
        try:
            with before, after:
                return super().state_dict()
        finally:
            restore()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads state saved on any number of ranks, or by the PyTorch optimizer of this name."""
        self._prepare()
        earlier = self.param_groups, self.state
        entries: dict[Any, Any] = {}

        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            rest = dict(saved["state"])
            for saved_group, group in zip(saved["param_groups"], earlier[0]):
                slots = self._algorithm_of(group).slots
                for index, param in zip(saved_group["params"], group["params"]):
                    if entry := rest.pop(index, None):
                        check_entry(self._gradients.name_of(param), param, entry, slots)
                        entries[param] = copy_of_entry(entry, param, slots)
            return {**saved, "state": rest}

        def install(_: object) -> None:
            for group, before in zip(self.param_groups, earlier[0]):
                group.update({key: value for key, value in before.items() if key not in group})
                # A state that was saved without clipping does not turn off the constructor's.
                group["max_grad_norm"] = group.get("max_grad_norm") or before.get("max_grad_norm")
            try:
                self._prepare()
            except ValueError:
                self.param_groups, self.state = earlier
                raise
            self.state.update(entries)

        before = self.register_load_state_dict_pre_hook(take_state)
        with before, self.register_load_state_dict_post_hook(install, prepend=True):
            super().load_state_dict(state_dict)

    def close(self) -> None:
        """Collective. Frees the optimizer's state now; the weights stay valid."""
        if self._step and self._step.bound.is_open():
            self._step.destroy()
        self._remove_outfeed_hooks()
        self._gradients.close()
        self.state.clear()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a fused optimizer cannot be copied or pickled; save its state_dict()")
