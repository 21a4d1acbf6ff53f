"""horovod.torch's interface: `import halay.torch as hvd`."""

import torch as _torch

from halay._common import *  # noqa: F403
from halay.torch import elastic as elastic
from halay.torch import optim as optim
from halay.torch._autograd import collectives
from halay.torch._batch_norm import SyncBatchNorm as SyncBatchNorm
from halay.torch._broadcasts import broadcast_optimizer_state as broadcast_optimizer_state
from halay.torch._broadcasts import broadcast_parameters as broadcast_parameters
from halay.torch._checkpoints.checkpoints import Checkpoints as Checkpoints
from halay.torch._data_loader import DataLoader as DataLoader
from halay.torch._devices import init as init
from halay.torch._distributed import DistributedOptimizer as DistributedOptimizer
from halay.torch._join import join as join
from halay.torch._reproducible import ReproducibleLoader as ReproducibleLoader
from halay.torch._sample_weights import weighted as weighted
from halay.torch._sampler import Sampler as Sampler
from halay.torch._sparse import sparse_allreduce_async as sparse_allreduce_async

if _torch.distributed.is_available():
    from halay.torch._process_group.registration import register as _register_backend

    _register_backend()

allreduce = collectives.allreduce
allreduce_ = collectives.allreduce_
allreduce_async = collectives.allreduce_async
allreduce_async_ = collectives.allreduce_async_
grouped_allreduce = collectives.grouped_allreduce
grouped_allreduce_ = collectives.grouped_allreduce_
grouped_allreduce_async = collectives.grouped_allreduce_async
grouped_allreduce_async_ = collectives.grouped_allreduce_async_
allgather = collectives.allgather
allgather_async = collectives.allgather_async
grouped_allgather = collectives.grouped_allgather
grouped_allgather_async = collectives.grouped_allgather_async
broadcast = collectives.broadcast
broadcast_ = collectives.broadcast_
broadcast_async = collectives.broadcast_async
broadcast_async_ = collectives.broadcast_async_
alltoall = collectives.alltoall
alltoall_async = collectives.alltoall_async
reducescatter = collectives.reducescatter
reducescatter_async = collectives.reducescatter_async
grouped_reducescatter = collectives.grouped_reducescatter
grouped_reducescatter_async = collectives.grouped_reducescatter_async
broadcast_object = collectives.broadcast_object
allgather_object = collectives.allgather_object
