"""Process sets, and the part of hvd.init that adds the initial ones."""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from halay._core import world
from halay._core.library import c, check, create


class ProcessSet:
    """A subset of the ranks, from a list or an mpi4py communicator. Add it before using it."""

    def __init__(self, ranks_or_comm: Any) -> None:
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if hasattr(ranks_or_comm, "py2f"):
            self.mpi_comm = ranks_or_comm
        else:
            try:
                self.ranks = sorted(map(operator.index, ranks_or_comm))
            except TypeError:
                raise ValueError("a ProcessSet needs ranks or an mpi4py communicator") from None
        self.reset()

    def reset(self) -> None:
        self.process_set_id: int | None = None
        self.handle = 0
        self.op_cache: dict[str | None, tuple[Any, ...]] = {}
        self.unnamed_ops = itertools.count()
        self.optimizer_numbers = itertools.count(1)

    def included(self) -> bool | None:
        return None if self.ranks is None else world.rank() in self.ranks

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.members())

    def rank(self) -> int | None:
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {world.rank()} is not in {self}")
        return self.members().index(world.rank())

    def members(self) -> list[int]:
        world.current_context()
        if self.process_set_id is None or self.ranks is None:
            raise ValueError(f"{self} has not been added, or has been removed")
        return self.ranks

    def __str__(self) -> str:
        fields = f"process_set_id={self.process_set_id}, ranks={self.ranks}"
        return f"ProcessSet({fields}, mpi_comm={self.mpi_comm})"

    __repr__ = __str__


global_process_set = ProcessSet([])


def init_world(
    comm: Any,
    process_sets: Iterable[ProcessSet] | str | None,
    device: str,
    find_rendezvous: Callable[[], world.Rendezvous | None],
    timeout_seconds: float = 0,
) -> None:
    if world.is_initialized():
        return
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f"process_sets must be a list or 'dynamic', not {process_sets!r}")
    context = world.create_context(comm, device, find_rendezvous, timeout_seconds)
    global_process_set.ranks = list(range(world.size()))
    global_process_set.process_set_id = 0
    context.process_sets[0] = global_process_set
    for process_set in [] if isinstance(process_sets, str) else process_sets or []:
        if process_set.mpi_comm is None:
            add_process_set(process_set)
        else:
            _add_communicator(context, process_set)


def _add_communicator(context: world.Context, process_set: ProcessSet) -> None:
    """Ranks may hold different parts of a communicator split, and each must add every part."""
    from mpi4py import MPI

    if not hasattr(context.comm, "py2f"):
        raise NotImplementedError("to make process sets from communicators, give init a comm too")
    is_null = process_set.mpi_comm == MPI.COMM_NULL
    own = () if is_null else tuple(sorted(process_set.mpi_comm.allgather(world.rank())))
    process_set.ranks = list(own)
    for ranks in sorted(set(context.comm.allgather(own)) - {()}):
        add_process_set(process_set if ranks == own else ranks)


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Collective: every rank calls this with the same ranks, even if it is not one of them."""
    context = world.context_to_communicate()
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.ranks is None:
        raise NotImplementedError("only init can add a communicator; give a list of ranks")
    if any(other.ranks == added.ranks for other in context.process_sets.values()):
        raise ValueError(f"there is already a process set of the ranks {added.ranks}")
    ranks = (ctypes.c_int * len(added.ranks))(*added.ranks)
    added.handle = create(c.halay_process_set_add, context.handle, ranks, len(ranks))
    added.process_set_id = next(i for i in itertools.count() if i not in context.process_sets)
    context.process_sets[added.process_set_id] = added
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Collective over all ranks. Returns False for the global set, or a set that is not added."""
    if not process_set.process_set_id:
        return False
    context = world.context_to_communicate()
    check(c.halay_process_set_remove(process_set.handle))
    del context.process_sets[process_set.process_set_id]
    process_set.reset()
    return True
