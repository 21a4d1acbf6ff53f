"""Jobs with a rank that stalls or dies, little shared memory, or the limits of a container."""

import os
import re

import pytest
from conftest import ROOT, fields

TIMEOUT = 6
# These processes end in mid-job on purpose, with their memory still allocated.
NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}


@pytest.mark.parametrize("transport", ["shared-memory", "messages"])
@pytest.mark.parametrize("fault", ["stall-between-steps", "stall-inside-a-step"])
def test_a_stalled_rank_is_named_and_the_job_ends(build, fault, transport):
    settings = {"HALAY_TIMEOUT_SECONDS": "2", "HALAY_TRANSPORT": transport}
    finished = build.run("faulty_job", fault, ranks=2, env=NO_LEAK_CHECK | settings)
    assert finished.returncode != 0
    assert f"step: {TIMEOUT} halay_step has waited 2 s for rank 1" in finished.stdout
    assert f"again: {TIMEOUT} the context is broken" in finished.stdout
    assert f"shutdown: {TIMEOUT}" in finished.stdout


@pytest.mark.parametrize("fault", ["die", "return"])
def test_a_rank_that_dies_or_exits_ends_the_job(build, fault):
    finished = build.run("faulty_job", fault, ranks=3, env=NO_LEAK_CHECK)
    assert finished.returncode != 0
    assert "waited" not in finished.stdout
    assert ("without a successful halay_shutdown" in finished.stderr) == (fault == "return")


def test_time_spent_suspended_is_not_time_spent_waiting(build):
    finished = build.run("faulty_job", "suspend", ranks=2, env=NO_LEAK_CHECK)
    assert finished.returncode == 0, finished.stderr


def test_a_forked_child_does_not_finalize_mpi(build):
    assert build.run("faulty_job", "fork", ranks=2, env=NO_LEAK_CHECK).returncode == 0


def with_small_shared_memory(command):
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", *command]


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(("length", "warnings"), [(1_000_000, 0), (3_900_000, 1), (6_000_000, 1)])
def test_64_mb_of_shared_memory_gives_one_warning_then_messages(build, length, warnings):
    (build.work / "model.tsv").write_text(f"w\t{length}\n")
    command = build.command("halay-bench", "step", "--workload", "model.tsv", "--steps", 1, ranks=2)
    finished = build.execute(with_small_shared_memory(command))
    assert "step_ms" in fields(finished)
    assert finished.stderr.count("halay: warning: on rank 0: /dev/shm has") == warnings
    assert ("transport messages" if warnings else "transport shared-memory") in finished.stdout


@pytest.mark.usefixtures("namespaces")
def test_demanding_shared_memory_that_is_not_there_is_an_error(build):
    workload = ROOT / "bench/workloads/resnet50.tsv"
    command = build.command("halay-bench", "step", "--workload", workload, ranks=2)
    finished = build.execute(
        with_small_shared_memory(command), {"HALAY_TRANSPORT": "shared-memory"}
    )
    assert finished.returncode == 1
    assert "MiB are needed" in finished.stderr


@pytest.mark.usefixtures("namespaces")
def test_a_model_beyond_a_containers_memory_is_refused_with_the_sizes(build):
    script = "mount -t tmpfs tmpfs /sys/fs/cgroup && echo 1073741824 >/sys/fs/cgroup/memory.max && "
    script += 'echo 0 >/sys/fs/cgroup/memory.swap.max && exec "$@"'
    workload = ROOT / "bench/workloads/bert-base.tsv"
    command = build.command(
        "halay-bench", "step", "--workload", workload, "--no-baselines", ranks=2
    )
    finished = build.execute(["unshare", "--mount", "sh", "-c", script, "sh", *command])
    assert finished.returncode == 1
    assert re.search(r"needs 1.2 GiB for each .* 2 rank.* may use 1.0 GiB", finished.stderr)


def in_control_groups(build, membership, files, command):
    """Wraps a command to see `membership` as /proc/self/cgroup and `files` in /sys/fs/cgroup."""
    (build.work / "membership").write_text(membership)
    for name, value in files.items():
        path = build.work / "groups" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    script = "mount --bind groups /sys/fs/cgroup && mount --bind membership /proc/$$/cgroup && "
    return ["unshare", "--mount", "sh", "-c", script + 'exec "$@"', "sh", *command]


def cpu_quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(
    ("group", "files", "is_limited"),
    [
        ("/", cpu_quota("cpu", 50000), True),
        ("/", cpu_quota("cpu", -1), False),
        ("/job/step", cpu_quota("cpu/job", 50000) | cpu_quota("cpu/job/step", -1), True),
        ("/job", cpu_quota("cpu/other", 50000) | cpu_quota("cpu/job", -1), False),
        # A container's cgroup is mounted at the root, but /proc/self/cgroup shows the host's path.
        ("/docker/f00", cpu_quota("cpu", 50000), True),
        ("/docker/f00/job", cpu_quota("cpu", -1) | cpu_quota("cpu/job", 50000), True),
        ("/", {"v2/cpu.max": "50000 50000", "v2/job/cpu.max": "max 50000"}, True),
    ],
)
def test_a_quota_of_one_cpu_gives_one_thread(build, group, files, is_limited):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this needs two CPUs")
    membership = f"5:cpuset:/other\n4:cpuacct,cpu:{group}\n0::/v2/job\n"
    command = in_control_groups(build, membership, files, build.command("named_job", "nothing"))
    finished = build.execute(command, {"HALAY_LOG_LEVEL": "debug"})
    assert (re.search(r"(\d+) thread\(s\)", finished.stderr)[1] == "1") == is_limited


@pytest.mark.usefixtures("namespaces")
def test_a_schedulers_memory_limit_counts_under_cgroup_v1(build):
    files = {f"memory/job/memory.{name}limit_in_bytes": 1 << 30 for name in ("", "memsw.")}
    files["memory/job/step/memory.limit_in_bytes"] = 1 << 62
    workload = ROOT / "bench/workloads/bert-base.tsv"
    command = build.command("halay-bench", "step", "--workload", workload, "--no-baselines")
    finished = build.execute(in_control_groups(build, "4:memory:/job/step\n", files, command))
    assert "may use 1.0 GiB" in finished.stderr


# Stands in for ssh: each "host" is this machine with its own name and its own /dev/shm.
REMOTE_SHELL = """#!/bin/sh
host=host${1##*.}
shift
exec unshare --mount --uts sh -c "hostname $host; mount -t tmpfs tmpfs /dev/shm; $*"
"""


@pytest.mark.usefixtures("namespaces")
def test_two_hosts_under_plain_mpirun_get_the_same_weights(build, data):
    fake_ssh = build.work / "fake_ssh"
    fake_ssh.write_text(REMOTE_SHELL)
    fake_ssh.chmod(0o755)
    mpi = ["-H", "127.0.0.2:2,127.0.0.3:1", "--bind-to", "none"]
    for name, value in {
        "plm_rsh_agent": fake_ssh,
        "plm_rsh_no_tree_spawn": 1,
        "oob_tcp_if_include": "lo",
        "btl_tcp_if_include": "lo",
    }.items():
        mpi += ["--mca", name, value]
    flags = ["halay-train", "--data", data, "--batch", 32, "--epochs", 1]
    settings = NO_LEAK_CHECK | {"HALAY_THREADS": "1"}
    finished = build.run(*flags, ranks=3, mpi=mpi, env=settings)
    assert fields(finished) == build.result(*flags, ranks=3, env=settings)
    assert "3 rank(s) on 2 host(s); transport shared-memory+messages" in finished.stdout
