"""Makes torch.distributed's init_process_group and new_group create HalayGroups."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from functools import partial, wraps
from importlib import import_module
from typing import Any, Callable
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from halay._core import handles, world
from halay._core.errors import HorovodInternalError
from halay._core.process_sets import ProcessSet, add_process_set
from halay._rendezvous import StoreRendezvous, mpi_size_variable, serve_store
from halay.torch._autograd import collectives
from halay.torch._devices import init_with_options
from halay.torch._process_group.group import BACKEND, HalayGroup

_c10d: Any = dist.distributed_c10d


def register() -> None:
    dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])
    # PyTorch has no public way to do these two things. Should it rename either, the import works.
    if hasattr(_c10d, "_new_process_group_helper"):
        _c10d._new_process_group_helper = _with_process_set(_c10d._new_process_group_helper)
    handlers = getattr(import_module("torch.distributed.rendezvous"), "_rendezvous_handlers", {})
    handlers["env"] = partial(_env_rendezvous, handlers.get("env"))


# ---- Making a group.


def _find_process_set(ranks: list[int]) -> ProcessSet | None:
    """Groups of the same ranks share a process set. PyTorch gives [] for the default group."""
    wanted = list(ranks or range(world.size()))
    process_sets = world.current_context().process_sets.values()
    return next((one for one in process_sets if one.ranks == wanted), None)


def _create(options: Any, _backend_options: object) -> HalayGroup:
    """PyTorch calls this only on the group's members."""
    if not options.global_ranks_in_group:
        rank, size = options.group_rank, options.group_size
        group = StoreRendezvous(rank, size, lambda: options.store) if size > 1 else None
        init_with_options(group=group, timeout_seconds=options.timeout.total_seconds())
        _check_same_job(rank, size)
    process_set = _find_process_set(options.global_ranks_in_group)
    if process_set is None:
        raise NotImplementedError(
            f"the halay back end cannot make sub-groups with PyTorch {torch.__version__}; "
            "install version 2.16, which is tested"
        )
    return HalayGroup(options.group_id, process_set)


def _with_process_set(make_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step of new_group that non-members take too, since a process set needs them."""

    @wraps(make_group)
    def wrapper(
        size: int, rank: int, ranks: list[int], backend: str, store: Any, *rest: Any, **named: Any
    ) -> Any:
        if BACKEND in str(backend):
            # With a device, PyTorch would ask the group for a back end in C++.
            named.pop("device_id", None)
            if ranks:
                _add_process_set(list(ranks), group_name=rest[0] if rest else named["group_name"])
        return make_group(size, rank, ranks, backend, store, *rest, **named)

    return wrapper


def _add_process_set(ranks: list[int], group_name: str) -> None:
    if ranks != sorted(ranks):
        raise ValueError(f"the halay back end needs a group's ranks in rising order, not {ranks}")
    # PyTorch numbers a group that all ranks make, and names any other by a hash.
    if not group_name.isdecimal() and len(ranks) < dist.get_world_size():
        raise ValueError(
            "the halay back end has no use_local_synchronization; call new_group on every rank"
        )
    init_with_options()
    _check_same_job(dist.get_rank(), dist.get_world_size())
    if not _find_process_set(ranks):
        add_process_set(ranks)


def _check_same_job(rank: int, size: int) -> None:
    if (rank, size) != (world.rank(), world.size()):
        raise HorovodInternalError(
            f"this process is rank {rank} of {size} to torch.distributed, but rank {world.rank()} "
            f"of {world.size()} to Halay. Under an MPI launcher, give init_process_group no other "
            "rank or size; otherwise, do not call hvd.init() before it"
        )


def use_halay_as_default_group(timeout: timedelta) -> None:
    """Collective. Starts Halay, and replaces any other default group of torch.distributed."""
    init_with_options(timeout_seconds=timeout.total_seconds())
    if not dist.is_initialized():
        store = _open_store(timeout)
    elif dist.get_backend() == BACKEND:
        return
    else:
        _check_same_job(dist.get_rank(), dist.get_world_size())
        store = _c10d.PrefixStore(BACKEND, _c10d._get_default_store())
        handles.barrier()  # No rank may still be using the old group.
        dist.destroy_process_group()
    dist.init_process_group(BACKEND, None, timeout, world.size(), world.rank(), store)


# ---- The store, which PyTorch wants for every group, but which no MPI launcher provides.


def _open_store(timeout: timedelta) -> Any:
    """Collective. Rank 0 serves the store on a free port."""
    address = os.environ.get("MASTER_ADDR") or socket.gethostname()
    if world.local_size() == world.size():
        address = "127.0.0.1"
    server = serve_store(address, 0) if world.rank() == 0 else None
    address, port = collectives.broadcast_object(server and (address, server.port), 0, "the store")
    return dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False)  # type: ignore[attr-defined]


def _env_rendezvous(
    pytorchs_handler: Any, url: str, **named: Any
) -> Iterator[tuple[Any, int, int]]:
    """Handles env://. Under an MPI launcher, ranks that lack its variables meet through Halay."""
    given = {key: int(values[0]) for key, values in parse_qs(urlparse(url).query).items()}
    has_variables = os.environ.get("MASTER_ADDR") and ("RANK" in os.environ or "rank" in given)
    if has_variables or not mpi_size_variable():
        yield from pytorchs_handler(url, **named)
        return
    timeout = named.get("timeout", _c10d.default_pg_timeout)
    init_with_options(timeout_seconds=timeout.total_seconds())
    _check_same_job(given.get("rank", world.rank()), given.get("world_size", world.size()))
    yield _open_store(timeout), world.rank(), world.size()
