"""The names that every front end offers."""

from halay import elastic
from halay._core.errors import HorovodInternalError
from halay._core.handles import barrier, poll, synchronize
from halay._core.library import c
from halay._core.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from halay._core.reductions import Adasum, Average, Max, Min, Product, Sum
from halay._core.world import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    mpi_threads_supported,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "barrier",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]


def _always() -> bool:
    return True


def _never() -> bool:
    return False


def cuda_built() -> bool:
    return bool(c.halay_has_cuda())


mpi_built = mpi_enabled = _always
ccl_built = ddl_built = gloo_built = gloo_enabled = rocm_built = _never
# A build for GPUs loads NCCL when it needs it.
nccl_built = cuda_built
