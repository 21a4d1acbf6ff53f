"""halay.as_horovod, under programs that know only Horovod."""

import pytest


def test_horovods_modules_mean_halays(launch):
    text = """
import importlib.metadata, importlib.util, sys
import halay.as_horovod, horovod
assert importlib.util.find_spec("horovod.torch") and "torch" not in sys.modules
assert importlib.metadata.version("horovod") == horovod.__version__ == "0.28.1"
for name in "mxnet", "spark", "run": assert not importlib.util.find_spec("horovod." + name)
from horovod.common.util import extension_available, gpu_available, mpi_built, nccl_built
assert mpi_built(verbose=True) and nccl_built() == gpu_available("torch")
assert extension_available("torch") and not extension_available("mxnet")
import horovod.torch as hvd, halay.torch
assert hvd is halay.torch and hvd.mpi_ops.Sum == hvd.Sum and horovod.run is halay.run
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.common.process_sets import global_process_set
from horovod.runner import run
from horovod.torch.compression import Compression, Compressor
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.functions import broadcast_parameters
from horovod.torch.optimizer import DistributedOptimizer
from horovod.torch.mpi_ops import *
assert HorovodInternalError is hvd.HorovodInternalError
assert global_process_set is hvd.global_process_set
assert allreduce_async_ == hvd.allreduce_async_"""
    finished = launch(None, "-c", text)
    assert finished.returncode == 0, finished.stderr


def test_horovods_modules_for_tensorflow_mean_halays(launch):
    text = """
import halay.as_horovod
import horovod.tensorflow as hvd, horovod.tensorflow.keras as hvd_keras, horovod.jax
import halay.jax, halay.keras, halay.tensorflow
assert hvd is halay.tensorflow and horovod.jax is halay.jax
assert hvd_keras.DistributedOptimizer is halay.keras.DistributedOptimizer
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.functions import broadcast_variables
from horovod.tensorflow.keras.callbacks import BestModelCheckpoint
from horovod.tensorflow.keras.elastic import KerasState
from horovod.tensorflow.mpi_ops import size_op
assert Compression is hvd.Compression and size_op is hvd.size_op
assert BestModelCheckpoint is halay.keras.callbacks.BestModelCheckpoint"""
    finished = launch(None, "-c", text, env={"KERAS_BACKEND": "tensorflow"})
    assert finished.returncode == 0, finished.stderr


def test_it_refuses_to_come_after_horovod(launch, tmp_path):
    (tmp_path / "horovod.py").touch()
    assert "imported already" in launch(None, "-c", "import horovod, halay.as_horovod").stderr


def test_run_takes_horovods_keywords_and_its_ranks_find_horovod(launch):
    text = """
import halay.as_horovod, horovod
def work():
    import os, horovod.numpy as hvd
    hvd.init()
    return hvd.size(), os.environ["HOROVOD_RANK"]
print(horovod.run(
    work, np=2, min_np=None, max_np=None, slots=None, reset_limit=None, cooldown_range=None,
    hosts="localhost:2", hostfile=None, host_discovery_script=None, start_timeout=30, ssh_port=22,
    ssh_identity_file=None, disable_cache=True, output_filename="logs", verbose=0, use_gloo=True,
    use_mpi=None, mpi_args="", network_interface=None, network_interfaces=["lo"],
    executable=None))"""
    finished = launch(None, "-c", text)
    assert finished.stdout == "[(2, '0'), (2, '1')]\n", finished.stderr


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.thorough)])
def test_ignite_matches_one_process_across_a_resume(launch, ranks):
    text = f"""
import halay.as_horovod, ignite.distributed as idist, torch
from ignite.engine import create_supervised_trainer
def train(_, name, parts):
    rank, size = idist.get_rank(), idist.get_world_size()
    batches = torch.randn(6, 6, 4, generator=torch.Generator().manual_seed(0))[:, rank::size]
    for part, some in enumerate(batches.chunk(parts)):
        torch.manual_seed(rank)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        if part and rank == 0:
            for own, saved in zip([model, optimizer], torch.load(name)): own.load_state_dict(saved)
        model, optimizer = idist.auto_model(model), idist.auto_optim(optimizer)
        create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(list(zip(some, some)))
        if rank == 0: torch.save([model.state_dict(), optimizer.state_dict()], name)
idist.spawn("horovod", train, ("halay", 2), nproc_per_node={ranks})
train(0, "plain", 1)
torch.testing.assert_close(torch.load("halay")[0], torch.load("plain")[0])"""
    finished = launch(None, "-c", text)
    assert finished.returncode == 0, finished.stderr
