"""The gradients of the collectives, for every framework that differentiates them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from halay._core import world
from halay._core.collectives import Collectives
from halay._core.handles import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from halay._core.operations import OpOptions, T, reduce_options
from halay._core.process_sets import ProcessSet
from halay._core.reductions import Average, Sum, reduction_code

NO_GRADIENT = "of the reductions, only hvd.Sum and hvd.Average have a gradient"


class DifferentiableCollectives(Collectives[T], ABC):
    # Horovod's gradients are not all adjoints: it divides those of allgather and broadcast by the
    # number of ranks, and multiplies that of reducescatter by it.
    scales_as_horovod = True

    @abstractmethod
    def zeros_like(self, tensor: T) -> T: ...

    @abstractmethod
    def own_rows(
        self, gathered: Sequence[T], rows: Sequence[Any], name: Any, process_set: ProcessSet
    ) -> Sequence[T]:
        """Collective. Slices out of each allgather's result the `rows` that this rank gave."""

    def refuse_gradients(self, grads: Sequence[T]) -> Sequence[T]:
        raise NotImplementedError(NO_GRADIENT)

    def input_gradients(
        self,
        options: OpOptions,
        grads: Sequence[T | None],
        rows: Sequence[Any],
        name: Any,
        process_set: ProcessSet,
    ) -> list[T | None]:
        """`grads` are for the outputs of `run`, with None for those that are not floats.

        Only an allgather needs its inputs' `rows`.
        """
        given = [grad for grad in grads if grad is not None]
        rows = [count for count, grad in zip(rows, grads) if grad is not None]
        found = iter(self._float_gradients(options, given, rows, name, process_set))
        return [None if grad is None else next(found) for grad in grads]

    def _float_gradients(
        self,
        options: OpOptions,
        grads: Sequence[T],
        rows: Sequence[Any],
        name: Any,
        process_set: ProcessSet,
    ) -> Sequence[T]:
        is_average = options.reduction == reduction_code(Average)
        is_linear = is_average or options.reduction == reduction_code(Sum)
        if options.kind in (ALLREDUCE, REDUCESCATTER) and not is_linear:
            return self.refuse_gradients(grads)
        if options.kind in (ALLREDUCE, ALLTOALL):
            return self.run(options, grads, name, process_set)
        if options.kind in (BROADCAST, ALLGATHER):
            op = Average if self.scales_as_horovod else Sum
            totals = self.run(reduce_options(ALLREDUCE, op), grads, name, process_set)
            if options.kind == ALLGATHER:
                return self.own_rows(totals, rows, name, process_set)
            return totals if options.root == world.rank() else list(map(self.zeros_like, totals))
        ranks = len(process_set.members())
        factor: Any = options.prescale * options.postscale
        factor *= (ranks if self.scales_as_horovod else 1) / (ranks if is_average else 1)
        return [factor * whole for whole in self.grouped_allgather(grads, name, process_set)]
