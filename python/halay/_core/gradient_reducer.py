"""Reduces a step's gradients all at once, for Keras's optimizers, GradientTape and optax."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from halay._core.collectives import Collectives
from halay._core.compression import Compression
from halay._core.process_sets import ProcessSet
from halay._core.reductions import Average, Max, Sum, reduction_code


def variable_name(variable: Any) -> str:
    return str(getattr(variable, "path", None) or getattr(variable, "name", "a tensor"))


class GradientReducer(ABC):
    """Reduces one optimizer's gradients. A framework's subclass supplies the tensor operations.

    A rank outside the process set keeps its own gradients, as in Horovod.
    """

    collectives: Collectives[Any]

    def __init__(
        self,
        process_set: ProcessSet,
        *,
        name: str = "gradients",
        compression: Any = Compression.none,
        op: int = Average,
        predivide_factor: float = 1.0,
        sparse_as_dense: bool = False,
    ) -> None:
        if reduction_code(op) not in (reduction_code(Average), reduction_code(Sum)):
            raise ValueError("op must be hvd.Average or hvd.Sum")
        if predivide_factor != 1 and op != Average:
            raise ValueError("gradient_predivide_factor needs op=hvd.Average")
        self.name, self.compression, self.op = name, compression, op
        self.prescale, self.postscale = 1 / predivide_factor, predivide_factor
        self.sparse_as_dense, self.process_set = sparse_as_dense, process_set

    @abstractmethod
    def flags_to_tensor(self, flags: list[Any]) -> Any:
        """Each flag is a bool, or a scalar tensor of one."""

    @abstractmethod
    def full_like(self, variable: Any, value: float) -> Any: ...

    @abstractmethod
    def check_replicas(self, variables: Sequence[Any]) -> None:
        """Counts a step of the replica check."""

    def densify(self, grad: Any) -> Any:
        """Makes a sparse gradient dense, unless it is to travel as it is."""
        return grad

    def read_has_grad(self, has_grad: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        """Returns, for each variable, whether any rank has a gradient."""
        return list(has_grad.tolist())

    def reduce(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        """A gradient stays None only if no rank has one."""
        if not grads or not self._is_member():
            return grads
        if len(grads) != len(variables):
            raise ValueError(f"there are {len(grads)} gradients for {len(variables)} variables")
        summed: dict[int, Any] = {}
        maxima: dict[int, Any] = {}
        for index, (grad, variable) in enumerate(zip(grads, variables)):
            # Such a "gradient" is the variable's next value, such as the largest float8 activation.
            overwrites = getattr(variable, "overwrite_with_gradient", False)
            if grad is None:
                grad = self.full_like(variable, -math.inf if overwrites else 0)
            (maxima if overwrites else summed)[index] = self.densify(grad)
        *results, has_grad = self.collectives.grouped_allreduce(
            [*summed.values(), self.flags_to_tensor([grad is not None for grad in grads])],
            None,
            self.name,
            self.compression,
            self.op,
            self.prescale,
            self.postscale,
            self.process_set,
        )
        if maxima:
            results += self.collectives.grouped_allreduce(
                [*maxima.values()], name=f"{self.name} max", op=Max, process_set=self.process_set
            )
        reduced = dict(zip([*summed, *maxima], results))
        is_used = self.read_has_grad(has_grad, grads, variables)
        return [reduced[index] if is_used[index] else None for index in range(len(grads))]

    def is_true_on_all_ranks(self, flag: Any) -> Any:
        """Counts the ranks whose flag is false, so that a joined rank's zero stands for true."""
        if not self._is_member():
            return flag
        is_false, name = 1 - self.flags_to_tensor([flag]), f"{self.name} overflows"
        count = self.collectives.allreduce(
            is_false, name=name, op=Sum, process_set=self.process_set
        )
        return count[0] == 0

    def _is_member(self) -> bool:
        # members() raises the error for a process set that has not been added.
        self.process_set.members()
        return bool(self.process_set.included())
