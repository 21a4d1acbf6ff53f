"""DistributedOptimizer for Keras."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from halay._core.compression import Compression
from halay._core.gradient_reducer import GradientReducer
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average, Sum
from halay.keras._backend import backend, keras

# A saved optimizer must load without Halay, and Keras refuses unknown keys in its config. So the
# two options that change the size of an update are saved as suffixes of the optimizer's name.
_SUMS_PASSES, _SUMS_RANKS = "_summing_passes", "_summing_ranks"

# These variables, by id, are meant to differ between ranks, so the replica check skips them.
unchecked_variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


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

    The gradients are reduced as one group, so num_groups and groups are ignored, as are the
    devices. A saved model has the plain optimizer.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"expected a Keras optimizer, not {optimizer!r}")
    reducer = backend.Reducer(
        process_set,
        name=name or "gradients",
        compression=compression,
        op=op,
        predivide_factor=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
    )
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    inner = _without_loss_scale(optimizer)
    if is_distributed(inner):
        raise ValueError("this optimizer is distributed already")
    sums_passes = _SUMS_PASSES in inner.name
    if backward_passes_per_step > 1:
        _accumulate(inner, backward_passes_per_step)
        sums_passes = not average_aggregated_gradients
    # Keras averages the accumulated gradients, whereas Horovod sums them by default.
    if sums_passes:
        reducer.postscale *= inner.gradient_accumulation_steps or 1
    suffix = _SUMS_PASSES * sums_passes + _SUMS_RANKS * (op == Sum)
    inner.__class__ = _distributed_class(type(inner), reducer, suffix)
    return optimizer


def distribute_loaded(optimizer: Any, compression: Any) -> None:
    """Makes a loaded optimizer distributed, with the reduction that it had when it was saved."""
    op = Sum if _SUMS_RANKS in _without_loss_scale(optimizer).name else Average
    DistributedOptimizer(optimizer, compression=compression, op=op)


def is_distributed(optimizer: Any) -> bool:
    return _reducer_of(optimizer) is not None


def _without_loss_scale(optimizer: Any) -> Any:
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaled else optimizer


def _reducer_of(optimizer: Any) -> GradientReducer | None:
    return getattr(_without_loss_scale(optimizer), "_halay_reducer", None)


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


def _distributed_class(base: Any, reducer: GradientReducer, name_suffix: str) -> type:
    """Returns a subclass that reduces the gradients, and that Keras saves as `base`."""

    def apply(self: Any, grads: Iterable[Any], trainable_variables: Any = None) -> Any:
        given = None if trainable_variables is None else list(trainable_variables)
        variables = self._trainable_variables if given is None else given
        result = base.apply(self, reducer.reduce(list(grads), variables), given)
        reducer.check_replicas(
            [one for one in self._trainable_variables if id(one) not in unchecked_variables]
        )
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
    reducer = _reducer_of(self)
    return is_finite if reducer is None else reducer.is_true_on_all_ranks(is_finite)


# Under mixed_float16, Model.compile puts a LossScaleOptimizer of its own around ours. That one sees
# only this rank's gradients, so the ranks would skip different steps. Keras offers no hook there,
# and adding the loss scale ourselves would be wrong for a loop that does not scale its loss.
_check_finite_locally = keras.optimizers.LossScaleOptimizer.check_finite
keras.optimizers.LossScaleOptimizer.check_finite = _check_finite


def _make_train_function(self: Any, force: bool = False) -> Any:
    before = getattr(self, "_halay_was_distributed", False)
    now = self._halay_was_distributed = is_distributed(getattr(self, "optimizer", None))
    return _make_plain_train_function(self, force or now != before)


# Keras keeps the step that it has compiled. If the optimizer was made distributed since then, that
# step would go on training each rank alone.
_make_plain_train_function = keras.Model.make_train_function
keras.Model.make_train_function = _make_train_function
