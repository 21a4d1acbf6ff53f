"""Jobs of the Python package across hosts, with no MPI launcher or with the package's own."""

import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("halay")
pytestmark = pytest.mark.usefixtures("virtual")

BIN = Path(sys.executable).parent
TRAINER = Path(__file__).parents[1] / "python/trainer.py"


def run_on_hosts(cluster, commands):
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(cluster.start_command(command, {"OMP_NUM_THREADS": "1"}, host))
            for host, command in zip(cluster.names, commands, strict=False)
        ]
        for job in jobs:
            job.wait()
    return jobs


def trained(jobs):
    return sorted(
        re.findall(r"trained (\d) of (\d) with (\d)", "".join(job.stdout for job in jobs))
    )


def test_torchrun_spans_two_hosts_and_restarts_after_a_kill(cluster):
    fault = """
if (step, rank) == (2, 2) and not os.path.exists("killed"):
    open("killed", "w").close()
    os.kill(os.getpid(), 9)"""
    torchrun = [BIN / "torchrun", "--nnodes=2", "--nproc-per-node=2", "--max-restarts=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=host0:29400"]
    jobs = run_on_hosts(cluster, [[*torchrun, TRAINER, fault]] * 2)
    assert trained([job.succeed() for job in jobs]) == [(str(rank), "4", "2") for rank in range(4)]
    assert (cluster.work / "killed").exists()
    cluster.expect_clean("host0", "host1")


@pytest.mark.parametrize("victim", [0, 2])
def test_with_no_launcher_the_other_hosts_name_a_killed_rank(cluster, victim):
    fault = f"""
if (step, rank) == (2, {victim}):
    if os.fork() == 0: time.sleep(12); os._exit(0)
    open("killed", "w").close()
    os.kill(os.getpid(), 9)"""
    settings = ["env", "WORLD_SIZE=3", "MASTER_ADDR=host0"]
    commands = [[*settings, f"RANK={rank}", sys.executable, TRAINER, fault] for rank in range(3)]
    jobs = run_on_hosts(cluster, commands)
    assert time.time() - (cluster.work / "killed").stat().st_mtime < 10
    for job in jobs[:victim] + jobs[victim + 1 :]:
        assert job.wait() == 1
        assert re.search(f"HorovodInternalError: .*rank {victim} has ended", job.stderr)
    assert not any(map(cluster.virtual.shared_memory, cluster.names))


def test_a_rank_that_has_shut_down_may_vanish(cluster):
    text = """
import os, time, numpy as np, halay.numpy as hvd
hvd.init(); rank = hvd.rank(); hvd.shutdown()
if rank == 1: os._exit(0)
time.sleep(1); hvd.init([0]); hvd.allreduce(np.ones(1))"""
    settings = ["env", "WORLD_SIZE=2", "MASTER_ADDR=host0"]
    for job in run_on_hosts(
        cluster, [[*settings, f"RANK={rank}", sys.executable, "-c", text] for rank in range(2)]
    ):
        job.succeed()


def test_halay_run_spans_hosts_on_the_packages_own_mpich(cluster):
    text = f"""
import pathlib, sys, halay
sys.path.append({str(TRAINER.parent)!r})
import trainer
mpirun = pathlib.Path(halay.__file__).with_name("lib") / "mpich/bin/mpiexec.hydra"
options = dict(hosts="host0:1,host1:2", network_interfaces=["eth0"], mpirun=mpirun)
print(halay.run(lambda: trainer.train() or trainer.hvd.rank(), num_proc=3, **options))"""
    (job,) = run_on_hosts(cluster, [[sys.executable, "-c", text]])
    assert job.succeed().stdout.endswith("[0, 1, 2]\n")
    assert trained([job]) == [("0", "3", "1"), ("1", "3", "2"), ("2", "3", "2")]
