"""What halay.keras does differently on PyTorch; _backend.py describes the names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from halay._core import world
from halay._core.gradient_reducer import GradientReducer
from halay.torch._autograd import collectives
from halay.torch._broadcasts import broadcast_parameters
from halay.torch._devices import bind_gpu_of
from halay.torch._eager import eagerly
from halay.torch._replicas import TorchReplicaCheck


class Reducer(GradientReducer):
    collectives = collectives
    reduce = eagerly(GradientReducer.reduce)
    is_true_on_all_ranks = eagerly(GradientReducer.is_true_on_all_ranks)

    @cached_property
    def _replicas(self) -> TorchReplicaCheck:
        return TorchReplicaCheck(self.process_set)

    def flags_to_tensor(self, flags: list[Any]) -> torch.Tensor:
        return torch.tensor(list(map(bool, flags)), dtype=torch.float32, device="cpu")

    def full_like(self, variable: Any, value: float) -> torch.Tensor:
        return torch.full_like(variable.value, value)

    def densify(self, grad: torch.Tensor) -> torch.Tensor:
        return grad.detach().to_dense()

    def check_replicas(self, variables: Sequence[Any]) -> None:
        self._replicas.after_step(lambda: [(one.path, one.value) for one in variables])


def broadcast_variables(variables: Iterable[Any], root_rank: int) -> None:
    broadcast_parameters([variable.value for variable in variables], root_rank)


def call_once_built(model: Any, function: Callable[[], None]) -> None:
    function()


def bind_gpu(variables: Iterable[Any], context: world.Context) -> None:
    bind_gpu_of((variable.value for variable in variables), context)


def intercept_batches(model: Any, function: Callable[..., Any]) -> None:
    train = model.train_function
    model.train_function = lambda batches: function(batches, train)
