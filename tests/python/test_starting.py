"""hvd.init() under every launcher, and under none."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from launchers import (
    BIN,
    COMMANDS,
    ENVIRONMENT,
    HERE,
    TRAINER,
    VARIABLES,
    expect_one_job,
    free_port,
    run_job,
)


@pytest.mark.parametrize("launcher", [*COMMANDS, *VARIABLES])
def test_the_ranks_make_one_job(tmp_path, launcher):
    statuses, output = run_job(tmp_path, launcher, 2, TRAINER)
    assert not any(statuses), output
    expect_one_job(output, 2)


SPAWNING = """
import sys, torch.distributed as dist, torch.multiprocessing as mp, halay.torch as hvd, trainer
def main(rank, is_late):
    if is_late: hvd.init()
    dist.init_process_group("gloo", "file://{folder}/store", rank=rank, world_size=2)
    trainer.train()
    sys.stdout.flush()
if __name__ == "__main__":
    mp.start_processes(main, ({is_late},), 2, start_method="{method}")"""


@pytest.mark.parametrize(("ranks", "method"), [(None, "spawn"), (None, "fork"), (1, "spawn")])
def test_spawned_processes_meet_through_their_group(launch, tmp_path, ranks, method):
    (tmp_path / "a.py").write_text(SPAWNING.format(folder=tmp_path, is_late=False, method=method))
    finished = launch(ranks, "a.py", env=ENVIRONMENT)
    assert finished.returncode == 0, finished.stderr
    assert "halay:" not in finished.stderr
    expect_one_job(finished.stdout, 2)


def test_spawned_processes_under_mpirun_meet_through_their_variables(launch):
    text = f"""
import os, sys, torch.multiprocessing as mp, trainer
def main(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost")
    os.environ.update(MASTER_PORT="{free_port()}")
    trainer.train()
mp.start_processes(main, (), 2, start_method="fork")"""
    expect_one_job(launch(1, "-c", text, env=ENVIRONMENT).stdout, 2)


def test_a_local_rank_of_minus_one_means_alone(launch):
    expect_one_job(launch(None, TRAINER, env={"LOCAL_RANK": "-1", "WORLD_SIZE": "1"}).stdout, 1)


def test_a_site_may_insist_on_ucx(tmp_path):
    if "pml: ucx" not in subprocess.getoutput("ompi_info"):
        pytest.skip("the system's Open MPI has no UCX")
    site = {
        f"OMPI_MCA_{name}": value
        for name, value in [("pml", "ucx"), ("pml_ucx_tls", "tcp"), ("pml_ucx_devices", "any")]
    }
    assert run_job(tmp_path, "mpirun", 2, "-c", "import halay.numpy as h; h.init()", env=site)[
        0
    ] == [0]


def test_a_group_that_comes_after_init_is_refused(launch, tmp_path):
    (tmp_path / "a.py").write_text(SPAWNING.format(folder=tmp_path, is_late=True, method="fork"))
    assert (
        "call hvd.init() after init_process_group" in launch(None, "a.py", env=ENVIRONMENT).stderr
    )


@pytest.mark.parametrize("launcher", ["torchrun", "variables"])
def test_a_group_and_a_second_init_may_follow(tmp_path, launcher):
    text = """
import torch.distributed as dist, halay.torch as hvd, trainer
hvd.init(); hvd.shutdown(); hvd.init()
dist.init_process_group("gloo"); dist.barrier()
trainer.train()
dist.destroy_process_group()"""
    expect_one_job(run_job(tmp_path, launcher, 2, "-c", text)[1], 2)


def test_torchrun_restarts_a_job(tmp_path):
    fault = (
        "if step == 2 and rank == 0 == int(os.environ['TORCHELASTIC_RESTART_COUNT']): os.abort()"
    )
    statuses, output = run_job(
        tmp_path, "torchrun", 2, TRAINER, fault, env={"PET_MAX_RESTARTS": "1"}
    )
    assert statuses == [0], output
    expect_one_job(output, 2)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, "rank 1 of 2, but .* set MASTER_ADDR"),
        (
            {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "NODE_RANK": "1"},
            "needs RANK or LOCAL_WORLD_SIZE",
        ),
        ({"WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, "WORLD_SIZE is set but RANK is not"),
        ({"RANK": "1"}, "is set but WORLD_SIZE is not"),
        ({"WORLD_SIZE": "two", "RANK": "0"}, "WORLD_SIZE is 'two', but must be a whole number"),
        ({"WORLD_SIZE": "2", "RANK": "2", "MASTER_ADDR": "localhost"}, "there is no rank 2 of 2"),
    ],
)
def test_variables_that_make_no_job_are_refused(launch, env, cause):
    assert re.search(cause, launch(None, "-c", "import halay.numpy as h; h.init()", env=env).stderr)


@pytest.mark.parametrize("late_rank", [0, 1])
def test_a_rank_that_is_late_for_init_is_named(tmp_path, late_rank):
    text = f"import os, halay.torch as hvd; os.environ['RANK'] == '{late_rank}' or hvd.init()"
    limits = {"HALAY_STALL_WARNING_SECONDS": "1", "HALAY_TIMEOUT_SECONDS": "1.5"}
    output = run_job(tmp_path, "variables", 2, "-c", text, env=limits)[1]
    assert f"halay_init has waited 1 s for rank {late_rank}\n" in output
    assert f"HorovodInternalError: halay_init has waited 1.5 s for rank {late_rank};" in output


@pytest.mark.parametrize(
    ("rank", "cause"), [(0, "a free MASTER_PORT"), (1, "waited 1 s for rank 0")]
)
def test_a_port_that_another_service_holds_is_no_hang(launch, rank, cause):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        env |= {
            "MASTER_PORT": str(silent.getsockname()[1]),
            "HALAY_TIMEOUT_SECONDS": str(1 if rank else 60),
        }
        finished = launch(None, TRAINER, env=env)
    assert finished.returncode == 1
    assert cause in finished.stderr


def test_a_rank_that_comes_twice_is_named(tmp_path):
    text = "import os, halay.torch as hvd\n"
    text += "os.environ['RANK'] = min(os.environ['RANK'], '1'); hvd.init()"
    output = run_job(tmp_path, "variables", 3, "-c", text, env={"HALAY_TIMEOUT_SECONDS": "8"})[1]
    assert "two processes are rank 1" in output


def test_torchrun_does_not_wait_for_a_rank_that_has_exited(tmp_path):
    text = "import os, halay.torch as hvd; os.environ['RANK'] == '1' or hvd.init()"
    statuses, output = run_job(tmp_path, "torchrun", 2, "-c", text)
    assert statuses == [1]
    assert "rank 1 has exited without calling hvd.init()" in output


@pytest.mark.parametrize("launcher", ["halayrun", "halayrun on its own MPICH", "variables"])
def test_init_leaves_the_signals_and_variables_and_opens_no_port(tmp_path, launcher):
    text = """
import os, re, signal, subprocess, torch.distributed, halay.numpy as hvd
from pathlib import Path
def state():
    masks = re.findall(r"Sig(?:Cgt|Ign):\\s*(\\w+)", Path("/proc/self/status").read_text())
    names = re.findall(r"^(?:PMI_|UCX_TLS).*", subprocess.getoutput("env"), re.M)
    return [int(mask, 16) % 2**31 for mask in masks], names
caught = []
for number in signal.SIGUSR1, signal.SIGFPE: signal.signal(number, lambda n, _: caught.append(n))
before = state()
hvd.init()
assert state() == before
for number in signal.SIGUSR1, signal.SIGFPE: signal.raise_signal(number)
assert len(caught) == 2
sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
own = [line.split()[3] for line in sockets if re.findall(r"pid=(\\d+)", line) == [str(os.getpid())]]
assert all(address.startswith("127.0.0.1:") for address in own), own"""
    statuses, output = run_job(tmp_path, launcher, 2, "-c", text)
    assert not any(statuses), output


def test_halayrun_starts_from_a_process_that_has_started_mpi(launch):
    text = f"""
import subprocess, sys, halay.numpy as hvd
from mpi4py import MPI
hvd.init()
halayrun = {str(BIN / "halayrun")!r}
sys.exit(subprocess.call([halayrun, "-np", "2", sys.executable, {str(TRAINER)!r}]))"""
    finished = launch(None, "-c", text, env=ENVIRONMENT)
    assert finished.returncode == 0, finished.stderr
    expect_one_job(finished.stdout, 2)


def test_torchrun_works_beside_another_mpi(tmp_path):
    text = "from mpi4py import MPI; import trainer; trainer.train()"
    statuses, output = run_job(tmp_path, "torchrun", 2, "-c", text)
    assert statuses == [0], output
    expect_one_job(output, 2)


SITES = {
    "Open MPI v4": shutil.which("mpirun.openmpi") or "absent",
    "Open MPI v5": HERE.parents[1] / ".venv/open-mpi-5/bin/mpirun",
    "MPICH": HERE.parents[1] / "build/kit/venv/bin/mpirun",
}


@pytest.mark.parametrize("through_halayrun", [False, True])
@pytest.mark.parametrize("name", SITES)
def test_a_sites_launcher_gets_its_own_mpi(name, through_halayrun):
    mpirun = Path(SITES[name])
    if not mpirun.exists():
        pytest.skip(f"{name} is not installed")
    text = """
import numpy as np, halay.numpy as hvd
hvd.init()
assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 2
paths = {line.split()[-1] for line in open("/proc/self/maps") if "/libmpi.so" in line}
if hvd.rank() == 0: print(*paths)"""
    launcher = [BIN / "halayrun", "--no-tag-output"] if through_halayrun else [mpirun]
    path = f"{mpirun.parent}:/usr/bin:/bin"
    command = [*launcher, "-np", "2", BIN / "python", "-c", text]
    output = subprocess.check_output(
        command, env=os.environ | ENVIRONMENT | {"PATH": path}, text=True, timeout=60
    )
    assert Path(output.strip()).is_relative_to(mpirun.parents[1].resolve() / "lib")


def test_init_process_group_starts_halay_with_its_timeout(tmp_path):
    text = """
import datetime, os, time, torch.distributed as dist, halay.torch as hvd
del os.environ["HALAY_TIMEOUT_SECONDS"]
rank, store = int(os.environ["RANK"]), dist.FileStore("store", 2)
store.set(str(rank), "has imported"); store.wait(["0", "1"])
dist.init_process_group("halay", None, datetime.timedelta(seconds=4), 2, rank, store)
dist.barrier() if hvd.rank() == 0 else time.sleep(6)"""
    output = run_job(tmp_path, "variables", 2, "-c", text)[1]
    assert re.search("HorovodInternalError: .* waited 4 s for rank 1", output), output
