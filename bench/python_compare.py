"""Times the Python package beside halay-bench, Horovod and DDP, on 2 CPU ranks."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from compare import (
    HERE,
    STEPS,
    Measurements,
    run_horovod,
    run,
    workload_path,
    step_command,
    target_status,
)

PROGRAMS = HERE.parent / "build/bin"
LAUNCH = [PROGRAMS / "halayrun", "-np", 2, "--no-tag-output"]


def interleaved_medians(rounds: int, *variants: Callable[[], Measurements]) -> list[Measurements]:
    runs = [[variant() for variant in variants] for _ in range(rounds)]
    return [
        {name: statistics.median(one[name] for one in own) for name in own[0]} for own in zip(*runs)
    ]


def time_python(task: str, workload: str, horovod_python: Path | None = None) -> Measurements:
    steps = min(STEPS[workload], 50)
    if horovod_python:
        return run_horovod(horovod_python, task, workload, steps)
    script = [HERE / "python_rank.py", "halay", task, workload_path(workload), steps]
    return run(*LAUNCH, sys.executable, *script)


def compare_steps(rounds: int) -> None:
    command = step_command(PROGRAMS / "halay-bench", "bert-base", "adamw", STEPS["bert-base"])
    ours, plain = interleaved_medians(
        rounds,
        partial(time_python, "step", "bert-base"),
        partial(run, *LAUNCH, *command, "--no-baselines"),
    )
    ratio = ours["ms"] / plain["step_ms"]
    print(
        f"bert-base's fused step takes {ours['ms']:.1f} ms, or {ratio:.2f}x halay-bench's;",
        target_status("1.15x", ratio <= 1.15),
    )


def compare_allreduces(rounds: int, horovod_python: Path) -> None:
    for workload, target in (("bert-base", 5), ("many-small", 2)):
        measure = partial(time_python, "allreduce", workload)
        ours, theirs = (
            one["ms"]
            for one in interleaved_medians(rounds, measure, partial(measure, horovod_python))
        )
        print(
            f"{workload} by name takes {ours:.1f} ms, and {theirs:.1f} in Horovod,",
            f"or {theirs / ours:.2f}x;",
            target_status(f"{target}x", theirs >= target * ours),
        )


def finetune(text: Path, with_ddp: bool, *flags: object) -> Measurements:
    with tempfile.TemporaryDirectory() as folder:
        peer = ["--ddp", Path(folder) / "store"] if with_ddp else []
        return run(*LAUNCH, sys.executable, HERE / "finetune_rank.py", text, *peer, *flags)


def compare_finetuning(text: Path) -> None:
    ours, theirs = (finetune(text, with_ddp) for with_ddp in (False, True))
    gap = max(abs(ours[name] - theirs[name]) for name in ours if name.startswith("loss"))
    ratio = theirs["ms"] / ours["ms"]
    print(
        f"distilgpt2's losses differ from DDP's by up to {gap:.1e};",
        target_status("1e-3", gap <= 1e-3),
    )
    print(
        f"an iteration takes {ours['ms']:.0f} ms, and {theirs['ms']:.0f} with DDP,",
        f"or {ratio:.2f}x;",
        target_status("1.15x", ratio >= 1.15),
    )
    own, peers = (finetune(text, ddp, "--memory", "--steps", 4)["pss_mib"] for ddp in (False, True))
    print(
        f"the ranks' peaks of PSS add up to {own:.0f} MiB, and {peers:.0f} with DDP;",
        target_status("lower", own < peers),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench-python", description=__doc__)
    parser.add_argument(
        "--horovod",
        type=Path,
        metavar="PYTHON",
        help="one that has Horovod, with its mpirun beside it",
    )
    parser.add_argument("--text", type=Path, help="to fine-tune distilgpt2 on; needs transformers")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of (3)")
    arguments = parser.parse_args()
    compare_steps(arguments.rounds)
    if arguments.horovod:
        compare_allreduces(arguments.rounds, arguments.horovod)
    if arguments.text:
        compare_finetuning(arguments.text)


if __name__ == "__main__":
    main()
