"""DistributedOptimizer for Keras, and the broadcast of variables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from halay._core.compression import Compression
from halay._core.process_sets import ProcessSet, global_process_set
from halay._core.reductions import Average, Sum, reduction_code
from halay.keras._backend import keras
from halay.torch._autograd import collectives
from halay.torch._broadcasts import broadcast_parameters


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
    if getattr(type(optimizer), "_is_distributed", False):
        raise ValueError("this optimizer is distributed already")
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    postscale = gradient_predivide_factor
    if backward_passes_per_step > 1:
        # Keras averages the accumulated gradients, whereas Horovod sums them by default.
        inner = optimizer.inner_optimizer if is_scaled else optimizer
        if inner.built:
            raise ValueError("backward_passes_per_step needs an optimizer that has no state yet")
        inner.gradient_accumulation_steps = backward_passes_per_step
        postscale *= 1 if average_aggregated_gradients else backward_passes_per_step
    # Model.compile would put LossScaleOptimizer outside the reduction, where it would see only this
    # rank's gradients, and ranks would skip different steps.
    if keras.config.dtype_policy().name == "mixed_float16" and not is_scaled:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    factors = 1 / gradient_predivide_factor, postscale
    base = type(optimizer)

    def apply(self: Any, grads: Iterable[Any], trainable_variables: Any = None) -> Any:
        variables = (
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        grads = list(grads)
        own = [
            keras.ops.zeros_like(v) if grad is None else grad for grad, v in zip(grads, variables)
        ]
        has_grad = torch.tensor([grad is not None for grad in grads], device="cpu").float()
        if own:
            tensors = [*(grad.detach().to_dense() for grad in own), has_grad]
            *means, has_grad = collectives.grouped_allreduce(
                tensors, None, name or "gradients", compression, op, *factors, process_set
            )
            grads = [mean if is_used else None for mean, is_used in zip(means, has_grad.tolist())]
        return base.apply(self, grads, trainable_variables)

    module = "keras.optimizers" if base.__module__.startswith("keras.") else base.__module__
    members = {"apply": apply, "_is_distributed": True, "__module__": module}
    optimizer.__class__ = type(base.__name__, (base,), members)
    return optimizer
