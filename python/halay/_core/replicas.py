"""The replica check for optimizers that Halay wraps, whose weights the library does not see."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from halay._core import world
from halay._core.errors import HorovodInternalError
from halay._core.process_sets import ProcessSet


def is_replica_check_on() -> bool:
    setting = os.environ.get("HALAY_REPLICA_CHECK", "").strip().lower()
    return setting not in ("off", "0", "false", "no")


class ReplicaCheck(ABC):
    """Compares checksums of tensors that should have the same bits on all ranks of a process set.

    It uses only named sums, because a rank in hvd.join() takes part in those, with zeros.
    """

    # Horovod's programs may broadcast after their first step, so that step is not checked.
    full_check_steps = range(2, 3)
    # One step in each period compares a share of the tensors. There are as many shares as this.
    period_steps = 16

    def __init__(self, process_set: ProcessSet) -> None:
        self._is_on = is_replica_check_on()
        self.process_set = process_set
        self._steps = self._join_count = 0

    @abstractmethod
    def checksums(self, tensors: list[Any]) -> list[int]:
        """Returns a number from 0 to 2**63 - 1 for each tensor."""

    @abstractmethod
    def sum_over_ranks(self, values: list[int], name: str) -> list[int]: ...

    def after_step(self, named_tensors: Callable[[], list[tuple[str, Any]]]) -> None:
        """Collective over the ranks that have not joined. Raises on all of them, or on none."""
        if self.advance_and_is_due():
            self.compare(named_tensors())

    def advance_and_is_due(self) -> bool:
        """Counts a step, and returns whether `compare` is due."""
        join_count = world.current_context().join_count
        if join_count != self._join_count:
            # The ranks took unequal numbers of steps before the join, so all restart the count.
            self._steps, self._join_count = 0, join_count
        self._steps += 1
        if not self._is_on or self.process_set.size() == 1 or not self.process_set.included():
            return False
        return self._steps in self.full_check_steps or self._steps % self.period_steps == 0

    def compare(self, named: Sequence[tuple[str, Any]]) -> None:
        """Compares all the tensors in the full check, and a share of them in any other."""
        if self._steps not in self.full_check_steps:
            period = self.period_steps
            named = named[(self._steps // period - 1) % period :: period]
        if not named:
            return
        sums = self.checksums([tensor for _, tensor in named])
        ranks = self.process_set.members()
        # A digest is odd, so a zero marks a rank that has joined.
        own = [hash(tuple(sums)) | 1 if rank == world.rank() else 0 for rank in ranks]
        pairs = zip(ranks, self.sum_over_ranks(own, "replica check"))
        (first, expected), *others = (pair for pair in pairs if pair[1])
        other = next((rank for rank, digest in others if digest != expected), None)
        if other is None:
            return
        sign = {first: 1, other: -1}.get(world.rank(), 0)
        differences = self.sum_over_ranks([sign * one for one in sums], "replica differences")
        name = next(name for (name, _), difference in zip(named, differences) if difference)
        raise HorovodInternalError(
            f"the weights of rank {other} differ from those of rank {first}, first in {name}. "
            "Broadcast the parameters and the optimizer's state at the start, "
            "and again after hvd.join(), and use equal learning rates and loss scales on all "
            "ranks. If the ranks are meant to differ, set HALAY_REPLICA_CHECK=off"
        )
