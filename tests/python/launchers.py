"""Starts a Python program's ranks in each way that users do."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import halay

BIN = Path(sys.executable).parent
HERE = Path(__file__).parent
TRAINER = HERE / "trainer.py"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "HALAY_TIMEOUT_SECONDS": "60",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PYTHONPATH": str(HERE),
}
OWN_MPIRUN = Path(halay.__file__).parent / "lib/mpich/bin/mpiexec.hydra"
# Each is followed by the number of ranks.
COMMANDS = {
    "halayrun": [BIN / "halayrun", "--no-tag-output", "-np"],
    "halayrun on its own MPICH": [
        BIN / "halayrun",
        "--no-tag-output",
        "--mpirun",
        OWN_MPIRUN,
        "-np",
    ],
    "mpirun": ["mpirun", "--oversubscribe", "-np"],
    "torchrun": [BIN / "torchrun", "--standalone", "--no-python", "--nproc-per-node"],
}
# With no launcher, each rank gets one of these sets of variables.
VARIABLES = {
    "variables": {"RANK": "{rank}", "WORLD_SIZE": "{size}"},
    "lightning": {"LOCAL_RANK": "{rank}", "WORLD_SIZE": "{size}", "NODE_RANK": "0"},
    "srun": {"SLURM_PROCID": "{rank}", "SLURM_STEP_NUM_TASKS": "{size}"},
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_job(folder, launcher, size, *arguments, env=None):
    """Returns the exit status of each command that it has started, and all their output."""
    program, environment = [sys.executable, *arguments], os.environ | ENVIRONMENT | (env or {})
    if launcher in COMMANDS:
        starts = [([*COMMANDS[launcher], size, *program], {})]
    elif launcher == "accelerate":
        # Only with --multi_gpu does it start several processes, even of a program for CPUs.
        flags = ["--multi_gpu", "--main_process_port", free_port(), "--num_processes", size]
        starts = [([BIN / "accelerate", "launch", *flags, *arguments], {})]
    elif launcher == "none":
        starts = [(program, {})]
    else:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        templates = master | VARIABLES[launcher]
        starts = [
            (program, {name: text.format(rank=rank, size=size) for name, text in templates.items()})
            for rank in range(size)
        ]
    with (folder / "output").open("w+") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        processes = [
            subprocess.Popen(list(map(str, argv)), cwd=folder, env=environment | own, **streams)
            for argv, own in starts
        ]
        try:
            statuses = [process.wait(120) for process in processes]
        except subprocess.TimeoutExpired:
            for process in processes:
                process.terminate()
            pytest.fail(f"the job hangs: {(folder / 'output').read_text()}")
    return statuses, (folder / "output").read_text()


def expect_one_job(output, size):
    expected = [f"trained {rank} of {size} with {size} here" for rank in range(size)]
    assert sorted(re.findall("trained .* here", output)) == expected, output
