"""Faults and changes of hosts at random moments must not change a bit of the result."""

import random
import re
import signal
import sys
import time
from contextlib import contextmanager

import pytest
from conftest import JOB_SECONDS, ROOT, send_signal, wait_until

pytestmark = pytest.mark.usefixtures("virtual")

EVENTS = 4
RESUMED = "going on from step"


@pytest.fixture
def host_count():
    return 5


def pytest_generate_tests(metafunc):
    first, end = map(int, metafunc.config.getoption("--chaos-seeds").split(":"))
    metafunc.parametrize("seed", range(first, end))


class Chaos:
    """halayrun runs on host0, so that host may be withdrawn, but never fails."""

    def __init__(self, cluster, seed):
        self.cluster, self.hosts, self.random = cluster, cluster.virtual, random.Random(seed)
        self.slots = dict.fromkeys(self.hosts.names, 0)
        for host in self.random.sample(self.hosts.names, 3):
            self.slots[host] = self.random.randint(1, 2)
        self.failed, self.powered_off = set(), set()
        self.job = None

    def pick(self, items):
        return self.random.choice(sorted(items))

    def used_hosts(self):
        return [host for host, slots in self.slots.items() if slots]

    def ranks(self):
        return [rank for host in self.used_hosts() for rank in self.cluster.ranks_on(host)]

    def kill_rank(self):
        """Half of the time a second rank is killed, during the recovery from the first."""
        send_signal([self.pick(self.ranks())], signal.SIGKILL)
        if self.random.random() < 0.5:
            time.sleep(self.random.uniform(0.2, 0.8))
            send_signal(self.ranks()[:1], signal.SIGKILL)

    def stop_rank(self):
        send_signal([self.pick(self.ranks())], signal.SIGSTOP)

    def terminate_rank(self):
        send_signal([self.pick(self.ranks())], signal.SIGTERM)

    def take_host(self):
        """Returns a host for a fault, and makes sure that two slots remain without it."""
        host = self.pick(set(self.used_hosts()) - {"host0"} or {"host0"})
        if host == "host0" or len(self.used_hosts()) == 1:
            self.add_slots()
            return None
        self.failed.add(host)
        self.slots[host] = 0
        if sum(self.slots.values()) < 2:
            self.slots[self.pick(self.used_hosts())] = 2
        return host

    def lose(self, host, recover=None):
        """The discovery script learns of the fault only after halayrun has."""
        self.job.wait_for_output(f"lost {host}")
        self.cluster.list_hosts(self.slots)
        if recover:
            recover()

    def power_off_host(self):
        if host := self.take_host():
            self.hosts.cut_link(host)
            send_signal(self.hosts.processes(host), signal.SIGKILL)
            self.powered_off.add(host)
            self.lose(host)

    def cut_link(self):
        if host := self.take_host():
            self.hosts.cut_link(host)
            self.lose(host, lambda: self.hosts.restore_link(host))

    def stop_host(self):
        if host := self.take_host():
            processes = self.hosts.processes(host)
            send_signal(processes, signal.SIGSTOP)
            self.lose(host, lambda: send_signal(processes, signal.SIGCONT))

    def give_notice(self):
        if host := self.take_host():
            own = self.cluster.daemon_on(host)
            send_signal([own, *self.cluster.ranks_on(host)], signal.SIGTERM)
            self.job.wait_for_output(f"{host} was withdrawn")
            self.cluster.list_hosts(self.slots)

    def withdraw_slots(self):
        host = self.pick(self.used_hosts())
        count = self.random.randint(1, self.slots[host])
        if sum(self.slots.values()) - count < 2:
            self.add_slots()
            return
        self.slots[host] -= count
        self.cluster.list_hosts(self.slots)

    def add_slots(self):
        room = 7 - sum(self.slots.values())
        if room == 0:
            self.withdraw_slots()
            return
        self.slots[self.pick(set(self.slots) - self.failed)] += self.random.randint(1, min(room, 3))
        self.cluster.list_hosts(self.slots)

    def is_settled(self, changes_before):
        """Whether the job has resumed, with a rank in every slot."""
        assert self.job.process.poll() is None
        sizes = re.findall(RESUMED + r" \d+ with (\d+) rank", self.job.stderr)
        return len(sizes) > changes_before and int(sizes[-1]) == sum(self.slots.values())

    @contextmanager
    def disturb(self, program):
        """Each event waits for the recovery from the one before, so no snapshot is lost."""
        kinds = [self.kill_rank, self.stop_rank, self.terminate_rank, self.power_off_host]
        kinds += [self.cut_link, self.stop_host, self.give_notice, self.withdraw_slots]
        kinds += [self.add_slots] * 2
        with self.cluster.start_elastic(self.slots, "--min-np", 2, *program) as self.job:
            for _ in range(EVENTS):
                self.train_a_while()
                event, changes = self.random.choice(kinds), self.job.stderr.count(RESUMED)
                event()
                print(event.__name__, self.slots)
                wait_until(lambda n=changes: self.is_settled(n), JOB_SECONDS)
            self.train_a_while()
            yield self.job
        assert "is lost" not in self.job.stderr
        self.cluster.expect_clean(*set(self.slots) - self.powered_off, seconds=15)

    def train_a_while(self):
        self.job.wait_for_output("epoch ", self.job.stdout.count("epoch ") + 3)
        time.sleep(self.random.uniform(0, 0.1))


@pytest.fixture
def chaos(cluster, seed):
    chaos = Chaos(cluster, seed)
    yield chaos
    print(chaos.job and chaos.job.stderr)


# A disturbed run goes on for as long as its events take, and the other run then goes just as far.


def test_a_disturbed_c_run_ends_with_the_same_bits(cluster, chaos, seed):
    train = cluster.training("--device", "cpu", "--reproducible", "--micro-batch", 3)
    train += ["--epochs", 100000, "--precision", "bf16" if seed % 3 == 2 else "fp32"]
    saving = ["--checkpoint", "saved", "--checkpoint-every", 20] if seed % 2 else []
    with chaos.disturb([*train, "--snapshot-every", 3, *saving]) as job:
        job.process.terminate()
        assert job.wait() == 143
    steps, weights = re.search(r"(\d+) steps in.*weights_hash=(\w+)", job.stdout, re.S).groups()
    end = int(re.findall(RESUMED + r" (\d+)", job.stderr)[-1]) + int(steps)
    assert weights == cluster.run([1], *train, "--stop-after", end).weights_hash()


def test_a_disturbed_pytorch_run_ends_with_the_same_bits(cluster, chaos, seed):
    pytest.importorskip("torch")
    train = [sys.executable, ROOT / "tests/python/elastic_trainer.py"]
    words = [
        word for bit, word in enumerate(["wrapped", "checkpoints", "folder"]) if seed >> bit & 1
    ]
    with chaos.disturb([*train, 10**9, *words]) as job:
        (cluster.work / "enough").touch()
        weights = job.weights_hash()
    (cluster.work / "enough").unlink()
    steps = re.search(r"steps=(\d+)", job.stdout)[1]
    assert weights == cluster.run([1], *train, steps, *{"wrapped"} & set(words)).weights_hash()
