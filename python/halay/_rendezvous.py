"""Makes one job of processes that no MPI launcher started, as under torchrun or spawn.

The library needs only a rank, a size and an allgather for that. This module finds the first two in
torch.distributed's group or in the environment, and builds the third on PyTorch's store.
"""

from __future__ import annotations

import multiprocessing
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from halay._core.errors import HorovodInternalError

_DEFAULT_PORT = 29500  # as for torchrun
_TORCHRUN_START_SECONDS = 3  # by then torchrun has started all the ranks of its host
# Maps each variable that an MPI launcher gives a rank to the one with the job's size.
_MPI_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}
# If this process serves the store, it must go on doing so: init_process_group may share it.
_stores: list[Any] = []


class StoreRendezvous:
    """Implements world.Rendezvous. `connect` returns the store, or None if that is not up yet."""

    def __init__(self, rank: int, size: int, connect: Callable[[], Any]) -> None:
        self.rank, self.size = rank, size
        self._connect = connect
        self._store: Any = None
        self._token = secrets.token_hex(8)
        self._job = self._token if rank == 0 else ""
        self._round = 0
        self._has_sent = False
        self._missing = list(range(size))
        self._began_at = time.monotonic()

    def allgather(self, own: bytes) -> bytes | int:
        late_rank = self._poll(own)
        if late_rank is None:
            parts = self._store.multi_get([self._key(rank) for rank in range(self.size)])
            self._round, self._has_sent = self._round + 1, False
            self._missing = list(range(self.size))
            return b"".join(parts)
        if time.monotonic() - self._began_at > _TORCHRUN_START_SECONDS:
            _check_for_exits(self._missing if self._job else [0])
            time.sleep(0.05)
        return late_rank

    def _key(self, rank: int) -> str:
        return f"halay/{self._job}/{self._round}/{rank}"

    def _poll(self, own: bytes) -> int | None:
        """Returns a rank whose part has not arrived, or None."""
        if self._store is None:
            self._store = self._connect()
        if self._store is None or not self._learn_job():
            return 0
        if not self._has_sent:
            self._store.set(self._key(self.rank), own)
            self._has_sent = True
        if self._store.check([self._key(rank) for rank in self._missing]):
            return None
        self._missing = [rank for rank in self._missing if not self._store.check([self._key(rank)])]
        if self.rank == 0 and self._round == 0:
            self._announce_job()
        return self._missing[0] if self._missing else None

    # torchrun keeps its store across restarts, and its restart count can differ between hosts. So
    # the keys carry a random name for the job, which each rank asks rank 0 for with a random token.

    def _learn_job(self) -> bool:
        if not self._job:
            self._store.set(f"halay/token/{self.rank}", self._token)
            if self._store.check([f"halay/job/{self._token}"]):
                self._job = self._store.get(f"halay/job/{self._token}").decode()
        return bool(self._job)

    def _announce_job(self) -> None:
        for key in (f"halay/token/{rank}" for rank in self._missing):
            if self._store.check([key]):
                self._store.set(f"halay/job/{self._store.get(key).decode()}", self._job)


def _check_for_exits(late_ranks: list[int]) -> None:
    """torchrun takes a rank that exits with 0 for a success, and lets the others wait."""
    parent = Path(f"/proc/{os.getppid()}")
    with suppress(OSError, KeyError):
        # A parent that has this variable is a rank's wrapper script, and not torchrun.
        if b"TORCHELASTIC_RUN_ID=" in (parent / "environ").read_bytes():
            return
        pids = " ".join(file.read_text() for file in parent.glob("task/*/children")).split()
        variables = b"\0".join(Path(f"/proc/{pid}/environ").read_bytes() for pid in pids)
        first = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
        local_ranks = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
        if "TORCHELASTIC_RUN_ID" not in os.environ or not 0 < len(pids) < len(local_ranks):
            return
        for rank in late_ranks:
            if rank in local_ranks and b"RANK=%d" % rank not in variables.split(b"\0"):
                raise HorovodInternalError(f"rank {rank} has exited without calling hvd.init()")


def _integer(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{name} is {text!r}, but must be a whole number")
    return int(text) if text else None


def _rank_and_size_from_environment() -> tuple[int, int] | None:
    size, rank, local_rank = _integer("WORLD_SIZE"), _integer("RANK"), _integer("LOCAL_RANK")
    if size is not None and rank is not None:
        return rank, size
    if size is not None and local_rank is not None:
        # Lightning and some scripts give only the local rank and the host's number.
        host, local_size = _integer("NODE_RANK") or 0, _integer("LOCAL_WORLD_SIZE")
        if host and not local_size:
            raise ValueError("NODE_RANK is set, so hvd.init() needs RANK or LOCAL_WORLD_SIZE too")
        return host * (local_size or 0) + local_rank, size
    size, rank = _integer("SLURM_STEP_NUM_TASKS"), _integer("SLURM_PROCID")
    return None if size is None or rank is None else (rank, size)


def _connect_to_master(rank: int, address: str, port: int) -> Any:
    from torch.distributed import TCPStore

    options: dict[str, Any] = {"wait_for_workers": False}
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        options |= {"is_master": True, "multi_tenant": True}
        if address in ("localhost", "127.0.0.1"):
            # PyTorch would listen on every address. If the port is taken, PyTorch says so.
            with suppress(OSError):
                options["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
    else:
        # PyTorch's own wait for the server has neither Halay's deadline nor room for Ctrl-C.
        try:
            socket.create_connection((address, port), timeout=0.2).close()
        except OSError:
            time.sleep(0.02)
            return None
    _stores.append(TCPStore(address, port, **options))
    return _stores[-1]


def _from_environment() -> StoreRendezvous | None:
    rank, size = _rank_and_size_from_environment() or (0, 1)
    if size == 1:
        return None
    address = os.environ.get("MASTER_ADDR", "").strip()
    port = _integer("MASTER_PORT") or _DEFAULT_PORT
    where = f"the environment makes this process rank {rank} of {size}"
    if not address:
        raise HorovodInternalError(
            f"{where}, but does not say where the ranks meet; set MASTER_ADDR to rank 0's host, or "
            "start the job with torchrun or halayrun"
        )
    if port > 65535:
        raise ValueError(f"MASTER_PORT is {port}, but may be at most 65535")
    try:
        import torch.distributed  # noqa: F401
    except ImportError:
        raise HorovodInternalError(
            f"{where}, and such ranks meet through PyTorch; install it, or use halayrun"
        ) from None
    return StoreRendezvous(rank, size, lambda: _connect_to_master(rank, address, port))


def _from_process_group() -> StoreRendezvous | None:
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    store = dist.distributed_c10d._get_default_store
    return StoreRendezvous(dist.get_rank(), dist.get_world_size(), store)


def check_for_late_process_group() -> None:
    """For a process that hvd.init() has found alone, and that is about to train."""
    if group := _from_process_group():
        raise HorovodInternalError(
            f"torch.distributed has {group.size} ranks, but hvd.init() found no other, so each "
            "would train alone; call hvd.init() after init_process_group"
        )


def find_rendezvous() -> StoreRendezvous | None:
    """Returns None if this process is alone, or if an MPI launcher has started it."""
    group = _from_process_group()
    mpi_sizes = [size for rank, size in _MPI_VARIABLES.items() if rank in os.environ]
    # torchrun and spawn may themselves run under mpirun or srun, whose variables they pass on.
    if mpi_sizes and "TORCHELASTIC_RUN_ID" not in os.environ:
        is_spawned = multiprocessing.parent_process() is not None
        return group if group and (is_spawned or _integer(mpi_sizes[0]) == 1) else None
    return group or _from_environment()
