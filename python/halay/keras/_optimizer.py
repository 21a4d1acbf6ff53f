"""DistributedOptimizer for Keras, and the broadcast of variables."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from halay._core.compression import Compression
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average, Max, Sum, reduction_code
from halay.keras._backend import keras
from halay.torch._autograd import collectives
from halay.torch._broadcasts import broadcast_parameters
from halay.torch._eager import eagerly
from halay.torch._replicas import ReplicaCheck

# A saved optimizer must load without Halay, and Keras refuses unknown keys in its config. So the
# two options that change the size of an update are saved as suffixes of the optimizer's name.
_SUMS_PASSES, _SUMS_RANKS = "_summing_passes", "_summing_ranks"

# These variables, by id, are meant to differ between ranks, so the replica check skips them.
unchecked_variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def broadcast_variables(variables: Iterable[Any], root_rank: int) -> None:
    """Gives these Keras variables the root's values."""
    broadcast_parameters([variable.value for variable in variables], root_rank)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Makes the optimizer reduce the ranks' gradients before it applies them, and returns it.

    All gradients are made dense and reduced as one group, on the device that they are on. So
    device_dense, device_sparse, sparse_as_dense, num_groups and groups are ignored. A saved model
    has the plain optimizer.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"expected a Keras optimizer, not {optimizer!r}")
    if reduction_code(op) not in (reduction_code(Average), reduction_code(Sum)):
        raise ValueError("op must be hvd.Average or hvd.Sum")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    inner = _without_loss_scale(optimizer)
    if hasattr(inner, "_halay_reducer"):
        raise ValueError("this optimizer is distributed already")
    sums_passes = _SUMS_PASSES in inner.name
    if backward_passes_per_step > 1:
        _accumulate(inner, backward_passes_per_step)
        sums_passes = not average_aggregated_gradients
    # Keras averages the accumulated gradients, whereas Horovod sums them by default.
    passes = (inner.gradient_accumulation_steps or 1) if sums_passes else 1
    factors = 1 / gradient_predivide_factor, gradient_predivide_factor * passes
    reducer = _Reducer(name or "gradients", compression, op, factors, process_set)
    suffix = _SUMS_PASSES * sums_passes + _SUMS_RANKS * (op == Sum)
    inner.__class__ = _distributed_class(type(inner), reducer, suffix)
    return optimizer


def distribute_loaded(optimizer: Any, compression: Any) -> None:
    """Makes a loaded optimizer distributed, with the reduction that it had when it was saved."""
    op = Sum if _SUMS_RANKS in _without_loss_scale(optimizer).name else Average
    DistributedOptimizer(optimizer, compression=compression, op=op)


def _without_loss_scale(optimizer: Any) -> Any:
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaled else optimizer


def _accumulate(optimizer: Any, passes: int) -> None:
    own_passes = optimizer.gradient_accumulation_steps
    if own_passes and own_passes != passes:
        raise ValueError(
            f"backward_passes_per_step is {passes}, but the optimizer's "
            f"gradient_accumulation_steps is {own_passes}; give only one of them"
        )
    if optimizer.built and not own_passes:
        raise ValueError("backward_passes_per_step needs an optimizer that has no state yet")
    optimizer.gradient_accumulation_steps = passes


class _Reducer:
    """The collective operations of one distributed optimizer."""

    def __init__(
        self,
        name: str,
        compression: Any,
        op: int,
        factors: tuple[float, float],
        process_set: ProcessSet,
    ) -> None:
        self._name, self._compression, self._op = name, compression, op
        self._factors, self._process_set = factors, process_set
        self._replicas = ReplicaCheck(process_set)

    @eagerly
    def reduce(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        """A gradient stays None only if no rank has one."""
        if not grads:
            return grads
        summed: dict[int, torch.Tensor] = {}
        maxima: dict[int, torch.Tensor] = {}
        for index, (grad, variable) in enumerate(zip(grads, variables)):
            # Such a "gradient" is the variable's next value, such as the largest float8 activation.
            is_value = getattr(variable, "overwrite_with_gradient", False)
            if grad is None:
                grad = torch.full_like(variable.value, -math.inf if is_value else 0)
            (maxima if is_value else summed)[index] = grad.detach().to_dense()
        has_grad = torch.tensor([grad is not None for grad in grads], device="cpu").float()
        *results, has_grad = collectives.grouped_allreduce(
            [*summed.values(), has_grad],
            None,
            self._name,
            self._compression,
            self._op,
            *self._factors,
            self._process_set,
        )
        if maxima:
            results += collectives.grouped_allreduce(
                [*maxima.values()], name=f"{self._name} max", op=Max, process_set=self._process_set
            )
        reduced = dict(zip([*summed, *maxima], results))
        return [reduced.get(i) if is_used else None for i, is_used in enumerate(has_grad.tolist())]

    @eagerly
    def is_true_on_all_ranks(self, is_true: Any) -> torch.Tensor:
        own = torch.tensor(float(not is_true), device="cpu")
        name = f"{self._name} overflows"
        return collectives.allreduce(own, name=name, op=Sum, process_set=self._process_set) == 0

    def check_replicas(self, variables: list[Any]) -> None:
        self._replicas.after_step(
            lambda: [
                (one.path, one.value) for one in variables if id(one) not in unchecked_variables
            ]
        )


def _distributed_class(base: Any, reducer: _Reducer, name_suffix: str) -> type:
    """Returns a subclass that reduces the gradients, and that Keras saves as `base`."""

    def apply(self: Any, grads: Iterable[Any], trainable_variables: Any = None) -> Any:
        given = None if trainable_variables is None else list(trainable_variables)
        variables = self._trainable_variables if given is None else given
        result = base.apply(self, reducer.reduce(list(grads), variables), given)
        reducer.check_replicas(self._trainable_variables)
        return result

    def get_config(self: Any) -> dict[str, Any]:
        config: dict[str, Any] = base.get_config(self)
        name = self.name.replace(_SUMS_PASSES, "").replace(_SUMS_RANKS, "") + name_suffix
        return config if name == self.name else config | {"name": name}

    module = "keras.optimizers" if base.__module__.startswith("keras.") else base.__module__
    members = {"apply": apply, "get_config": get_config, "_halay_reducer": reducer}
    subclass = type(base.__name__, (base,), members | {"__module__": module})
    registered_name = keras.saving.get_registered_name(base)
    package, separator, name = registered_name.partition(">")
    if separator:
        # The subclass is saved under its base's registered name, which must still load the base.
        registry = keras.saving.get_custom_objects()
        loaded_class = registry.get(registered_name, base)
        keras.saving.register_keras_serializable(package, name)(subclass)
        registry[registered_name] = loaded_class
    return subclass


def _check_finite(self: Any, grads: Any) -> Any:
    is_finite = _check_finite_locally(self, grads)
    reducer = getattr(self.inner_optimizer, "_halay_reducer", None)
    return is_finite if reducer is None else reducer.is_true_on_all_ranks(is_finite)


# Under mixed_float16, Model.compile puts a LossScaleOptimizer of its own around ours. That one sees
# only this rank's gradients, so the ranks would skip different steps. Keras offers no hook there,
# and adding the loss scale ourselves would be wrong for a loop that does not scale its loss.
_check_finite_locally = keras.optimizers.LossScaleOptimizer.check_finite
keras.optimizers.LossScaleOptimizer.check_finite = _check_finite
