import os
import random
import re
import shutil
import signal
import struct
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from virtual_hosts import UnavailableError, VirtualHosts

ROOT = Path(__file__).resolve().parents[2]
JOB_SECONDS = 150


def pytest_addoption(parser):
    parser.addoption("--build", default=ROOT / "build", help="the CMake build to test")
    parser.addoption("--hostfile", help="real hosts, which see the build at the same path")
    parser.addoption("--chaos-seeds", default="1:3", help="FIRST:END, for test_chaos.py")


def pytest_configure():
    # SIGTERM then acts like Ctrl-C, which lets the fixtures clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)


def command_line(process):
    with suppress(OSError):
        return Path(f"/proc/{process}/cmdline").read_bytes()
    return b""


def send_signal(processes, number):
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process, number)


class Job:
    """A running command. Its output goes to files, so that a test can read it meanwhile."""

    def __init__(self, process, logs):
        self.process = process
        self.logs = logs

    @property
    def stdout(self):
        return (self.logs / "stdout").read_text()

    @property
    def stderr(self):
        return (self.logs / "stderr").read_text()

    def wait(self, seconds=JOB_SECONDS):
        return self.process.wait(seconds)

    def wait_for_output(self, text, count=1):
        def has_appeared():
            return (self.stdout + self.stderr).count(text) >= count

        wait_until(lambda: has_appeared() or self.process.poll() is not None, JOB_SECONDS)
        assert self.process.poll() is None, self.stderr

    def succeed(self):
        assert self.wait() == 0, self.stdout + self.stderr
        return self

    def weights_hash(self):
        return re.findall(r"weights_hash=(\w+)", self.succeed().stdout)[-1]


class Cluster:
    """`virtual` is None on real hosts."""

    def __init__(self, build, work, names, virtual):
        self.build = build
        self.work = work
        self.names = names
        self.virtual = virtual

    def hosts(self, layout):
        if len(layout) > len(self.names):
            pytest.skip(f"this needs {len(layout)} hosts, and the hostfile has {len(self.names)}")
        return ",".join(f"{name}:{ranks}" for name, ranks in zip(self.names, layout, strict=False))

    @contextmanager
    def start_command(self, argv, env=None, host="host0"):
        argv = self.virtual.command(host, argv, self.work) if self.virtual else argv
        logs = Path(tempfile.mkdtemp(dir=self.work))
        with (logs / "stdout").open("w") as stdout, (logs / "stderr").open("w") as stderr:
            process = subprocess.Popen(
                list(map(str, argv)),
                cwd=self.work,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        try:
            yield Job(process, logs)
        finally:
            process.kill()
            process.wait()

    def start(self, layout, *arguments, env=None):
        """Starts halayrun, with as many ranks on each host as `layout` says."""
        launcher = [self.build / "bin/halayrun", "-H", self.hosts(layout)]
        return self.start_command([*launcher, *arguments], env)

    def run(self, layout, *arguments, env=None):
        with self.start(layout, *arguments, env=env) as job:
            job.wait()
        return job

    def training(self, *flags, program="bin/halay-train"):
        return [self.build / program, "--data", "data", "--batch", 32, *flags]

    def list_hosts(self, slots):
        """Sets what the discovery script prints."""
        (self.work / "hosts.new").write_text("".join(f"{h}:{n}\n" for h, n in slots.items() if n))
        (self.work / "hosts.new").replace(self.work / "hosts")

    def start_elastic(self, slots, *arguments, env=None):
        self.list_hosts(slots)
        flags = ["--host-discovery-script", "cat hosts", "--host-timeout", 3]
        return self.start_command([self.build / "bin/halayrun", *flags, *arguments], env)

    def ranks_on(self, host):
        """The processes of a virtual host that have HALAY_RANK in their environment."""
        found = []
        for process in self.virtual.processes(host):
            with suppress(OSError):
                if b"HALAY_RANK=" in Path(f"/proc/{process}/environ").read_bytes():
                    found.append(process)
        return found

    def daemon_on(self, host):
        """The daemon's children have its command line too, but started later."""
        return min(
            (int(Path(f"/proc/{process}/stat").read_text().split()[21]), process)
            for process in self.virtual.processes(host)
            if command_line(process).endswith(b"--as-host-daemon\0")
            and b"sh\0" not in command_line(process)
        )[1]

    def expect_clean(self, *hosts, seconds=5):
        for host in hosts:
            wait_until(lambda host=host: not self.virtual.processes(host), seconds)
            assert not self.virtual.shared_memory(host)


def write_data(folder):
    """Writes noisy 4x4 images, in which the index of the bright pixel is the label."""
    folder.mkdir()
    noise = random.Random(1)
    for prefix, count in (("train", 256), ("t10k", 64)):
        labels = bytes(index % 4 for index in range(count))
        pixels = bytes(noise.randrange(99) + 150 * (at == n) for n in labels for at in range(16))
        images = struct.pack(">4I", 0x803, count, 4, 4) + pixels
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, count) + labels
        )


def read_hostfile(build, path):
    argv = [build / "bin/halayrun", "--dry-run", "--hostfile", path, "true"]
    plan = subprocess.run(argv, capture_output=True, text=True, check=False)
    if plan.returncode != 0:
        pytest.exit(plan.stderr.strip(), returncode=1)
    return re.findall(r"^host (\S+):", plan.stdout, re.M)


@pytest.fixture
def host_count():
    return 3


@pytest.fixture
def namespace_hosts(host_count):
    try:
        with VirtualHosts(host_count) as hosts:
            yield hosts
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def cluster(request):
    build = Path(request.config.getoption("--build")).resolve()
    hostfile = request.config.getoption("--hostfile")
    virtual = None if hostfile else request.getfixturevalue("namespace_hosts")
    names = virtual.names if virtual else read_hostfile(build, hostfile)
    # The build folder is the only one that all hosts are known to share.
    work = Path(tempfile.mkdtemp(prefix="cluster test ", dir=build))
    try:
        write_data(work / "data")
        yield Cluster(build, work, names, virtual)
    finally:
        shutil.rmtree(work, ignore_errors=True)


@pytest.fixture
def virtual(request):
    if request.config.getoption("--hostfile"):
        pytest.skip("this changes or inspects hosts and links, which is done only to virtual ones")
    return request.getfixturevalue("namespace_hosts")
