"""DistributedOptimizer, which makes any PyTorch optimizer allreduce its gradients before a step."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
from halay.torch._autograd import collectives
from halay.torch._devices import bind_gpu_of
from halay.torch._eager import is_compiling
from halay.torch._fused import FusedOptimizer, params_of
from halay.torch._reducer import Reducer


def _is_read_by_scaler() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")).endswith(".grad_scaler")


class _Distributed(Optimizer):
    """A mixin that DistributedOptimizer puts before the wrapped optimizer's class in the MRO."""

    _reducer: Reducer
    _names: dict[int, str]
    _is_active: bool
    op: int
    process_set: ProcessSet
    _synchronized_by = ""
    _skips_synchronize = False

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        # GradScaler must see reduced gradients, so that all ranks skip the same steps. It has no
        # hook, but it reads param_groups once a step, so that read triggers the synchronize.
        if not is_compiling() and _is_read_by_scaler():
            if self._reducer.passes or self._synchronized_by != "program":
                self.synchronize()
            self._synchronized_by = "scaler"
        return self.__dict__["param_groups"]  # type: ignore[no-any-return]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.__dict__["param_groups"] = groups

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes <= 0:
            raise ValueError(f"backward_passes_per_step is {passes}, but must be at least 1")
        self._reducer.passes_per_step = passes

    def _unregistered(self) -> Iterator[tuple[str, Tensor]]:
        for i, group in enumerate(self.param_groups):
            for j, param in enumerate(group["params"]):
                if param.requires_grad and id(param) not in self._reducer.registered:
                    yield self._names.get(id(param)) or f"parameter {j} of group {i}", param

    def _register_groups(self, groups: int | list[list[Tensor]]) -> None:
        named = list(self._unregistered())
        names = {id(param): name for name, param in named}
        if isinstance(groups, int):
            # All ranks split the parameters in the root's order, which is that of the layers.
            process_set = self.process_set
            order = [name for name, _ in named]
            order = collectives.broadcast_object(order, process_set.members()[0], None, process_set)
            indices = {name: index for index, name in enumerate(order)}
            params = [param for _, param in sorted(named, key=lambda pair: indices[pair[0]])]
            cuts = [len(params) * i // groups for i in range(groups + 1)]
            groups = [params[start:end] for start, end in zip(cuts, cuts[1:])]
        for group in groups:
            members = [param for param in group if id(param) in names]
            if members:
                self._reducer.add_group(names[id(members[0])], members)

    def _register_remaining(self) -> None:
        """Runs before every reduction, since parameters may be unfrozen or added at any time."""
        for name, param in self._unregistered():
            self._reducer.add_group(name, [param])

    def synchronize(self) -> None:
        """Waits until every gradient has been reduced. Call it before clipping gradients."""
        if self._is_active:
            self._register_remaining()
            self._reducer.finish()
        self._synchronized_by = "program"

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this context, step() uses the gradients without reducing them."""
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def _synchronize_for_step(self) -> None:
        by = "" if self._reducer.passes else self._synchronized_by
        if by == "program" and not self._skips_synchronize:
            warnings.warn(
                "step() after synchronize() reduces the gradients again; "
                "put it inside `with optimizer.skip_synchronize():`",
                stacklevel=3,
            )
        if by != "scaler" and not self._skips_synchronize:
            self.synchronize()
        self._synchronized_by = ""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def evaluate() -> Any:
            assert closure is not None
            loss = closure()
            self._synchronize_for_step()
            if isinstance(self, torch.optim.LBFGS) and self._is_active:
                # LBFGS's line search branches on the loss, and all ranks must branch alike.
                loss = torch.as_tensor(loss).detach()
                return collectives.allreduce(loss, op=self.op, process_set=self.process_set)
            return loss

        if closure is not None:
            return super().step(evaluate)
        self._synchronize_for_step()
        return super().step()

    # This stops PyTorch from adding step hooks here; the wrapped class's step already runs them.
    step.hooked = True  # type: ignore[attr-defined]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Updates the group dicts in place, since the wrapped optimizer's scheduler shares them."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups):
            group.update(loaded)
        self.param_groups = groups

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle has the wrapped optimizer's class, and does not reduce gradients."""
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        if self._reducer.passes:
            raise AssertionError(
                "zero_grad() came after backward() but before step() or synchronize(), "
                "while the gradients were being reduced"
            )
        self._synchronized_by = ""
        super().zero_grad(*arguments, **keywords)


def _read_names(optimizer: Optimizer, named_parameters: Iterable[Any] | None) -> dict[int, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError(
            "named_parameters must be (name, parameter) pairs, as from model.named_parameters()"
        )
    repeated = [name for name, uses in Counter(name for name, _ in pairs).items() if uses > 1]
    if repeated:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {id(param): name for name, param in reversed(pairs)}
    for i, group in enumerate(optimizer.param_groups):
        for j, param in enumerate(group["params"]):
            if id(param) not in names:
                raise ValueError(f"named_parameters lacks parameter {j} of group {i}")
    return names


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
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> _Distributed:
    """Returns an optimizer of the same class and state that first reduces the ranks' gradients.

    Each allreduce starts during the last of `backward_passes_per_step` backward passes. `groups` is
    a count or lists of parameters; a group's gradients are reduced together, once all are ready.
    """
    if isinstance(optimizer, (FusedOptimizer, _Distributed)):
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

    base = type(optimizer)
    result: _Distributed = object.__new__(type(base.__name__, (_Distributed, base), {}))
    # An LR scheduler patches `step` on the instance. That patch is bound to the original optimizer,
    # so it is not copied.
    vars(result).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    result._names = _read_names(optimizer, named_parameters)
    result._reducer = Reducer(options, op, compression, sparse_as_dense, process_set)
    result.op, result.process_set = op, process_set
    result.set_backward_passes_per_step(backward_passes_per_step)
    result._is_active = len(process_set.members()) > 1 and bool(process_set.included())
    if result._is_active:
        # Binding now lets the library allocate before a backward pass can fill the GPU.
        bind_gpu_of(params_of(optimizer.param_groups), world.current_context())
        result._register_groups(groups or [])
        result._register_remaining()
    return result
