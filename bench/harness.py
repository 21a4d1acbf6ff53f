"""What the scripts behind `./run bench*` share: starting a timed job, and reading its output."""

import argparse
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE.parent / "build/bin"
# How many steps halay-bench times for each workload.
STEPS = {"bert-base": 10, "resnet50": 20, "many-small": 200}

Fields = dict[str, float]


def output_of(*command: object) -> str:
    argv = [str(word) for word in command]
    finished = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if finished.returncode != 0:
        sys.exit(f"this failed with status {finished.returncode}: {' '.join(argv)}")
    return finished.stdout


def last_fields(output: str) -> Fields:
    """Parses the last line of a job's output, which has fields such as step_ms=1.5."""
    last_line = output.strip().rpartition("\n")[2]
    return {name: float(value) for name, value in (field.split("=") for field in last_line.split())}


def run(*command: object) -> Fields:
    return last_fields(output_of(*command))


def medians(runs: Sequence[Fields]) -> Fields:
    """A field may be missing from some runs, such as a baseline that lacked shared memory."""
    return {name: statistics.median(one[name] for one in runs if name in one) for name in runs[0]}


def workload_path(workload: str) -> Path:
    return HERE / "workloads" / f"{workload}.tsv"


def step_command(bench: Path, workload: Path, optimizer: str, steps: int) -> list[object]:
    return [bench, "step", "--workload", workload, "--optimizer", optimizer, "--steps", steps]


def iteration_command(workload: Path, steps: int, *loops: str) -> list[object]:
    flags = ["--device", "cpu", "--precision", "fp32", "--steps", steps]
    return [HERE / "iteration.py", workload, *flags, *(f"--loop={loop}" for loop in loops)]


def loop_times(output: str) -> Fields:
    """Parses the output of iteration.py."""
    return {name: float(value) for name, value in re.findall(r"([\w-]+)=([\d.]+)", output)}


def run_horovod(python: Path, task: str, workload: str, steps: int) -> Fields:
    script = [HERE / "python_rank.py", "horovod", task, workload_path(workload), steps]
    return run(python.with_name("mpirun"), "-np", 2, python, "-W", "ignore", *script)


def target(goal: str, is_met: bool) -> str:
    return f"{goal}: {'met' if is_met else 'missed'}"


def parse_with_common_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    horovod_help = "an interpreter that has Horovod, with its mpirun in the same folder"
    parser.add_argument("--horovod", type=Path, metavar="PYTHON", help=horovod_help)
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of (3)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments
