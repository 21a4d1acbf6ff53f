"""What halayrun does only across hosts, and the virtual hosts themselves."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import wait_until
from virtual_hosts import REMOTE_SHELL


def test_arguments_environment_and_folder_reach_every_host(cluster):
    text = 'echo "$1|$2|$MINE|$HALAY_TIMELINE|$PWD|$SSH_TTY"'
    arguments = ["--timeline-filename", "a b.json", "sh", "-c", text, "sh", ":", "it's $(true);"]
    job = cluster.run((1, 1), *arguments, env={"MINE": '"x" `y`', "SSH_TTY": "here"}).succeed()
    common = f':|it\'s $(true);|"x" `y`|a b.json|{cluster.work}|'
    first, second = sorted(job.stdout.splitlines())
    assert first.startswith(f"[0] {common}")
    assert second.startswith(f"[1] {common}")
    assert first.endswith("|") or second.endswith("|")


@pytest.mark.usefixtures("virtual")
@pytest.mark.parametrize(
    ("hosts", "expected"), [("host2:1,host1:2", "211"), ("192.0.2.3:1,host0:2", "002")]
)
def test_ranks_follow_the_list_with_the_launchers_host_first(cluster, hosts, expected):
    flags = ["-H", hosts, "--network-interface", "eth0"]
    with cluster.start_command([cluster.build / "bin/halayrun", *flags, "uname", "-n"]) as job:
        lines = sorted(job.succeed().stdout.splitlines())
    assert lines == [f"[{rank}] host{host}" for rank, host in enumerate(expected)]


def test_sigterm_reaches_every_host_as_a_request_to_checkpoint(cluster):
    text = "trap 'echo saved; exit' TERM; echo up; while sleep 0.05; do :; done"
    with cluster.start((1, 2), "sh", "-c", text) as job:
        wait_until(lambda: job.stdout.count("up") == 3)
        job.process.terminate()
        assert (job.wait(), job.stdout.count("saved")) == (143, 3)


def test_sigterm_for_every_process_of_every_host_leaves_time_to_save(cluster, virtual):
    text = "trap 'sleep 3; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    with cluster.start((1, 2), "sh", "-c", text) as job:
        wait_until(lambda: job.stdout.count("up") == 3)
        for process in virtual.processes("host0") + virtual.processes("host1"):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGTERM)
        assert (job.wait(), job.stdout.count("saved")) == (143, 3), job.stderr


@pytest.mark.usefixtures("virtual")
@pytest.mark.parametrize("source", ["environment", "file"])
def test_a_sites_mpi_parameters_do_not_stop_a_job(cluster, source):
    agent = cluster.work.parent / f"agent-{os.getpid()}"  # Open MPI allows no space in the path
    agent.write_text(
        f'#!/bin/sh\n[ "$2" = Attempts=10 ] && shift 2 && exec {shlex.join(REMOTE_SHELL)} "$@"'
    )
    agent.chmod(0o755)
    settings = {"plm_rsh_agent": agent, "plm_rsh_args": "-o Attempts=10"}
    settings |= {"btl_tcp_if_exclude": "lo,docker0", "oob_tcp_if_exclude": "docker0"}
    variables = [f"OMPI_MCA_{name}={value}" for name, value in settings.items()]
    if source == "file":
        (cluster.work / "site").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
        variables = ["OMPI_MCA_mca_base_param_files=site"]
    unset = ["HALAYRUN_REMOTE_SHELL", "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"]
    command = [
        "env",
        *(f"--unset={name}" for name in unset),
        *variables,
        cluster.build / "bin/halayrun",
    ]
    command += [
        "-H",
        "host0:1,host1:1",
        "--network-interface",
        "eth0",
        cluster.build / "examples/minimal",
    ]
    try:
        with cluster.start_command(command) as job:
            assert job.succeed().stdout == "[0] w = 1.50\n"
    finally:
        agent.unlink()


def links(job):
    rows = re.findall(r"^ +[\d.]+ +([\d.]+)  (\S+) and (\S+)(.*)", job.stdout, re.M)
    return {(a, b): (float(gbps), "slow" in mark) for gbps, a, b, mark in rows}


def test_the_doctor_measures_the_links(cluster):
    job = cluster.run((2, 1), "--doctor")
    assert len(re.findall(r"^ +\d  .*MPI", job.stdout, re.M)) == 3, job.stderr
    ((gbps, _),) = links(job).values()
    assert gbps > 0


def test_the_doctor_marks_a_slow_host(cluster, virtual):
    for host, rate in zip(virtual.names, ["500mbit", "100mbit", "500mbit"], strict=True):
        virtual.limit_rate(host, rate)
    job = cluster.run((1, 1, 1), "--doctor")
    assert job.wait() == 1
    assert "Odd: host1 is slow" in job.stdout
    assert links(job)["host0", "host1"] == (pytest.approx(0.1, rel=0.3), True)
    assert links(job)["host0", "host2"][0] > 0.2


@pytest.mark.usefixtures("virtual")
def test_the_doctor_marks_the_host_that_differs(cluster):
    (cluster.work / "shell").write_text(
        "[ $1 = host1 ] && profile='export HALAY_KERNELS=reference;'\n"
        'exec $OMPI_MCA_plm_rsh_agent $1 "$profile" "$2"\n'
    )
    job = cluster.run((1, 1, 1), "--remote-shell", "sh shell", "--doctor")
    assert job.wait() == 1
    assert re.findall(r"Odd: rank (.*), not", job.stdout) == ["1 on host1 has kernels reference"]


def test_plain_mpirun_still_works(cluster, virtual):
    mpirun = re.search(
        r"MPIEXEC_EXECUTABLE:\w+=(.*)", (cluster.build / "CMakeCache.txt").read_text()
    )
    version = subprocess.run([mpirun[1], "--version"], capture_output=True, text=True, check=False)
    if "Open" not in version.stdout:
        pytest.skip("the virtual hosts' remote shell is set up only for Open MPI's mpirun")
    launcher = [shutil.which(mpirun[1]), "--bind-to", "none", "-H", cluster.hosts((2, 1))]
    with cluster.start_command([*launcher, *cluster.training("--epochs", 1)]) as job:
        assert "3 rank(s) on 2 host(s)" in job.succeed().stdout
    assert min(virtual.traffic("host1")) > 100_000
    assert max(virtual.traffic("host2")) < 10_000


@pytest.mark.usefixtures("virtual")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_virtual_hosts_leave_nothing(sent):
    if signal.getsignal(sent) == signal.SIG_IGN:
        pytest.skip(f"the tests were started with {sent.name} ignored")
    far = "$OMPI_MCA_plm_rsh_agent host1 'echo $$; exec sleep 200'"
    harness = Path(__file__).with_name("virtual_hosts.py")
    argv = [sys.executable, harness, "sh", "-c", f"echo $$; {far}; sleep 200"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as parent:
        namespaces = [Path(f"/proc/{int(parent.stdout.readline())}/ns/net") for _ in range(2)]
        assert len({namespace.readlink() for namespace in namespaces}) == 2
        parent.send_signal(sent)
    wait_until(lambda: not any(namespace.exists() for namespace in namespaces), seconds=5)
