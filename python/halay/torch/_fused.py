"""The base class of the fused optimizers: torch.optim.Optimizer's interface over halay_step."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Callable, ClassVar, NoReturn

import torch
from torch import Tensor

from halay._core import world
from halay._core.compression import COMPRESSION_CODES, Compression
from halay._core.errors import HorovodInternalError
from halay._core.library import c, check, create, encode
from halay._core.reductions import Sum
from halay._core.structs import OptimizerOptions, StepReport
from halay.torch import _fused_state
from halay.torch._adapter import current_stream
from halay.torch._autograd import collectives
from halay.torch._bound_param import BoundParam, overlapping
from halay.torch._devices import bind_gpu_of, check_gpu
from halay.torch._eager import eagerly

_TRAINED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class FusedOptimizer(torch.optim.Optimizer):
    """Construction, step and state_dict are collective. All ranks start from rank 0's weights.

    Every subclass also takes:
      max_grad_norm             clips the averaged gradients to this global norm
      strategy                  "sharded", or "replicated" to keep all state on every rank
      compression               hvd.Compression.bf16 or fp16, the type that gradients are sent in
      backward_passes_per_step  overlaps the reduction with the last of that many backward passes;
                                the program must then not touch the gradients before the step
    """

    _preset: str
    # Maps each key of a parameter's state in PyTorch to the name of the library's state slot.
    _slots: ClassVar[dict[str, str]]
    _unsupported: ClassVar[tuple[str, ...]] = ("capturable", "differentiable")
    # This makes GradScaler leave the decision to skip to step(), where the ranks can agree on it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        *,
        strategy: str = "sharded",
        compression: Any = Compression.none,
        backward_passes_per_step: int | None = None,
    ) -> None:
        if compression not in COMPRESSION_CODES:
            raise ValueError("compression must be hvd.Compression.none, fp16 or bf16")
        if backward_passes_per_step is not None and backward_passes_per_step < 1:
            raise ValueError("backward_passes_per_step must be at least 1, or None")
        self._context = world.context_to_communicate()
        self._passes_per_step = backward_passes_per_step
        self._bound_params: dict[int, BoundParam] = {}
        self._untrainable: dict[str, Tensor] = {}
        self._synced_groups: list[object] = []
        self._handle = 0
        groups, self._names = _split_names(params)
        super().__init__(groups, defaults)
        bind_gpu_of(params_of(self.param_groups), self._context)
        options = OptimizerOptions(
            strategy=encode(strategy), compression=COMPRESSION_CODES[compression]
        )
        self._handle = create(
            c.halay_optimizer_create,
            self._context.handle,
            encode(self._preset),
            ctypes.byref(options),
        )
        self._add_params(0)
        self.broadcast(0)

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns a param group's hyperparameters, under the library's names."""
        raise NotImplementedError

    def _open_handle(self) -> int:
        if not self._handle or world.context_to_communicate() is not self._context:
            raise HorovodInternalError("this optimizer was closed, or made before hvd.shutdown()")
        return self._handle

    # ---- Parameters.

    def _add_params(self, first_group: int) -> None:
        handle, untrainable = self._open_handle(), dict(self._untrainable)
        self._sync_hyperparameters()
        params = params_of(self.param_groups[first_group:])
        new = {id(one): one for one in params if one.is_cuda and one.layout is torch.strided}
        shared = overlapping([*new.values(), *(one.weights for one in self._bound_params.values())])
        try:
            added = [
                bound
                for index in range(first_group, len(self.param_groups))
                for bound in self._bind_group(index, shared)
            ]
            self._sync_stream(added)
            check(c.halay_optimizer_commit(handle))
        except BaseException:
            c.halay_optimizer_roll_back(handle)
            self._untrainable = untrainable
            raise
        for bound in added:
            bound.bind_memory()
            self._bound_params[id(bound.param)] = bound
            self._register_hook(bound.param)
            if self._context.gpu >= 0:
                # A rank in hvd.join() steps even an optimizer that Python has already freed.
                self._context.adopted.setdefault(handle, []).append((bound.weights, bound.grad))

    def _bind_group(self, index: int, shared: set[int]) -> Iterator[BoundParam]:
        group, c_group = self.param_groups[index], c.halay_optimizer_group(self._handle, index)
        for position, param in enumerate({id(param): param for param in group["params"]}.values()):
            name = self._names.get(id(param)) or f"parameter {position} of group {index}"
            if param.dtype not in _TRAINED_TYPES or param.layout is not torch.strided:
                self._untrainable[name] = param
                self._check_untrainable()
                continue
            self._check_device(name, param)
            bound = BoundParam(self._handle, name, param, id(param) in shared)
            check(c.halay_param_set_group(bound.handle, c_group))
            yield bound

    def _check_untrainable(self) -> None:
        for name, param in self._untrainable.items():
            if param.requires_grad:
                raise ValueError(
                    f"{name!r} is not dense float32, float16 or bfloat16; "
                    "use hvd.DistributedOptimizer"
                )

    def _check_device(self, name: str, param: Tensor) -> None:
        if param.is_cuda and self._context.gpu >= 0:
            check_gpu(param, self._context)
        elif param.is_cuda:
            raise ValueError(
                f"{name!r} is on {param.device}, but Halay has no GPU: {self._context.why_no_gpu}"
            )
        elif not param.is_cpu or self._context.gpu >= 0:
            own = "cpu" if self._context.gpu < 0 else f"cuda:{self._context.gpu}"
            raise ValueError(
                f"{name!r} is on {param.device}, but Halay is on {own}; "
                "move the model first, or choose with hvd.init(device=...)"
            )

    def _register_hook(self, param: Tensor) -> None:
        """A frozen parameter gets a hook too, because it may be unfrozen later."""
        is_trained = param.requires_grad
        param.requires_grad_().register_post_accumulate_grad_hook(
            partial(_on_gradient, weakref.ref(self))
        )
        param.requires_grad_(is_trained)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        (group,), names = _split_names([param_group])
        super().add_param_group(group)
        if not self._handle:
            return
        self._names.update(names)
        try:
            self._add_params(len(self.param_groups) - 1)
        except BaseException:
            self.param_groups.pop()
            raise
        for param in self.param_groups[-1]["params"]:
            collectives.broadcast_(param, 0, "an added parameter")

    # ---- The step.

    def _count_gradient(self, param: Tensor) -> None:
        bound = self._bound_params[id(param)]
        if not bound.is_bound():
            return
        bound.bind_gradient()
        bound.passes += 1
        if self._passes_per_step is None or bound.passes < self._passes_per_step:
            return
        self._open_handle()
        if bound.passes > self._passes_per_step:
            raise AssertionError(
                f"{bound.name!r} got a gradient {bound.passes} times before step(); "
                "raise backward_passes_per_step"
            )
        self._sync_stream([bound])
        bound.set_has_grad(True)
        check(c.halay_param_ready(bound.handle))
        bound.is_ready = True

    def _sync_stream(self, bound_params: Iterable[BoundParam]) -> None:
        first = next(iter(bound_params), None) if self._context.gpu >= 0 else None
        if first:
            check(c.halay_optimizer_set_stream(self._handle, current_stream(first.param)))

    def _sync_hyperparameters(self) -> None:
        limits = {group["max_grad_norm"] or 0 for group in self.param_groups}
        if len(limits) > 1:
            raise ValueError("max_grad_norm covers all groups, so it must be the same in each")
        check(c.halay_optimizer_set(self._handle, b"max_grad_norm", float(limits.pop())))
        for index, group in enumerate(self.param_groups):
            if option := next(filter(group.get, self._unsupported), None):
                raise ValueError(f"the fused step has no {option}; use hvd.DistributedOptimizer")
            if index == len(self._synced_groups):
                if index > 0:
                    create(c.halay_optimizer_add_group, self._handle)
                self._synced_groups.append(None)
            values = {name: float(value) for name, value in self._hyperparameters(group).items()}
            # During hvd.join() the library takes other ranks' values, so a join voids the cache.
            if self._synced_groups[index] != (values, self._context.join_count):
                self._synced_groups[index] = None
                c_group = c.halay_optimizer_group(self._handle, index)
                for name, value in values.items():
                    check(c.halay_group_set(c_group, encode(name), value))
                self._synced_groups[index] = values, self._context.join_count

    def _sync_to_library(self) -> int:
        handle = self._open_handle()
        self._check_untrainable()
        self._sync_stream(self._bound_params.values())
        self._sync_hyperparameters()
        for bound in self._bound_params.values():
            bound.sync_to_library()
        return handle

    def _scale_gradients(self, groups: list[dict[str, Any]], factor: Any) -> None:
        for bound in dict.fromkeys(self._bound_params.get(id(one)) for one in params_of(groups)):
            if bound and bound.has_grad:
                bound.grad.mul_(factor)

    def _unscale_unless_overflowed(self) -> bool:
        """Returns False if any rank's GradScaler overflowed; else unscales by this rank's scale."""
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is None:
            return True
        own = torch.tensor(float(found_inf), device="cpu")
        if collectives.allreduce(own, name="GradScaler's overflow", op=Sum):
            return False
        if scale is not None:
            self._scale_gradients(self.param_groups, 1 / float(scale))
        return True

    @eagerly
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages the gradients and updates the weights. Gradients are undefined until zero_grad.

        NaN or infinity raises FloatingPointError on all ranks; on a GPU, a later call raises it.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        handle = self._sync_to_library()
        maximizing = [group for group in self.param_groups if group.get("maximize")]
        if self._passes_per_step and (maximizing or hasattr(self, "found_inf")):
            raise ValueError("backward_passes_per_step rules out GradScaler and maximize")
        if self._unscale_unless_overflowed():
            self._scale_gradients(maximizing, -1)
            try:
                check(c.halay_step(handle, None))
            except FloatingPointError:
                self._reset_passes()
                # GradScaler deletes these only if step returns, and would reuse a stale scale.
                vars(self).pop("grad_scale", None)
                vars(self).pop("found_inf", None)
                raise
        self._reset_passes()
        return loss

    def _reset_passes(self) -> None:
        if self._passes_per_step:
            for bound in self._bound_params.values():
                bound.passes, bound.is_ready = 0, False

    @property
    def grad_norm(self) -> float:
        """The last step's global gradient norm, before clipping; NaN without max_grad_norm."""
        report = StepReport()
        check(c.halay_last_step_report(self._open_handle(), ctypes.byref(report)))
        return float(report.grad_norm)

    def synchronize(self) -> NoReturn:
        raise NotImplementedError(
            "a fused step averages as it updates; to clip, give max_grad_norm"
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        for bound in self._bound_params.values():
            if bound.is_ready:
                raise AssertionError(
                    "zero_grad() came before step(), while the gradients were being reduced"
                )
            bound.passes = 0
        super().zero_grad(set_to_none)

    # ---- State.

    def broadcast(self, root_rank: int) -> None:
        """Gives every rank the root's weights, state and hyperparameters."""
        groups = self.param_groups
        own = [{key: group[key] for key in group if key != "params"} for group in groups]
        roots = collectives.broadcast_object(own, root_rank, "hyperparameters")
        for group, values in zip(groups, roots):
            update_group(group, values)
        check(c.halay_optimizer_broadcast(self._sync_to_library(), root_rank))

    def state_dict(self) -> dict[str, Any]:
        """Collective. Every rank gets the whole state, in PyTorch's format."""
        self._sync_to_library()
        try:
            self.state.update(_fused_state.gather(self._bound_params.values(), self._slots))
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads state saved on any number of ranks, or by the PyTorch optimizer of this name."""
        self._open_handle()
        pairs = zip(params_of(state_dict["param_groups"]), params_of(self.param_groups))
        states = {id(param): state_dict["state"].get(index, {}) for index, param in pairs}
        earlier = self.param_groups
        # PyTorch would round the state to a 16-bit parameter's type, so it loads only the groups.
        super().load_state_dict({**state_dict, "state": {}})
        try:
            for group, before in zip(self.param_groups, earlier):
                group.update({key: value for key, value in before.items() if key not in group})
                # A state that was saved without clipping does not turn off the constructor's.
                group["max_grad_norm"] = group["max_grad_norm"] or before["max_grad_norm"]
            self._sync_hyperparameters()
            _fused_state.check_shapes(self._bound_params, states, self._slots)
        except ValueError:
            self.param_groups = earlier
            raise
        for key, bound in self._bound_params.items():
            _fused_state.load(bound, states[key], self._slots)

    def close(self) -> None:
        """Collective. Frees the optimizer's state before the shutdown; the weights stay valid."""
        if self._handle and self._context.is_open:
            check(c.halay_optimizer_destroy(self._open_handle()))
            self._context.adopted.pop(self._handle, None)
        self._handle = 0
        self._bound_params = {}

    def __getstate__(self) -> NoReturn:
        raise TypeError("a fused optimizer cannot be copied or pickled; save its state_dict()")


def update_group(group: dict[str, Any], values: dict[str, Any]) -> None:
    """A tensor `lr` is written in place, because the program may go on changing it in place."""
    for key, value in values.items():
        if isinstance(group.get(key), Tensor):
            group[key].detach().copy_(torch.as_tensor(value))
        else:
            group[key] = value


def params_of(groups: list[dict[str, Any]]) -> list[Any]:
    return [param for group in groups for param in group["params"]]


@eagerly
def _on_gradient(reference: weakref.ref[FusedOptimizer], param: Tensor) -> None:
    optimizer = reference()
    if optimizer is not None and optimizer._handle:
        optimizer._count_gradient(param)


def _split_names(params: Iterable[Any]) -> tuple[Any, dict[int, str]]:
    """Separates names from named_parameters(), for error messages. Old PyTorch refuses pairs."""
    names: dict[int, str] = {}

    def strip(item: Any) -> Any:
        if isinstance(item, dict) and not isinstance(item["params"], (Tensor, set)):
            item["params"] = [strip(one) for one in item["params"]]
        elif isinstance(item, tuple):
            name, item = item
            names.setdefault(id(item), name if name not in taken else "")
            taken.add(name)
        return item

    taken: set[str] = set()
    return (params if isinstance(params, Tensor) else [strip(item) for item in params]), names
