"""Times the step beside its peers: on 2 CPU ranks, and on one GPU if there is one."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from harness import (
    HERE,
    PROGRAMS,
    STEPS,
    Fields,
    medians,
    parse_with_common_flags,
    run,
    run_horovod,
    step_command,
    target,
    workload_path,
)

PYTORCH_STEPS = {"bert-base": 5, "resnet50": 10, "many-small": 30}
GPU_STEPS = 50
REQUIRED_MODULES = {"adamw": ["torch"], "lamb": ["torch", "timm"]}
# A step on CPUs should be this many times faster than PyTorch's.
TARGET_SPEEDUPS = {
    ("bert-base", "adamw"): 5,
    ("bert-base", "lamb"): 10,
    ("many-small", "adamw"): 25,
    ("many-small", "lamb"): 25,
}
# A step on bert-base should take no longer than this many memcpys of the model.
TARGET_MEMCPYS = {"adamw": 2.0, "lamb": 2.7}
# The two ranks together read and write this many bytes for each parameter.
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


def measure_on_cpus(horovod: Path | None, bench: Path, workload: str, optimizer: str) -> Fields:
    oversubscribe = ["--oversubscribe"] if len(os.sched_getaffinity(0)) < 2 else []
    mpirun = ["mpirun", *oversubscribe, "-np", 2]
    path, steps = workload_path(workload), PYTORCH_STEPS[workload]
    measured = run(*mpirun, *step_command(bench, path, optimizer, STEPS[workload]))
    has_pytorch = all(find_spec(module) for module in REQUIRED_MODULES[optimizer])
    for flags in ([], ["--zero"]) if has_pytorch else ():
        with tempfile.TemporaryDirectory() as folder:
            arguments = [path, optimizer, steps, f"{folder}/store", *flags]
            measured |= run(*mpirun, sys.executable, HERE / "pytorch_step.py", *arguments)
    if horovod and optimizer == "adamw":
        measured["horovod_ms"] = run_horovod(horovod, "step", workload, steps)["ms"]
    return measured


def measure_on_gpu(bench: Path, workload: str, optimizer: str) -> Fields:
    path = workload_path(workload)
    measured = run(*step_command(bench, path, optimizer, GPU_STEPS), "--device", "cuda")
    if find_spec("torch") and import_module("torch").cuda.is_available():
        flags = ["--steps", GPU_STEPS, "--precision", "fp32", "--optimizer", optimizer]
        script = [HERE / "pytorch_gpu_step.py", path]
        (measured["pytorch_ms"],) = run(sys.executable, *script, *flags).values()
    return measured


def time_and_ratio(measured: Fields, name: str) -> str:
    other = measured.get(name)
    return f"{float(f'{other:.3g}'):g} ({other / measured['step_ms']:.2f}x)" if other else "not run"


def cpu_cells(workload: str, optimizer: str, measured: Fields) -> list[str]:
    step_ms, targets = measured["step_ms"], []
    speedup = TARGET_SPEEDUPS.get((workload, optimizer))
    if speedup and "pytorch_ms" in measured:
        targets.append(target(f"{speedup}x PyTorch", measured["pytorch_ms"] >= speedup * step_ms))
    if workload == "bert-base":
        limit = TARGET_MEMCPYS[optimizer]
        targets.append(target(f"{limit} memcpys", step_ms <= limit * measured["memcpy_ms"]))
    share = STEP_BYTES[optimizer] / step_ms / (MEMCPY_BYTES / measured["memcpy_ms"])
    traffic = f"{STEP_BYTES[optimizer]} ({share:.0%})"
    return [traffic, *(time_and_ratio(measured, name) for name in BASELINES), "; ".join(targets)]


def gpu_cells(workload: str, _optimizer: str, measured: Fields) -> list[str]:
    share = measured["step_gbps"] / measured["memcpy_gbps"]
    targets = []
    if workload == "bert-base":
        targets.append(target(f"{GPU_SHARE_OF_COPY:.0%} of the copy", share >= GPU_SHARE_OF_COPY))
    if "pytorch_ms" in measured:
        targets.append(target("ahead of PyTorch", measured["pytorch_ms"] > measured["step_ms"]))
    speeds = [f"{measured['step_gbps']:g} ({share:.0%})", f"{measured['memcpy_gbps']:g}"]
    return [*speeds, time_and_ratio(measured, "pytorch_ms"), "; ".join(targets)]


def print_table(
    arguments: argparse.Namespace,
    columns: list[str],
    measure: Callable[[Path, str, str], Fields],
    cells: Callable[[str, str, Fields], list[str]],
) -> None:
    headings = ["model", "optimizer", "Halay", *columns, "target"]
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for workload in arguments.workload or STEPS:
        for optimizer in REQUIRED_MODULES:
            runs = [measure(arguments.bench, workload, optimizer) for _ in range(arguments.rounds)]
            measured = medians(runs)
            row = [workload, optimizer, f"{measured['step_ms']:.3g}"]
            print(f"| {' | '.join(row + cells(workload, optimizer, measured))} |", flush=True)


def why_no_gpu(bench: Path) -> str:
    with tempfile.NamedTemporaryFile("w") as shapes:
        print("w\t1", file=shapes, flush=True)
        probe = [str(bench), "step", "--workload", shapes.name, "--device", "cuda", "--steps", "1"]
        finished = subprocess.run(probe, capture_output=True, text=True, check=False)
    return "" if finished.returncode == 0 else finished.stderr.strip() or "halay-bench failed"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--bench", type=Path, default=PROGRAMS / "halay-bench")
    parser.add_argument("--workload", choices=STEPS, action="append", help="(all three)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(both)")
    arguments = parse_with_common_flags(parser)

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
