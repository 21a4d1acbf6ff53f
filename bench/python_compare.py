"""Times the Python package beside DDP and Horovod, on 2 CPU ranks."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import (
    HERE,
    PROGRAMS,
    STEPS,
    Fields,
    iteration_command,
    loop_times,
    medians,
    output_of,
    parse_with_common_flags,
    run,
    run_horovod,
    target,
    workload_path,
)

LAUNCH = [PROGRAMS / "halayrun", "-np", 2, "--no-tag-output"]


def interleaved_medians(rounds: int, *variants: Callable[[], Fields]) -> list[Fields]:
    """The variants alternate, so that a drift in the machine's speed affects all of them alike."""
    runs = [[variant() for variant in variants] for _ in range(rounds)]
    return [medians(runs_of_variant) for runs_of_variant in zip(*runs)]


def time_python(task: str, workload: str, horovod_python: Path | None = None) -> Fields:
    steps = min(STEPS[workload], 50)
    if horovod_python:
        return run_horovod(horovod_python, task, workload, steps)
    script = [HERE / "python_rank.py", "halay", task, workload_path(workload), steps]
    return run(*LAUNCH, sys.executable, *script)


def run_loops(workload: str, steps: int, *loops: str) -> Fields:
    command = iteration_command(workload_path(workload), steps, *loops)
    return loop_times(output_of(*LAUNCH, sys.executable, *command))


def added_ms(workload: str, *loops: str) -> Fields:
    times = run_loops(workload, min(STEPS[workload], 60), "bare", *loops)
    return {loop: times[loop] - times["bare"] for loop in loops}


def compare_iterations(rounds: int) -> None:
    for workload, speedup in (("bert-base", 5), ("many-small", 8)):
        for loop, peer, factor in [
            ("halay", "ddp", speedup),
            ("halay-clipped", "ddp-clipped", 2),
            ("wrapped", "ddp", 1),
        ]:
            added = medians([added_ms(workload, loop, peer) for _ in range(rounds)])
            print(
                f"{loop} adds {added[loop]:.1f} ms to an iteration of {workload},",
                f"and {peer} {added[peer]:.1f}, or {added[peer] / added[loop]:.2f}x;",
                target(f"{factor}x", added[peer] >= factor * added[loop]),
            )
    own, peers = (run_loops("bert-base", 1, loop)["peak_mib"] for loop in ("halay", "ddp"))
    print(
        f"with bert-base, a rank's memory peaks at {own:.0f} MiB, and {peers:.0f} with DDP;",
        target("lower", own < peers),
    )


def compare_back_ends(rounds: int) -> None:
    added = medians([added_ms("bert-base", "averaging-halay", "averaging") for _ in range(rounds)])
    ours, theirs = added["averaging-halay"], added["averaging"]
    print(
        f"DDP averages bert-base's gradients in {ours:.0f} ms on the halay back end,",
        f"and in {theirs:.0f} on gloo, or {theirs / ours:.2f}x;",
        target("2x", theirs >= 2 * ours),
    )


def time_trainer(framework: str, variant: str, *flags: object) -> Fields:
    return run(*LAUNCH, sys.executable, HERE / "trainer_rank.py", framework, variant, *flags)


def compare_trainers(rounds: int) -> None:
    variants = "halay", "stock", "tuned"
    for framework in ("transformers", "lightning"):
        jobs = [partial(time_trainer, framework, variant) for variant in variants]
        ours, stock, tuned = interleaved_medians(rounds, *jobs)
        peaks = [job("--memory", "--steps", 4)["pss_mib"] for job in jobs]
        print(
            f"under {framework}, an iteration of distilgpt2 takes {ours['ms']:.0f} ms,",
            f"and {stock['ms']:.0f} with stock DDP, or {stock['ms'] / ours['ms']:.2f}x;",
            target("1.3x", stock["ms"] >= 1.3 * ours["ms"]),
        )
        print(f"with DDP tuned, it takes {tuned['ms']:.0f} ms, or {tuned['ms'] / ours['ms']:.2f}x")
        print(
            "the ranks' peaks of PSS add up to {:.0f} MiB, and {:.0f} or {:.0f} with DDP;".format(
                *peaks
            ),
            target("lower", peaks[0] < min(peaks[1:])),
        )


def compare_allreduces(rounds: int, horovod_python: Path) -> None:
    for workload, speedup in (("bert-base", 5), ("many-small", 2)):
        measure = partial(time_python, "allreduce", workload)
        both = interleaved_medians(rounds, measure, partial(measure, horovod_python))
        ours, theirs = (fields["ms"] for fields in both)
        print(
            f"{workload} by name takes {ours:.1f} ms, and {theirs:.1f} in Horovod,",
            f"or {theirs / ours:.2f}x;",
            target(f"{speedup}x", theirs >= speedup * ours),
        )


def finetune(text: Path, with_ddp: bool, *flags: object) -> Fields:
    with tempfile.TemporaryDirectory() as folder:
        peer = ["--ddp", Path(folder) / "store"] if with_ddp else []
        return run(*LAUNCH, sys.executable, HERE / "finetune_rank.py", text, *peer, *flags)


def compare_finetuning(text: Path) -> None:
    ours, theirs = (finetune(text, with_ddp) for with_ddp in (False, True))
    gap = max(abs(ours[name] - theirs[name]) for name in ours if name.startswith("loss"))
    ratio = theirs["ms"] / ours["ms"]
    print(f"distilgpt2's losses differ from DDP's by up to {gap:.1e};", target("1e-3", gap <= 1e-3))
    print(
        f"an iteration takes {ours['ms']:.0f} ms, and {theirs['ms']:.0f} with DDP,",
        f"or {ratio:.2f}x;",
        target("1.15x", ratio >= 1.15),
    )
    own, peers = (finetune(text, ddp, "--memory", "--steps", 4)["pss_mib"] for ddp in (False, True))
    print(
        f"the ranks' peaks of PSS add up to {own:.0f} MiB, and {peers:.0f} with DDP;",
        target("lower", own < peers),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench-python", description=__doc__)
    parser.add_argument("--text", type=Path, help="to fine-tune distilgpt2 on; needs transformers")
    arguments = parse_with_common_flags(parser)
    compare_iterations(arguments.rounds)
    compare_back_ends(arguments.rounds)
    compare_trainers(arguments.rounds)
    if arguments.horovod:
        compare_allreduces(arguments.rounds, arguments.horovod)
    if arguments.text:
        compare_finetuning(arguments.text)


if __name__ == "__main__":
    main()
