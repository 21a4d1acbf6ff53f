"""Times an elastic job on 2 CPU ranks: from a kill to the next finished step, and its snapshots."""

from __future__ import annotations

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import HERE, PROGRAMS, output_of, target

BIN = Path(sys.executable).parent
ELASTIC = ["--elastic", "-np", 2, "--no-tag-output"]
# By this step the PyTorch job has saved, and Halay's spares have finished their imports.
STEP_TO_KILL_AT = 16


@contextmanager
def output_lines(command: Sequence[object], folder: str) -> Iterator[Iterator[str]]:
    # SIGINT ends a job without a save, but a shell ignores it for a job in the background.
    argv, pipe = ["env", "--default-signal=INT", *map(str, command)], subprocess.PIPE
    with subprocess.Popen(
        argv, cwd=folder, stdout=pipe, stderr=subprocess.STDOUT, text=True
    ) as job:
        assert job.stdout
        try:
            yield job.stdout
        finally:
            job.send_signal(signal.SIGINT)
            job.communicate()


def await_line(lines: Iterator[str], pattern: str) -> re.Match[str]:
    seen = []
    for line in lines:
        if match := re.search(pattern, line):
            return match
        seen.append(line)
    sys.exit(f"the job ended before it printed '{pattern}':\n{''.join(seen[-20:])}")


def recover_halay_train(folder: str) -> float:
    """halayrun prints its line when the first step has its gradients, under 1 ms before its end."""
    train = [PROGRAMS / "halay-train", "--snapshot-every", 10]
    command = [PROGRAMS / "halayrun", *ELASTIC, "sh", "-c", 'echo pid $$; exec "$@"', "sh", *train]
    with output_lines(command, folder) as lines:
        rank = int(await_line(lines, r"^pid (\d+)")[1])
        await_line(lines, "^epoch +2/")
        began = time.perf_counter()
        os.kill(rank, signal.SIGKILL)
        await_line(lines, "going on from step")
        return time.perf_counter() - began


def recover_pytorch(launcher: Sequence[object], way: str, folder: str) -> float:
    with output_lines([*launcher, HERE / "recovery_rank.py", way, folder], folder) as lines:
        rank = int(await_line(lines, rf"step {STEP_TO_KILL_AT} pid (\d+)")[1])
        began = time.perf_counter()
        os.kill(rank, signal.SIGKILL)
        await_line(lines, "step 3 pid")
        return time.perf_counter() - began


def time_training(flags: Sequence[object], folder: str) -> float:
    train = [PROGRAMS / "halay-train", "--curves", Path(folder, "curves"), *flags]
    began = time.perf_counter()
    output_of(PROGRAMS / "halayrun", *ELASTIC, "--log-level", "warning", *train)
    return time.perf_counter() - began


def median_seconds(ways: dict[str, Callable[[str], float]], rounds: int) -> list[float]:
    """The ways take turns, so that a drift in the machine's speed affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, measure in ways.items():
            with tempfile.TemporaryDirectory(dir=PROGRAMS.parent) as folder:
                times[name].append(measure(folder))
    for name, own in times.items():
        print(f"{name}: {statistics.median(own):.2f} s ({min(own):.2f} to {max(own):.2f})")
    return [statistics.median(own) for own in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of (3)")
    rounds = max(parser.parse_args().rounds, 1)
    os.environ["OMP_NUM_THREADS"] = "1"

    plain, with_snapshots = median_seconds(
        {
            "halay-train": lambda folder: time_training([], folder),
            "with snapshots": lambda folder: time_training(["--snapshot-every", 10], folder),
        },
        3 * rounds,
    )
    cost = with_snapshots / plain - 1
    print(f"a snapshot every 10 steps costs {cost:.1%};", target("5%", cost < 0.05))
    (seconds,) = median_seconds({"halay-train's recovery": recover_halay_train}, rounds)
    print(target("2 s", seconds < 2))

    halayrun = [BIN / "halayrun", *ELASTIC]
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    ours, _, theirs = median_seconds(
        {
            "halayrun": lambda folder: recover_pytorch(
                [*halayrun, sys.executable], "halay", folder
            ),
            "halayrun --no-spares": lambda folder: recover_pytorch(
                [*halayrun, "--no-spares", sys.executable], "halay", folder
            ),
            "torchrun": lambda folder: recover_pytorch(torchrun, "torchrun", folder),
        },
        rounds,
    )
    print(
        f"halayrun takes {ours / theirs:.2f} of torchrun's time;", target("0.5", ours <= theirs / 2)
    )


if __name__ == "__main__":
    main()
