"""How a job ends when one of its ranks fails, and what it says of ranks that wait."""

import re
import time
from pathlib import Path

import pytest
from launchers import COMMANDS, TRAINER, run_job

PRELUDE = "import os, sys, time, numpy as np, halay.numpy as hvd\nhvd.init()\n"
# Each rank notes its pid and the named files that it has mapped in /dev/shm.
KILLING = """
if step == 2:
    open(f"pid{rank}", "w").write(str(os.getpid()))
    open(f"maps{rank}", "w").write(open("/proc/self/maps").read())
    hvd.barrier()
if step == 3 and rank == 1:
    open("killed", "w").close()
    os.kill(os.getpid(), 9)"""


@pytest.mark.parametrize("launcher", [*COMMANDS, "variables"])
def test_a_killed_rank_ends_the_job_and_leaves_nothing(tmp_path, launcher):
    statuses, output = run_job(tmp_path, launcher, 2, TRAINER, KILLING)
    assert all(statuses), output
    assert time.time() - (tmp_path / "killed").stat().st_mtime < 10
    if launcher == "variables":
        assert re.search("HorovodInternalError: .*rank 1 on .* has ended without", output)
    mapped = re.findall(r"/dev/shm/\S+", "".join(f.read_text() for f in tmp_path.glob("maps*")))
    assert mapped
    assert not [name for name in mapped if Path(name).exists()]
    for file in tmp_path.glob("pid*"):
        assert not Path(f"/proc/{file.read_text()}/cwd").exists()


@pytest.mark.parametrize("launcher", ["halayrun", "halayrun on its own MPICH"])
@pytest.mark.parametrize(
    ("fault", "ending", "status"),
    [
        ("sys.exit(3)", "pass", 3),
        ("raise SystemExit(3)", "hvd.shutdown()", 3),
        ("1 / 0", "hvd.shutdown()", 1),
    ],
)
def test_the_rank_that_fails_is_the_one_reported(tmp_path, launcher, fault, ending, status):
    text = f"""{PRELUDE}
try:
    for step in range(9):
        if step == 5 and hvd.rank() == 1: {fault}
        hvd.allreduce(np.ones(1))
finally: {ending}"""
    statuses, output = run_job(tmp_path, launcher, 3, "-c", text)
    assert statuses == [status]
    assert f"halayrun: rank 1 on localhost exited with status {status}" in output
    assert "join" not in output


def test_a_shutdown_while_an_exception_is_handled_loses_nothing(tmp_path):
    text = f"""{PRELUDE}
for name in "ab":
    hvd.init(); hvd.start_timeline(name); hvd.barrier()
    try: raise KeyError
    except KeyError: hvd.shutdown()
    assert not hvd.is_initialized()"""
    statuses, output = run_job(tmp_path, "halayrun", 2, "-c", text)
    assert (statuses, output) == ([0], "")
    assert all("barrier" in (tmp_path / name).read_text() for name in "ab")


def test_a_rank_with_no_address_space_for_a_window_is_named_at_once(tmp_path):
    text = """
import resource, torch, halay.torch as hvd
hvd.init()
weight = torch.nn.Parameter(torch.zeros(20_000_000))
weight.grad = torch.ones_like(weight)
hvd.optim.AdamW([torch.nn.Parameter(torch.ones(1))])  # imports all that it needs
if hvd.rank() == 1:
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 30_000_000, -1))
try: hvd.optim.AdamW([weight]).step()
except MemoryError as error: print(error)"""
    before = set(Path("/dev/shm").glob("halay-*"))
    output = run_job(tmp_path, "halayrun", 2, "-c", text)[1]
    assert len(re.findall(r"^(?!halay:).*rank 1.*memory", output, re.M)) == 2, output
    new = set(Path("/dev/shm").glob("halay-*")) - before
    time.sleep(2)  # another test's job may have a window with a name for a moment
    assert not [path for path in new if path.exists()]


def test_ranks_that_wait_for_different_things_are_told_so_but_may_go_on(tmp_path):
    text = f"""{PRELUDE}
import threading
first, second = ("loss", "norm") if hvd.rank() == 0 else ("norm", "loss")
later = threading.Timer(7, hvd.allreduce, [np.ones(1)], dict(name=second))
later.start()
hvd.allreduce(np.ones(1), name=first)
later.join()"""
    statuses, output = run_job(tmp_path, "halayrun", 3, "-c", text)
    assert statuses == [0]
    assert output.count("for different things: rank 0 in 'loss', ranks 1 to 2 in 'norm'") == 1


def test_a_slow_rank_is_no_deadlock(tmp_path):
    text = f"""{PRELUDE}
if hvd.rank() == 2: time.sleep(8)
names = ["a", "b"]
handles = {{name: hvd.allreduce_async(np.ones(1), name=name) for name in names}}
hvd.synchronize(handles[names[hvd.rank() % 2]])
hvd.synchronize(handles[names[1 - hvd.rank() % 2]])"""
    assert run_job(tmp_path, "halayrun", 3, "-c", text) == ([0], "")


def test_a_stall_names_no_false_step(tmp_path):
    text = f"""{PRELUDE}
for step in range(20): hvd.allreduce(np.ones(1), name="loss")
if hvd.rank() == 2: time.sleep(8)
hvd.allreduce(np.ones(1), name="a")"""
    statuses, output = run_job(
        tmp_path, "halayrun", 3, "-c", text, env={"HALAY_STALL_WARNING_SECONDS": "5.5"}
    )
    assert statuses == [0]
    assert re.fullmatch(
        r".* has waited 5.5 s for rank 2 on \S+, whose last operation was 'loss'\n", output
    )
