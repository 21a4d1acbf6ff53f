"""Times the step beside its peers: on 2 CPU ranks, and on one GPU if there is one."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
STEPS = {"bert-base": 10, "resnet50": 20, "many-small": 200}
PYTORCH_STEPS = {"bert-base": 5, "resnet50": 10, "many-small": 30}
GPU_STEPS = 50
REQUIRED_MODULES = {"adamw": ["torch"], "lamb": ["torch", "timm"]}
# How many times faster than PyTorch a step on CPUs should be.
TARGETS = {
    ("bert-base", "adamw"): 5,
    ("bert-base", "lamb"): 10,
    ("many-small", "adamw"): 25,
    ("many-small", "lamb"): 25,
}
# How many copies of bert-base a step may last.
MEMCPYS = {"adamw": 2.0, "lamb": 2.7}
# Memory traffic for each parameter, on both ranks together.
STEP_BYTES = {"adamw": 36, "lamb": 48}
MEMCPY_BYTES = 16
GPU_SHARE_OF_COPY = 0.9
BASELINES = {
    "memcpy_ms": "memcpy",
    "flat_loop_ms": "one-tensor loop",
    "plain_ms": "plain MPI",
    "pytorch_ms": "PyTorch",
    "zero_ms": "PyTorch, ZeRO",
    "horovod_ms": "Horovod",
}

Measurements = dict[str, float]


def run(*command: object) -> Measurements:
    """Returns the fields of the command's last line, such as step_ms=1.5."""
    argv = [str(word) for word in command]
    finished = subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(f"this failed with status {finished.returncode}: {' '.join(argv)}")
    last_line = finished.stdout.strip().rpartition("\n")[2]
    return {name: float(value) for name, value in (field.split("=") for field in last_line.split())}


def step_command(bench: Path, workload: str, optimizer: str, steps: int) -> list[object]:
    flags = ["--workload", workload_path(workload), "--optimizer", optimizer, "--steps", steps]
    return [bench, "step", *flags]


def workload_path(workload: str) -> Path:
    return HERE / "workloads" / f"{workload}.tsv"


def run_horovod(python: Path, task: str, workload: str, steps: int) -> Measurements:
    script = [HERE / "python_rank.py", "horovod", task, workload_path(workload), steps]
    return run(python.with_name("mpirun"), "-np", 2, python, "-W", "ignore", *script)


def measure_on_cpus(
    horovod: Path | None, bench: Path, workload: str, optimizer: str
) -> Measurements:
    oversubscribe = ["--oversubscribe"] if len(os.sched_getaffinity(0)) < 2 else []
    mpirun = ["mpirun", *oversubscribe, "-np", 2]
    measured = run(*mpirun, *step_command(bench, workload, optimizer, STEPS[workload]))
    steps = PYTORCH_STEPS[workload]
    for flags in (
        ([], ["--zero"]) if all(find_spec(module) for module in REQUIRED_MODULES[optimizer]) else ()
    ):
        with tempfile.TemporaryDirectory() as folder:
            arguments = [workload_path(workload), optimizer, steps, f"{folder}/store", *flags]
            measured |= run(*mpirun, sys.executable, HERE / "pytorch_step.py", *arguments)
    if horovod and optimizer == "adamw":
        measured["horovod_ms"] = run_horovod(horovod, "step", workload, steps)["ms"]
    return measured


def measure_on_gpu(bench: Path, workload: str, optimizer: str) -> Measurements:
    measured = run(*step_command(bench, workload, optimizer, GPU_STEPS), "--device", "cuda")
    if find_spec("torch") and import_module("torch").cuda.is_available():
        flags = ["--steps", GPU_STEPS, "--precision", "fp32", "--optimizer", optimizer]
        script = [HERE / "pytorch_gpu_step.py", workload_path(workload)]
        (measured["pytorch_ms"],) = run(sys.executable, *script, *flags).values()
    return measured


def time_and_ratio(measured: Measurements, name: str) -> str:
    other = measured.get(name)
    return f"{float(f'{other:.3g}'):g} ({other / measured['step_ms']:.2f}x)" if other else "not run"


def target_status(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else 'missed'}"


def cpu_cells(workload: str, optimizer: str, measured: Measurements) -> list[str]:
    target = TARGETS.get((workload, optimizer))
    status = ""
    if target and "pytorch_ms" in measured:
        status = target_status(
            f"{target}x PyTorch", measured["pytorch_ms"] >= target * measured["step_ms"]
        )
    statuses = [status] if status else []
    if workload == "bert-base":
        limit = MEMCPYS[optimizer]
        statuses.append(
            target_status(f"{limit} memcpys", measured["step_ms"] <= limit * measured["memcpy_ms"])
        )
    share = STEP_BYTES[optimizer] / measured["step_ms"] / (MEMCPY_BYTES / measured["memcpy_ms"])
    traffic = f"{STEP_BYTES[optimizer]} ({share:.0%})"
    return [traffic, *(time_and_ratio(measured, name) for name in BASELINES), "; ".join(statuses)]


def gpu_cells(workload: str, _optimizer: str, measured: Measurements) -> list[str]:
    share = measured["step_gbps"] / measured["memcpy_gbps"]
    statuses = []
    if workload == "bert-base":
        statuses.append(
            target_status(f"{GPU_SHARE_OF_COPY:.0%} of the copy", share >= GPU_SHARE_OF_COPY)
        )
    if "pytorch_ms" in measured:
        statuses.append(
            target_status("ahead of PyTorch", measured["pytorch_ms"] > measured["step_ms"])
        )
    speeds = [f"{measured['step_gbps']:g} ({share:.0%})", f"{measured['memcpy_gbps']:g}"]
    return [*speeds, time_and_ratio(measured, "pytorch_ms"), "; ".join(statuses)]


def print_table(
    arguments: argparse.Namespace,
    columns: list[str],
    measure: Callable[[Path, str, str], Measurements],
    cells: Callable[[str, str, Measurements], list[str]],
) -> None:
    headings = ["model", "optimizer", "Halay", *columns, "target"]
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for workload in arguments.workload or STEPS:
        for optimizer in REQUIRED_MODULES:
            runs = [measure(arguments.bench, workload, optimizer) for _ in range(arguments.rounds)]
            medians = {
                name: statistics.median(one[name] for one in runs if name in one)
                for name in runs[0]
            }
            row = [workload, optimizer, f"{medians['step_ms']:.3g}"]
            print(f"| {' | '.join(row + cells(workload, optimizer, medians))} |", flush=True)


def why_no_gpu(bench: Path) -> str:
    with tempfile.NamedTemporaryFile("w") as shapes:
        print("w\t1", file=shapes, flush=True)
        probe = [str(bench), "step", "--workload", shapes.name, "--device", "cuda", "--steps", "1"]
        finished = subprocess.run(probe, capture_output=True, text=True, check=False)
    return "" if finished.returncode == 0 else finished.stderr.strip() or "halay-bench failed"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--bench", type=Path, default=HERE.parent / "build/bin/halay-bench")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of (3)")
    parser.add_argument("--workload", choices=STEPS, action="append", help="(all three)")
    parser.add_argument(
        "--horovod",
        type=Path,
        metavar="PYTHON",
        help="one that has Horovod, with its mpirun beside it",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(both)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    if missing := [module for module in REQUIRED_MODULES["lamb"] if not find_spec(module)]:
        print(f"To add PyTorch: {sys.executable} -m pip install {' '.join(missing)}")
    if arguments.device != "cuda":
        print("Milliseconds a step on 2 CPU ranks; in brackets, that time over Halay's.")
        columns = ["bytes a parameter", *BASELINES.values()]
        measure = partial(measure_on_cpus, arguments.horovod)
        print_table(arguments, columns, measure, cpu_cells)
    if arguments.device == "cpu":
        return
    if reason := why_no_gpu(arguments.bench):
        print(f"\nNot run on a GPU: {reason}")
        sys.exit(arguments.device == "cuda")
    print("\nMilliseconds a step on one GPU, and GB/s as a share of a device copy's.")
    print_table(arguments, ["GB/s", "copy GB/s", "PyTorch"], measure_on_gpu, gpu_cells)


if __name__ == "__main__":
    main()
