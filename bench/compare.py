"""Prints the table in docs/performance.md: halay-bench on 2 ranks, beside PyTorch if installed."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
STEPS = {"bert-base": 10, "resnet50": 20, "many-small": 200}
PYTORCH_STEPS = {"bert-base": 5, "resnet50": 10, "many-small": 30}
NEEDS = {"adamw": ["torch"], "lamb": ["torch", "timm"]}
# How many times faster than PyTorch a step should be.
TARGETS = {
    ("bert-base", "adamw"): 5,
    ("bert-base", "lamb"): 10,
    ("many-small", "adamw"): 25,
    ("many-small", "lamb"): 25,
}
BASELINES = {
    "memcpy": "memcpy",
    "flat_loop": "one-tensor loop",
    "plain": "plain MPI",
    "pytorch": "PyTorch",
}


def run_on_two_ranks(*command: object) -> dict[str, float]:
    """Returns the times on the command's last line, such as step_ms=1.5, by name."""
    crowded = ["--oversubscribe"] if len(os.sched_getaffinity(0)) < 2 else []
    words = ["mpirun", *crowded, "-np", "2", *map(str, command)]
    finished = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(f"this failed with status {finished.returncode}: {' '.join(words)}")
    fields = (field.split("_ms=") for field in finished.stdout.splitlines()[-1].split())
    return {name: float(value) for name, value in fields}


def measure_round(bench: Path, workload: str, optimizer: str) -> dict[str, float]:
    shapes = HERE / "workloads" / f"{workload}.tsv"
    flags = ["--workload", shapes, "--optimizer", optimizer, "--steps", STEPS[workload]]
    times = run_on_two_ranks(bench, "step", *flags)
    if all(find_spec(module) for module in NEEDS[optimizer]):
        with tempfile.TemporaryDirectory() as folder:
            arguments = [shapes, optimizer, PYTORCH_STEPS[workload], Path(folder) / "meeting"]
            times |= run_on_two_ranks(sys.executable, HERE / "pytorch_step.py", *arguments)
    return times


def format_row(workload: str, optimizer: str, rounds: list[dict[str, float]]) -> str:
    times = defaultdict(list)
    for measured in rounds:
        for name, milliseconds in measured.items():
            times[name].append(milliseconds)
    medians = {name: statistics.median(values) for name, values in times.items()}
    step = medians["step"]
    cells = [workload, optimizer, f"{step:.3g}"]
    for name in BASELINES:
        other = medians.get(name)
        cells.append(f"{float(f'{other:.3g}'):g} ({other / step:.2f}x)" if other else "not run")
    target = TARGETS.get((workload, optimizer))
    if target and "pytorch" in medians:
        cells.append(f"{target}x: {'met' if medians['pytorch'] >= target * step else 'missed'}")
    else:
        cells.append("")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--bench", type=Path, default=HERE.parent / "build/bin/halay-bench")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of (3)")
    parser.add_argument("--workload", choices=STEPS, action="append", help="(all three)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    if missing := [module for module in NEEDS["lamb"] if not find_spec(module)]:
        print(f"To add PyTorch: {sys.executable} -m pip install {' '.join(missing)}")
    print("Milliseconds a step on 2 ranks; in brackets, that time over Halay's.\n")
    headings = ["model", "optimizer", "Halay", *BASELINES.values(), "target"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for workload in arguments.workload or STEPS:
        for optimizer in NEEDS:
            rounds = [
                measure_round(arguments.bench, workload, optimizer) for _ in range(arguments.rounds)
            ]
            print(format_row(workload, optimizer, rounds), flush=True)


if __name__ == "__main__":
    main()
