"""The names that every front end offers."""

import atexit as _atexit

from halay._core.at_exit import end_context as _end_context
from halay._core.compression import Compression as Compression
from halay._core.errors import HorovodInternalError as HorovodInternalError
from halay._core.handles import barrier as barrier
from halay._core.handles import poll as poll
from halay._core.handles import synchronize as synchronize
from halay._core.library import cuda_built as cuda_built
from halay._core.metrics import average_metrics as average_metrics
from halay._core.process_sets import ProcessSet as ProcessSet
from halay._core.process_sets import add_process_set as add_process_set
from halay._core.process_sets import global_process_set as global_process_set
from halay._core.process_sets import remove_process_set as remove_process_set
from halay._core.reductions import Adasum as Adasum
from halay._core.reductions import Average as Average
from halay._core.reductions import Max as Max
from halay._core.reductions import Min as Min
from halay._core.reductions import Product as Product
from halay._core.reductions import Sum as Sum
from halay._core.world import cross_rank as cross_rank
from halay._core.world import cross_size as cross_size
from halay._core.world import is_initialized as is_initialized
from halay._core.world import local_rank as local_rank
from halay._core.world import local_size as local_size
from halay._core.world import mpi_threads_supported as mpi_threads_supported
from halay._core.world import rank as rank
from halay._core.world import shutdown as shutdown
from halay._core.world import size as size
from halay._core.world import start_timeline as start_timeline
from halay._core.world import stop_timeline as stop_timeline

_atexit.register(_end_context)


def _always() -> bool:
    return True


def _never() -> bool:
    return False


mpi_built = mpi_enabled = _always
ccl_built = ddl_built = gloo_built = gloo_enabled = rocm_built = _never
# A build for GPUs always supports NCCL, which it loads on first use.
nccl_built = cuda_built
