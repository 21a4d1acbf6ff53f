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
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from halay._core.errors import HorovodInternalError
from halay._torchrun import exited_ranks

_DEFAULT_PORT = 29500  # as for torchrun
_START_SECONDS = 3  # by then torchrun has started all the ranks of its host
# Maps each variable that an MPI launcher gives a rank to the one with the job's size.
_MPI_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}
# If this process serves the store, it must go on doing so: init_process_group may share it.
_stores: list[Any] = []


class StoreRendezvous:
    """Implements world.Rendezvous. `connect` returns the store, and may block."""

    def __init__(self, rank: int, size: int, connect: Callable[[], Any]) -> None:
        self.rank, self.size = rank, size
        self._connect = connect
        self._connecting: Future[Any] | None = None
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
        if self._is_slow():
            # A rank that knows the job's name knows who is missing. Any other waits for rank 0.
            if gone := exited_ranks() & set(self._missing if self._job else [0]):
                raise HorovodInternalError(
                    f"rank {min(gone)} has exited without calling hvd.init()"
                )
            time.sleep(0.05)
        return late_rank

    def _is_slow(self) -> bool:
        return time.monotonic() - self._began_at > _START_SECONDS

    def _key(self, rank: int) -> str:
        return f"halay/{self._job}/{self._round}/{rank}"

    def _poll_connection(self) -> Any:
        """PyTorch waits for ever, deaf to Ctrl-C, if another service holds the port."""

        def connect(result: Future[Any]) -> None:
            try:
                result.set_result(self._connect())
            except Exception as error:
                result.set_exception(error)

        if self._connecting is None:
            self._connecting = Future()
            threading.Thread(target=connect, args=(self._connecting,), daemon=True).start()
        return self._connecting.result() if wait([self._connecting], 0.1).done else None

    def _poll(self, own: bytes) -> int | None:
        """Returns a rank whose part has not arrived, or None."""
        if self._store is None:
            self._store = self._poll_connection()
        if self._store is None or not self._learn_job():
            return 0
        if not self._has_sent:
            if self._store.add(self._key(self.rank) + "/senders", 1) > 1:
                raise HorovodInternalError(
                    f"two processes are rank {self.rank}; check RANK, and that no other job has "
                    "the same MASTER_PORT"
                )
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
        # In a long wait every rank is answered, so that a duplicate rank gets its error.
        ranks = range(self.size) if self._is_slow() else self._missing
        for key in (f"halay/token/{rank}" for rank in ranks):
            if self._store.check([key]):
                self._store.set(f"halay/job/{self._store.get(key).decode()}", self._job)


def _integer(name: str) -> int | None:
    """Returns None for an unset variable, and for -1, by which scripts mean "not distributed"."""
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdecimal():
        raise ValueError(f"{name} is {text!r}, but must be a whole number")
    return int(text)


def _rank_from_environment() -> int | None:
    rank, local_rank = _integer("RANK"), _integer("LOCAL_RANK")
    if rank is not None or local_rank is None:
        return rank
    # Lightning and some scripts give only the local rank and the host's number.
    host, local_size = _integer("NODE_RANK") or 0, _integer("LOCAL_WORLD_SIZE")
    if host and not local_size:
        raise ValueError("NODE_RANK is set, so hvd.init() needs RANK or LOCAL_WORLD_SIZE too")
    return host * (local_size or 0) + local_rank


def _rank_and_size_from_environment() -> tuple[int, int]:
    rank, size = _rank_from_environment(), _integer("WORLD_SIZE")
    if (rank is None or size is None) and (tasks := _integer("SLURM_STEP_NUM_TASKS")):
        return _integer("SLURM_PROCID") or 0, tasks
    # A job's shell may export the size alone, and run a single process before its launcher.
    lacks_rank = rank is None and (size or 1) > 1 and "MASTER_ADDR" in os.environ
    if lacks_rank or (rank and size is None):
        given, missing = (
            ("WORLD_SIZE", "RANK") if lacks_rank else ("RANK or LOCAL_RANK", "WORLD_SIZE")
        )
        raise ValueError(
            f"{given} is set but {missing} is not, so each process would train alone; set "
            f"{missing}, or WORLD_SIZE=1 to run alone on purpose"
        )
    return (0, 1) if rank is None or size is None else (rank, size)


def serve_store(address: str, port: int) -> Any:
    """A port of 0 means any free one."""
    import torch
    import torch.distributed as dist

    options: dict[str, Any] = {"is_master": True, "multi_tenant": True, "wait_for_workers": False}
    if address in ("localhost", "127.0.0.1"):
        # PyTorch would listen on every address. If the port is taken, PyTorch finds that too.
        with suppress(OSError):
            listener = socket.create_server(("127.0.0.1", port))
            port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
            if torch.__version__ < "2.9":
                options["use_libuv"] = False  # Some of those releases' libuv refuses a socket.
    try:
        _stores.append(dist.TCPStore(address, port, **options))  # type: ignore[attr-defined]
    except RuntimeError as error:
        raise HorovodInternalError(
            f"rank 0 cannot serve {address}:{port}; give each job a free MASTER_PORT ({error})"
        ) from None
    return _stores[-1]


def _connect_to_store(address: str, port: int) -> Any:
    import torch.distributed as dist

    # PyTorch would log each failed try, and wait ever longer between them.
    while True:
        with suppress(OSError), socket.create_connection((address, port), timeout=1):
            break
        time.sleep(0.02)
    return dist.TCPStore(address, port, wait_for_workers=False)  # type: ignore[attr-defined]


def _from_environment() -> StoreRendezvous | None:
    rank, size = _rank_and_size_from_environment()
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
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return StoreRendezvous(
        rank, size, partial(serve_store if is_server else _connect_to_store, address, port)
    )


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


def mpi_size_variable() -> str | None:
    """Returns the variable with the job's size, if an MPI launcher has started this process."""
    # torchrun and spawn may themselves run under mpirun or srun, whose variables they pass on.
    if "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process():
        return None
    return next((size for rank, size in _MPI_VARIABLES.items() if rank in os.environ), None)


def mpirun_local_rank() -> str | None:
    """Returns None unless mpirun or halayrun has started this process."""
    local_rank = os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ.get("MPI_LOCALRANKID")
    return local_rank if mpi_size_variable() else None


def find_rendezvous(group: StoreRendezvous | None = None) -> StoreRendezvous | None:
    """Returns None if this process is alone, or if an MPI launcher has started it.

    `group` stands for torch.distributed's default group while that is being made.
    """
    group = group or _from_process_group()
    if size_variable := mpi_size_variable():
        return group if group and _integer(size_variable) == 1 else None
    return group or _from_environment()
