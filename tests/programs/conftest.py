import gzip
import os
import random
import struct
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    parser.addoption("--build", default=ROOT / "build", help="the CMake build to test")


class Build:
    def __init__(self, folder, work):
        self.folder = Path(folder).resolve()
        self.work = work
        lines = (self.folder / "tests/environment").read_text().splitlines()
        self.environment = os.environ | dict(line.split("=", 1) for line in lines)

    def command(self, program, *arguments, ranks=None, mpi=()):
        launcher = ["mpirun", "--oversubscribe", "-np", ranks, *mpi] if ranks else []
        homes = {"halay-": "bin", "examples/": "", "": "tests"}
        home = next(home for start, home in homes.items() if program.startswith(start))
        return [str(word) for word in (*launcher, self.folder / home / program, *arguments)]

    def execute(self, command, env=None):
        finished = subprocess.run(
            command,
            cwd=self.work,
            env=self.environment | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert "Sanitizer" not in finished.stderr, finished.stderr
        assert "runtime error" not in finished.stderr, finished.stderr
        return finished

    def run(self, program, *arguments, env=None, **launch):
        return self.execute(self.command(program, *arguments, **launch), env)

    def result(self, program, *arguments, **launch):
        """Returns the name=value fields of the last line that a successful run prints."""
        return fields(self.run(program, *arguments, **launch))

    def error(self, program, *arguments, **launch):
        """Returns the one error line of a run that must fail."""
        finished = self.run(program, *arguments, **launch)
        assert finished.returncode == 1, finished.stderr
        (line,) = [line for line in finished.stderr.splitlines() if line.startswith(program)]
        return line


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    def is_there(process):
        try:
            return (process / "cwd").readlink() == folder
        except OSError:
            return False

    return [process for process in Path("/proc").glob("[0-9]*") if is_there(process)]


def fields(finished):
    assert finished.returncode == 0, finished.stderr
    return dict(field.split("=") for field in finished.stdout.splitlines()[-1].split())


@pytest.fixture
def build(request, tmp_path):
    return Build(request.config.getoption("--build"), tmp_path)


def idx_bytes(shape, body):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(body)


@pytest.fixture
def data(tmp_path):
    """A small, easy data set: the label says which row of a 4x5 image is bright."""
    folder = tmp_path / "data"
    folder.mkdir()
    generator = random.Random(1)
    for prefix, count in (("train", 203), ("t10k", 51)):
        labels = [generator.randrange(4) for _ in range(count)]
        pixels = [
            generator.randrange(100) + 150 * (pixel // 5 == label)
            for label in labels
            for pixel in range(20)
        ]
        images = gzip.compress(idx_bytes((count, 4, 5), pixels))
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(images)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(idx_bytes((count,), labels))
    return folder


@pytest.fixture
def namespaces():
    probe = ["unshare", "--mount", "--uts", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    if subprocess.run(probe, capture_output=True, check=False).returncode != 0:
        pytest.skip("this user may not make mount namespaces")
