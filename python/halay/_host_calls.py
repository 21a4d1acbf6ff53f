"""What TensorFlow and JAX share. Their graphs call back into Python, which sees NumPy arrays."""

from __future__ import annotations

import math
import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from halay import numpy as arrays
from halay._core import world
from halay._core.collectives import Collectives
from halay._core.errors import HorovodInternalError
from halay._core.gradient_reducer import GradientReducer, variable_name
from halay._core.reductions import Sum
from halay._core.replicas import ReplicaCheck
from halay.numpy import Array, NumpyAdapter

# TensorFlow and XLA use an array's memory without a copy only if it is aligned to this.
_ALIGNMENT_BYTES = 64


class _AlignedAdapter(NumpyAdapter):
    def empty(self, buffer: Array, shape: tuple[int, ...], stream: int | None = None) -> Array:
        memory = np.empty(math.prod(shape) * buffer.itemsize + _ALIGNMENT_BYTES, np.uint8)
        return np.ndarray(shape, buffer.dtype, memory, -memory.ctypes.data % _ALIGNMENT_BYTES)


aligned_collectives = Collectives(_AlignedAdapter())


class ArrayReplicaCheck(ReplicaCheck):
    def checksums(self, tensors: list[Array]) -> list[int]:
        return [zlib.crc32(one.reshape(-1).view(np.uint8).data) for one in tensors]

    def sum_over_ranks(self, values: list[int], name: str) -> list[int]:
        own = np.array(values, np.int64)
        return list(arrays.allreduce(own, name=name, op=Sum, process_set=self.process_set).tolist())


class GraphReducer(GradientReducer):
    """A reducer whose methods may be traced into a graph, and so cannot read a tensor."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.replicas = ArrayReplicaCheck(self.process_set)

    @abstractmethod
    def is_traced(self, tensor: Any) -> bool: ...

    @abstractmethod
    def call_on_host(self, function: Callable[..., object], tensors: Sequence[Any]) -> Any:
        """Calls function(*arrays) in the program's order. Returns its truth, as a bool tensor."""

    @abstractmethod
    def run_if(self, condition: Any, function: Callable[[], object]) -> None: ...

    def read_has_grad(self, has_grad: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        if not self.is_traced(has_grad):
            return list(np.asarray(has_grad))
        missing = {i: variable_name(variables[i]) for i, grad in enumerate(grads) if grad is None}

        def check_that_all_lack(values: Array) -> None:
            if name := next((name for index, name in missing.items() if values[index]), None):
                raise HorovodInternalError(
                    f"rank {world.rank()} has no gradient for {name}, but another rank has. In a "
                    "graph, all ranks need gradients for the same variables; give zeros for None"
                )

        if missing:
            self.call_on_host(check_that_all_lack, [has_grad])
        return [grad is not None for grad in grads]

    def check_replicas(self, variables: Sequence[Any], names: Sequence[str] = ()) -> None:
        replicas = self.replicas

        def compare() -> None:
            labels = names or list(map(variable_name, variables))
            self.call_on_host(lambda *values: replicas.compare([*zip(labels, values)]), variables)

        # The weights go to the host only when a comparison is due.
        self.run_if(self.call_on_host(replicas.count_step, []), compare)
