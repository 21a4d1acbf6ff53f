"""The replica check for optimizers that Halay wraps, whose weights the library does not see."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch
from torch import Tensor

from halay._core import world
from halay._core.errors import HorovodInternalError
from halay._core.process_sets import ProcessSet
from halay._core.reductions import Sum
from halay.torch._autograd import collectives
from halay.torch._checksum import checksum
from halay.torch._eager import eagerly

# Horovod's programs may broadcast after their first step, so that step is not checked.
_FULL_CHECK_STEP = 2
_PERIOD_STEPS = 16
_SHARES = 16


class ReplicaCheck:
    """Compares checksums of tensors that should have the same bits on all ranks of a process set.

    It uses only named sums, because a rank in hvd.join() takes part in those, with zeros.
    """

    def __init__(self, process_set: ProcessSet) -> None:
        setting = os.environ.get("HALAY_REPLICA_CHECK", "").strip().lower()
        self._is_on = setting not in ("off", "0", "false", "no")
        self._process_set = process_set
        self._steps = self._join_count = 0

    @eagerly
    def after_step(self, named_tensors: Callable[[], list[tuple[str, Tensor]]]) -> None:
        """Collective over the ranks that have not joined. Raises on all of them, or on none."""
        join_count = world.current_context().join_count
        if join_count != self._join_count:
            # The ranks took unequal numbers of steps before the join, so all restart the count.
            self._steps, self._join_count = 0, join_count
        self._steps += 1
        if not self._is_on or self._process_set.size() == 1:
            return
        period, phase = divmod(self._steps, _PERIOD_STEPS)
        if self._steps == _FULL_CHECK_STEP:
            self._compare(named_tensors())
        elif phase == 0:
            self._compare(named_tensors()[(period - 1) % _SHARES :: _SHARES])

    def _compare(self, named: list[tuple[str, Tensor]]) -> None:
        if not named:
            return
        device = named[0][1].device
        sums = torch.stack([checksum(tensor.detach()).to(device) for _, tensor in named]).cpu()
        ranks = self._process_set.members()
        digests = sums.new_zeros(len(ranks))
        # A digest is odd, so a zero marks a rank that has joined.
        digests[ranks.index(world.rank())] = 2 * checksum(sums) + 1
        pairs = zip(ranks, self._sum(digests, "replica check").tolist())
        (first, expected), *others = (pair for pair in pairs if pair[1])
        other = next((rank for rank, digest in others if digest != expected), None)
        if other is None:
            return
        sign = {first: 1, other: -1}.get(world.rank(), 0)
        index = int(self._sum(sign * sums, "replica differences").nonzero()[0])
        raise HorovodInternalError(
            f"the weights of rank {other} differ from those of rank {first}, first in "
            f"{named[index][0]}. Broadcast the parameters and the optimizer's state at the start, "
            "and again after hvd.join(), and use equal learning rates and loss scales on all "
            "ranks. If the ranks are meant to differ, set HALAY_REPLICA_CHECK=off"
        )

    def _sum(self, values: Tensor, name: str) -> Tensor:
        return collectives.allreduce(values, name=name, op=Sum, process_set=self._process_set)
