"""The reducer and the replica check for TensorFlow and JAX, whose steps may be graphs."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from halay import numpy as arrays
from halay._core import world
from halay._core.errors import HorovodInternalError
from halay._core.gradient_reducer import GradientReducer, variable_name
from halay._core.reductions import Sum
from halay._core.replicas import ReplicaCheck
from halay.numpy import Array


class ArrayReplicaCheck(ReplicaCheck):
    def checksums(self, tensors: list[Array]) -> list[int]:
        return [zlib.crc32(one.reshape(-1).view(np.uint8).data) for one in tensors]

    def sum_over_ranks(self, values: list[int], name: str) -> list[int]:
        own = np.array(values, np.int64)
        return list(arrays.allreduce(own, name=name, op=Sum, process_set=self.process_set).tolist())


class GraphReducer(GradientReducer):
    """A reducer whose methods may be traced into a graph, and so cannot read a tensor."""

    @cached_property
    def _replicas(self) -> ArrayReplicaCheck:
        return ArrayReplicaCheck(self.process_set)

    @abstractmethod
    def is_traced(self, tensor: Any) -> bool: ...

    @abstractmethod
    def call_on_host(self, function: Callable[..., object], tensors: Sequence[Any]) -> Any:
        """Calls function(*arrays) in the program's order. Returns bool(result), as a tensor."""

    @abstractmethod
    def run_if(self, condition: Any, function: Callable[[], object]) -> None: ...

    def read_has_grad(self, has_grad: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        if not self.is_traced(has_grad):
            return list(np.asarray(has_grad))
        missing = {i: variable_name(variables[i]) for i, grad in enumerate(grads) if grad is None}

        def check_that_all_lack(values: Array) -> None:
            if name := next((name for index, name in missing.items() if values[index]), None):
                raise HorovodInternalError(
                    f"rank {world.rank()} has no gradient for {name}, but another has one. In a "
                    "graph, all ranks need gradients for the same variables; give zeros for None"
                )

        if missing:
            self.call_on_host(check_that_all_lack, [has_grad])
        return [grad is not None for grad in grads]

    def check_replicas(self, variables: Sequence[Any]) -> None:
        self.run_check(self._replicas, variables, list(map(variable_name, variables)))

    def run_check(self, check: ReplicaCheck, tensors: Sequence[Any], names: Sequence[str]) -> None:
        def compare() -> None:
            self.call_on_host(lambda *values: check.compare([*zip(names, values)]), tensors)

        # The weights go to the host only when a comparison is due.
        self.run_if(self.call_on_host(check.advance_and_is_due, []), compare)
