"""Elastic jobs that lose whole hosts. test_chaos.py mixes such faults at random."""

import re
import signal
import sys
from pathlib import Path

import pytest
from conftest import send_signal, wait_until
from virtual_hosts import address_of

pytestmark = pytest.mark.usefixtures("virtual")

RESUMED = "going on from step"
EVERY_HOST = {"host0": 1, "host1": 1, "host2": 1}
SAVING = ["--checkpoint", "saved", "--checkpoint-every", 16]


def training(cluster, *flags):
    return cluster.training("--device", "cpu", "--reproducible", "--epochs", 100000, *flags)


def start(cluster, slots, *flags, train_flags=()):
    train = training(cluster, "--snapshot-every", 4, *train_flags)
    return cluster.start_elastic(slots, *flags, *train)


def train_a_while(job):
    job.wait_for_output("epoch ", job.stdout.count("epoch ") + 6)


def stop_and_compare(cluster, job):
    train_a_while(job)
    job.process.terminate()
    assert job.wait() == 143
    steps, weights = re.findall(r"(\d+) steps in.*?hash=(\w+)", job.stdout, re.S)[-1]
    end = int(re.findall(RESUMED + r" (\d+)", job.stderr)[-1]) + int(steps)
    assert weights == cluster.run([1], *training(cluster, "--stop-after", end)).weights_hash()


@pytest.mark.parametrize("saving", [SAVING, []])
def test_a_host_that_is_lost_with_its_buddy_leaves_only_the_disk(cluster, virtual, saving):
    with start(cluster, EVERY_HOST, train_flags=saving) as job:
        train_a_while(job)
        virtual.kill("host1")
        virtual.kill("host2")
        if saving:
            job.wait_for_output(RESUMED)
            stop_and_compare(cluster, job)
        else:
            assert job.wait() == 1
            assert "that host1 wrote, and there is no checkpoint on disk" in job.stderr
    assert re.search(r"halayrun: the snapshot of step \d+ is lost, .* host1 wrote", job.stderr)
    cluster.expect_clean("host0")


def go_on_without_stopped_host(virtual, job, host):
    """Cuts the host off and stops its processes, which are returned once the job trains again."""
    train_a_while(job)
    processes = virtual.processes(host)
    virtual.cut_link(host)
    send_signal(processes, signal.SIGSTOP)
    job.wait_for_output(RESUMED)
    train_a_while(job)
    return processes


def test_a_stopped_rank_0_loses_the_folder_and_ends_when_it_is_continued(cluster, virtual):
    with start(cluster, {"host1": 1, "host2": 2}, train_flags=SAVING) as job:
        processes = go_on_without_stopped_host(virtual, job, "host1")
        send_signal(processes, signal.SIGCONT)
        cluster.expect_clean("host1", seconds=10)
        stop_and_compare(cluster, job)
    assert job.stderr.count(RESUMED) == 1


def test_a_job_that_was_all_on_a_stopped_host_cannot_save_from_there(cluster, virtual):
    """The old rank needs no peer and no snapshot, so it trains on until its next save."""
    flags = [*SAVING, "--snapshot-every", 10**6]
    with start(cluster, {"host1": 1, "host2": 1}, "--max-np", 1, train_flags=flags) as job:
        processes = go_on_without_stopped_host(virtual, job, "host1")
        send_signal(cluster.ranks_on("host2"), signal.SIGSTOP)
        before = set(cluster.work.glob("saved/checkpoint-*"))
        send_signal(set(processes) - {cluster.daemon_on("host1")}, signal.SIGCONT)
        wait_until(lambda: not cluster.ranks_on("host1"))
        assert set(cluster.work.glob("saved/checkpoint-*")) == before
        send_signal([*processes, *cluster.ranks_on("host2")], signal.SIGCONT)
        stop_and_compare(cluster, job)


def test_every_host_may_be_replaced_at_once_with_no_step_repeated(cluster):
    with start(cluster, {"host0": 1, "host1": 2}) as job:
        train_a_while(job)
        cluster.list_hosts({"host2": 2})
        job.wait_for_output(RESUMED)
        cluster.expect_clean("host1")
        stop_and_compare(cluster, job)
    epochs = [int(epoch) for epoch in re.findall(r"epoch +(\d+)/", job.stdout)]
    assert epochs == list(range(1, len(epochs) + 1))


def test_a_lost_host_comes_back_after_its_cool_down(cluster, virtual):
    flags = ["--blacklist-cooldown-range", 2, 4, "--min-np", 2]
    with start(cluster, {"host0": 1, "host1": 1}, *flags) as job:
        train_a_while(job)
        virtual.cut_link("host1")
        job.wait_for_output("have 1 slot(s), so the job waits")
        virtual.restore_link("host1")
        job.wait_for_output(RESUMED)
        stop_and_compare(cluster, job)
    assert float(re.search(r"2 rank\(s\) on 2 host\(s\), after (\S+) s", job.stderr)[1]) >= 2


def test_a_host_whose_ranks_keep_failing_is_left_out(cluster):
    text = "[ $(uname -n) != host1 ] || exit 3; sleep 1"
    job = cluster.run((1, 1, 1), "--elastic", "sh", "-c", text).succeed()
    assert job.stderr.count("rank 1 on host1 exited with status 3") == 2


def daemons_port(cluster, host):
    owner = f"pid={cluster.daemon_on(host)},"
    with cluster.start_command(["ss", "-ltnp"], host=host) as listing:
        line = next(one for one in listing.succeed().stdout.splitlines() if owner in one)
    return re.search(r":(\d+) ", line)[1]


LISTEN = """
import socket, sys
with socket.create_server(("172.17.0.1", int(sys.argv[1]))) as listener:
    print("listening", flush=True)
    print(listener.accept())
"""


def test_copies_avoid_an_address_that_every_host_has(cluster):
    """Docker gives every host such an address, where another user could pose as the buddy."""
    script = "ip link add name docker0 up type bridge && ip address add 172.17.0.1/16 dev docker0"
    slots = {"host0": 1, "host1": 1}
    for host in slots:
        with cluster.start_command(["sh", "-c", script], host=host) as setting:
            setting.succeed()
    # A subnet keeps MPI off docker0, but does not limit the daemons.
    with start(cluster, slots, "--network-interface", address_of(0)[:-1] + "0/24") as job:
        train_a_while(job)
        argv = [sys.executable, "-c", LISTEN, daemons_port(cluster, "host1")]
        with cluster.start_command(argv) as stranger:
            stranger.wait_for_output("listening")
            train_a_while(job)
            assert stranger.process.poll() is None, stranger.stdout


ASK_WITHOUT_KEY = """
import socket, sys
for request in (b"0" * 32 + bytes(1) + sys.argv[2].encode().ljust(55, b"\\0"), b"GET /"):
    with socket.create_connection(("host1", int(sys.argv[1])), timeout=10) as connection:
        connection.sendall(request)
        print(len(connection.recv(100)))
"""


def test_a_daemon_gives_nothing_to_a_peer_without_its_key(cluster, virtual):
    with start(cluster, {"host0": 1, "host1": 1}) as job:
        train_a_while(job)
        send_signal(ranks := cluster.ranks_on("host0"), signal.SIGSTOP)
        stores = virtual.shared_memory("host1")
        snapshot = next(path for store in stores for path in store.glob("*-step-*")).name
        argv = [sys.executable, "-c", ASK_WITHOUT_KEY, daemons_port(cluster, "host1"), snapshot]
        with cluster.start_command(argv) as ask:
            assert ask.succeed().stdout.split() == ["0", "0"]
        send_signal(ranks, signal.SIGCONT)
        train_a_while(job)


def test_a_copy_that_is_killed_is_made_again(cluster):
    """On halayrun's host, the daemon's only children are the ends of copies."""
    with start(cluster, {"host0": 1, "host1": 1}, "--host-timeout", 10) as job:
        train_a_while(job)
        daemon, killed = cluster.daemon_on("host0"), set()

        def has_killed_enough():
            for _ in range(100):
                copies = Path(f"/proc/{daemon}/task/{daemon}/children").read_text().split()
                send_signal(map(int, copies), signal.SIGKILL)
                killed.update(copies)
            return len(killed) >= 6

        wait_until(has_killed_enough, 100)
        train_a_while(job)
    assert RESUMED not in job.stderr
