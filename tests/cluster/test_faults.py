"""Hosts that die, fall silent or are slow."""

import re
import time

import pytest
from conftest import wait_until

ENDLESS = ["--device", "cpu", "--epochs", 100000]


@pytest.mark.parametrize("reproducible", [[], ["--reproducible"]])
def test_a_killed_hosts_job_is_finished_on_the_rest(cluster, virtual, reproducible):
    train = cluster.training("--device", "cpu", *reproducible, "--epochs", 40)
    flags = ["--max-restarts", 1, "--min-np", 2, "--host-timeout", 3, "--start-timeout", 5]
    saving = ["--checkpoint", "saved", "--checkpoint-every", 8]
    with cluster.start((1, 1, 2), *flags, *train, *saving) as job:
        job.wait_for_output(" 3/40")
        virtual.kill("host2")
        weights = job.weights_hash()
    assert "halayrun: lost host2: silent for 3 s" in job.stderr
    after_restart = job.stdout.split("2 rank(s) on 2 host(s)")[1]
    assert " 1/40" not in after_restart
    assert "40/40" in after_restart
    if reproducible:
        assert weights == cluster.run([1], *train).weights_hash()
    cluster.expect_clean("host0", "host1")


@pytest.mark.parametrize(
    ("deadline", "error"),
    [
        ("--host-timeout", r"halayrun: lost host1: silent for 3 s"),
        ("--stall-check-shutdown-time-seconds", r"has waited 3 s for"),
    ],
)
def test_a_cut_link_is_an_error_by_the_deadline_and_leaves_nothing(
    cluster, virtual, deadline, error
):
    with cluster.start(
        (2, 2), "--host-timeout", 7, deadline, 3, *cluster.training(*ENDLESS)
    ) as job:
        job.wait_for_output(" loss ")
        virtual.cut_link("host1")
        wait_until(lambda: re.search(error, job.stderr), seconds=6)
        assert job.wait(seconds=10) == 1
    cluster.expect_clean("host0", "host1")


def test_a_job_restarts_without_a_killed_host_and_uses_a_spare(cluster, virtual):
    text = "echo $HALAYRUN_RESTART_COUNT $(uname -n); [ $HALAYRUN_RESTART_COUNT = 1 ] || sleep 200"
    flags = ["-np", 3, "--min-np", 2, "--max-restarts", 1]
    timeouts = ["--host-timeout", 2, "--start-timeout", 4]
    with cluster.start((1, 2, 1), *flags, *timeouts, "sh", "-c", text) as job:
        job.wait_for_output("0 host1")
        virtual.kill("host1")
        assert sorted(job.succeed().stdout.splitlines()[-2:]) == ["[0] 1 host0", "[1] 1 host2"]
    assert "going on with 2 rank(s) on 2 host(s)" in job.stderr


def test_a_killed_launcher_leaves_nothing(cluster, virtual):
    with cluster.start((2, 2), *cluster.training(*ENDLESS)) as job:
        job.wait_for_output(" loss ")
        assert virtual.processes("host1")
    cluster.expect_clean("host0", "host1")


def test_a_rank_that_dies_on_another_host_ends_the_job_with_its_status(cluster):
    job = cluster.run((1, 2), cluster.build / "tests/faulty_job", "die")
    assert job.wait() == 137
    assert f"halayrun: rank 1 on {cluster.names[1]} was ended by signal 9" in job.stderr
    if cluster.virtual:
        cluster.expect_clean("host0", "host1")


def test_sigterm_saves_a_checkpoint_that_other_hosts_resume(cluster):
    train = cluster.training("--device", "cpu", "--reproducible", "--epochs", 40)
    saving = ["--checkpoint", "saved", "--checkpoint-every", 100000]
    with cluster.start((2, 2), *train, *saving) as job:
        job.wait_for_output(" 2/40")
        job.process.terminate()
        assert job.wait() == 143
        assert "40/40" not in job.stdout
    resumed = cluster.run((1, 1), *train, *saving)
    assert " 1/40" not in resumed.stdout
    assert resumed.weights_hash() == cluster.run([1], *train).weights_hash()


def test_an_unreachable_host_is_named_within_the_start_timeout(cluster, virtual):
    virtual.cut_link("host1")
    began = time.monotonic()
    job = cluster.run((1, 1, 1), "--start-timeout", 2, "true")
    assert time.monotonic() - began < 4
    assert job.wait() == 1
    assert re.findall(r"cannot use (\w+)", job.stderr) == ["host1"]
    cluster.expect_clean(*virtual.names)


def test_a_slow_host_is_named_in_the_summary(cluster):
    program = [cluster.build / "tests/named_job", "straggle"]
    job = cluster.run((3, 1), *program, env={"HALAY_SUMMARY": "on"}).succeed()
    last_host = cluster.run((3, 1), "uname", "-n").stdout.split("[3] ")[1].split()[0]
    assert f"the slowest, rank 3 on {last_host.split('.')[0]}" in job.stderr
