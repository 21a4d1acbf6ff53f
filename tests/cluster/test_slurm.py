"""Which GPUs the ranks get in a Slurm job, with doubles of Slurm and of the CUDA driver."""

import json
import os
import shlex

import pytest
from conftest import ROOT
from slurm_double import JOB_ID, count_gpus
from virtual_hosts import HERE, PYTHON

pytestmark = pytest.mark.usefixtures("virtual")

ONE, TWO, THREE = "gpu:1(IDX:3)", "gpu:h100:2(IDX:0,2)", "gpu:h100:3(IDX:0-2)"
MIXED = "gpu:a100:2(IDX:0-1),nic:1(IDX:0),gpu:1g.10gb:1(IDX:2)"
SHOW_GPUS = ["sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES"]


def devices(count):
    return ",".join(map(str, range(count)))


def sbatch(first, second):
    """The command runs on host0, which is the job's first node."""
    return {"host0": first, "host1": second}


def salloc(first, second):
    """The command runs on host0, which is a login node."""
    return {"host1": first, "host2": second}


def in_job(cluster, nodes, request, argv, **variables):
    """Runs `argv` with what Slurm gives a job. An empty request stands for --exclusive alone."""
    tools = cluster.work / "tools"
    tools.mkdir(exist_ok=True)
    (tools / "job.json").write_text(json.dumps({"nodes": nodes, "request": request}))
    for name in ("srun", "scontrol"):
        double = [*PYTHON, str(HERE / "slurm_double.py"), str(tools / "job.json"), name]
        (tools / name).write_text(f'#!/bin/sh\nexec {shlex.join(double)} "$@"\n')
        (tools / name).chmod(0o755)
    env = {
        "PATH": f"{tools}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(cluster.build / "tests/driver"),
        "DOUBLE_GPU_BUSES": "1234",
        "CUDA_VISIBLE_DEVICES": devices(count_gpus(nodes.get("host0", ""))),
        "SLURM_JOB_ID": JOB_ID,
        "SLURM_JOB_NODELIST": ",".join(nodes),
    }
    for option in request.keys() - {"gres"}:
        env["SLURM_" + option.upper().replace("-", "_")] = request[option]
    command = ["env", "-u", "HALAYRUN_REMOTE_SHELL", *argv]
    with cluster.start_command(command, env | variables) as job:
        job.wait()
    return job


def halayrun(cluster, *arguments):
    return [cluster.build / "bin/halayrun", "--no-tag-output", *arguments]


def lines_of(job):
    return sorted(job.succeed().stdout.splitlines())


def a_rank_for_each_gpu(nodes):
    counts = {name: count_gpus(gres) for name, gres in nodes.items()}
    return [f"{name} {devices(count)}" for name, count in counts.items() for _ in range(count)]


TASKS = {"SLURM_NTASKS": "4", "SLURM_TASKS_PER_NODE": "3,1"}
JOBS = {
    "per node": (sbatch(TWO, TWO), {"gpus-per-node": "h100:2"}, {}),
    "per task": (salloc(THREE, ONE), {"gpus-per-task": "1"}, TASKS),
    "in all": (sbatch(ONE, MIXED), {"gpus": "4"}, {}),
    "in all and per node": (sbatch(TWO, TWO), {"gpus": "4", "gpus-per-node": "2"}, {}),
    "bound to tasks": (sbatch(TWO, TWO), {"gres": "gpu:2"}, {"SLURM_GPU_BIND": "single:1"}),
    "exclusive": (salloc(TWO, MIXED), {}, {}),
    "exclusive, with fewer per node": (sbatch(TWO, TWO), {"gpus-per-node": "1"}, {}),
    "exclusive, with fewer in all": (sbatch(THREE, THREE), {"gpus": "2"}, {}),
}


@pytest.mark.parametrize("kind", JOBS)
def test_each_node_gets_all_the_gpus_that_the_job_holds_there(cluster, kind):
    nodes, request, variables = JOBS[kind]
    job = in_job(cluster, nodes, request, halayrun(cluster, *SHOW_GPUS), **variables)
    assert lines_of(job) == a_rank_for_each_gpu(nodes)


def test_a_task_gets_one_rank_even_if_the_job_holds_more_gpus(cluster):
    tasks = {"SLURM_NTASKS": "2", "SLURM_TASKS_PER_NODE": "1(x2)"}
    argv = halayrun(cluster, *SHOW_GPUS)
    job = in_job(cluster, sbatch(THREE, THREE), {"gpus-per-task": "1"}, argv, **tasks)
    assert lines_of(job) == ["host0 0,1,2", "host1 0,1,2"]


def test_a_step_keeps_the_jobs_other_resources(cluster):
    argv = halayrun(cluster, "-np", 2, "printenv", "SLURM_DOUBLE_GRES")
    job = in_job(cluster, salloc(MIXED, MIXED), {"gres": "nic:1,gpu:3,gpumem:8G"}, argv)
    assert [line.replace("gpu:3,", "") for line in lines_of(job)] == ["nic:1,gpumem:8G"] * 2


@pytest.mark.parametrize("gres", ["", "(null)"])
def test_a_node_without_gpus_is_asked_for_none(cluster, gres):
    job = in_job(cluster, salloc(ONE, gres), {}, halayrun(cluster, "-np", 2, *SHOW_GPUS))
    assert lines_of(job) == ["host1 0", "host2"]


@pytest.mark.parametrize(
    ("variables", "host", "held"),
    [({"DOUBLE_GPU_BUSES": "12"}, "host1", 3), ({"CUDA_VISIBLE_DEVICES": "0,1"}, "host0", 1)],
)
def test_a_host_with_an_unexpected_number_of_gpus_is_refused(cluster, variables, host, held):
    job = in_job(cluster, sbatch(ONE, THREE), {}, halayrun(cluster, *SHOW_GPUS), **variables)
    assert (job.wait(), job.stdout) == (1, "")
    assert f"cannot use {host}: CUDA sees 2 GPU(s) there, but the job holds {held};" in job.stderr
    assert "-x CUDA_VISIBLE_DEVICES=" in job.stderr


def test_the_user_may_choose_fewer_gpus(cluster):
    argv = halayrun(cluster, "-x", "CUDA_VISIBLE_DEVICES=1", *SHOW_GPUS)
    assert lines_of(in_job(cluster, sbatch(TWO, THREE), {}, argv)) == ["host0 1", "host1 1"]


def test_scontrol_must_answer_only_if_srun_is_needed(cluster):
    argv = halayrun(cluster, *SHOW_GPUS)
    job = in_job(cluster, sbatch(ONE, ONE), {}, argv, SLURM_JOB_ID="9")
    assert job.wait() == 1
    assert "job 9" in job.stderr
    assert "Invalid job id specified" in job.stderr
    assert lines_of(in_job(cluster, {"host0": ONE}, {}, argv, SLURM_JOB_ID="9")) == ["host0 0"]


def test_a_dry_run_counts_the_jobs_gpus(cluster):
    job = in_job(cluster, salloc(THREE, ONE), {}, halayrun(cluster, "--dry-run", "true"))
    assert {"host host1: 3 rank(s)", "host host2: 1 rank(s)"} < set(lines_of(job))


def test_the_batch_script_starts_a_rank_for_each_gpu(cluster):
    programs = cluster.work / "build/bin"
    programs.mkdir(parents=True)
    (programs / "halayrun").symlink_to(cluster.build / "bin/halayrun")
    (programs / "halay-train").write_text(f"#!/bin/sh\n{SHOW_GPUS[-1]} >>ranks\n")
    (programs / "halay-train").chmod(0o755)
    nodes = sbatch(TWO, TWO)
    in_job(cluster, nodes, {}, ["bash", ROOT / "launch/train.sbatch"]).succeed()
    assert sorted((cluster.work / "ranks").read_text().splitlines()) == a_rank_for_each_gpu(nodes)
