"""halay.run, from a program that has no file, as in a notebook."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PRELUDE = "import os, sys, time, numpy as np, halay, halay.numpy as hvd\n"


def test_each_ranks_result_and_output_come_back(launch):
    text = """
import contextlib, io
class Result:
    def __init__(self, values): self.values = values
def work(values, *, scale):
    hvd.init()
    print("hello")
    return Result(hvd.allreduce(values * scale, op=hvd.Sum) + hvd.rank())
hvd.init()
with contextlib.redirect_stdout(io.StringIO()) as shown:
    results = halay.run(work, (np.ones(3_000_000),), {"scale": 2}, num_proc=3, use_gloo=False)
print([float(one.values[-1]) for one in results], sorted(shown.getvalue().splitlines()))
read = lambda: "".join(os.environ[name] for name in ("HALAY_RANK", "A", "B"))
print(halay.run(read, np=2, hosts="localhost:2", env=["A=a", "B=b"]))"""
    finished = launch(None, "-c", PRELUDE + text)
    assert finished.stdout.splitlines() == [
        "[6.0, 7.0, 8.0] ['[0] hello', '[1] hello', '[2] hello']",
        "['0ab', '1ab']",
    ], finished.stderr


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("{}['key']", "KeyError 'key' on rank 1:"),
        ("raise Odd(1, 2)", "RuntimeError rank 1 raised Odd: 3 on rank 1:"),
        ("sys.exit(4)", "RuntimeError rank 1 raised SystemExit: 4 on rank 1:"),
        (
            "os.kill(os.getpid(), 9)",
            "RuntimeError halayrun: rank 1 on localhost was ended by signal 9",
        ),
    ],
)
def test_a_ranks_failure_is_raised_in_the_caller(launch, fault, expected):
    text = f"""
class Odd(Exception):
    def __init__(self, a, b): super().__init__(a + b)
def work():
    hvd.init()
    if hvd.rank() == 1: {fault}
    hvd.barrier()
try: halay.run(work, num_proc=2)
except Exception as error: print(type(error).__name__, error, error.__cause__)"""
    assert launch(None, "-c", PRELUDE + text).stdout.startswith(expected)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (
            "os.environ['HALAY_RANK'] == '0' and os._exit(0)",
            "rank 0 has exited before its function",
        ),
        ("os.abort() if os.environ['HALAYRUN_RESTART_COUNT'] == '1' else 1 / 0", "by signal 6"),
    ],
)
def test_a_rank_that_gives_no_outcome_is_an_error(launch, work, expected):
    finished = launch(
        None, "-c", PRELUDE + f"halay.run(lambda: {work}, num_proc=2, max_restarts=1)"
    )
    assert re.search(f"^RuntimeError: .*{expected}", finished.stderr, re.M), finished.stderr


def test_a_keyword_that_halayrun_lacks_is_explained(launch):
    finished = launch(None, "-c", PRELUDE + "halay.run(print, config_file=4)")
    assert "RuntimeError: halayrun: Halay has no --config-file: give its" in finished.stderr


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_its_caller(sent):
    text = "import signal; signal.signal(2, signal.default_int_handler)\n"
    text += "halay.run(lambda: (print(os.getpid()), time.sleep(100)), num_proc=2)"
    with subprocess.Popen([sys.executable, "-c", PRELUDE + text], stdout=subprocess.PIPE) as caller:
        ranks = [Path(f"/proc/{int(caller.stdout.readline().split()[1])}") for _ in range(2)]
        caller.send_signal(sent)
        caller.wait(20)
    deadline = time.monotonic() + 10
    while any(rank.exists() for rank in ranks):
        assert time.monotonic() < deadline
        time.sleep(0.05)
