"""The speed part. Its checks must run one at a time. A missed target is not a failure."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

from kit_check.node import ONE_RANK, Node, Placement
from kit_check.parts import PRECISIONS, matching_lines
from kit_check.runner import Check, CheckRun, FailedError, SkippedError

# The bytes read and written per parameter by a step, and by a float32 copy.
STEP_BYTES = {"adamw": {"fp32": 28, "bf16": 30}, "lamb": {"fp32": 40, "bf16": 42}}
COPY_BYTES = 8
SHARE_OF_COPY = 0.9
PYTORCH_TARGETS = {"adamw": ("ahead of fused AdamW", 1), "lamb": ("3x foreach LAMB", 3)}
MUON_TARGET = 1.8  # over PyTorch's Muon under DDP
# On CPUs the whole models would take minutes, so each tensor is this many times shorter.
CPU_DIVISOR = 64

Row = tuple[str, str, str]  # a workload, a precision, and what was timed


def shorten(workload: Path, folder: Path) -> Path:
    lines = []
    for line in workload.read_text().splitlines():
        name, shape = line.split("\t")
        length = math.prod(int(extent) for extent in shape.split("x"))
        lines.append(f"{name}\t{math.ceil(length / CPU_DIVISOR)}\n")
    (folder / workload.name).write_text("".join(lines))
    return folder / workload.name


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def target_result(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else 'missed'}"


class Speed:
    def __init__(self, node: Node, folder: Path) -> None:
        self.node = node
        self.workloads = sorted(node.kit.glob("bench/workloads/*.tsv"))
        if not node.on_gpu:
            self.workloads = [shorten(workload, folder) for workload in self.workloads]
        self.steps = 20 if node.on_gpu else 2
        self.loop_ranks = node.one_rank_per_gpu() or (
            ONE_RANK if node.on_gpu else node.placements()[-1]
        )
        self.ms: dict[Row, float] = {}

    def bench(self, check: CheckRun, placement: Placement, workload: Path, *flags: str) -> str:
        choices = ["--device", self.node.device, "--workload", workload, "--steps", self.steps]
        program = self.node.kit / "bin/halay-bench"
        return self.node.launch(check, placement, program, "step", *choices, *flags)

    def time_kernels(self, check: CheckRun) -> None:
        if not self.node.on_gpu:
            raise SkippedError("it is only for GPUs")
        output = self.node.run_without_mpi(check, self.node.kit / "tests/kernel_speed")
        check.notes += output.splitlines()

    def time_step(self, workload: Path, check: CheckRun) -> None:
        for precision, optimizer in product(PRECISIONS, STEP_BYTES):
            flags = ["--precision", precision, "--optimizer", optimizer]
            fields = dict(
                re.findall(r"(\w+)_ms=(\S+)", self.bench(check, ONE_RANK, workload, *flags))
            )
            self.ms[workload.stem, precision, optimizer] = float(fields["step"])
            self.ms[workload.stem, precision, f"{optimizer}_copy"] = float(fields["memcpy"])

    def time_across_gpus(self, placement: Placement, check: CheckRun) -> None:
        check.notes += matching_lines(
            "transport|GB/s", self.bench(check, placement, self.workloads[0])
        )

    def time_script(self, placement: Placement, script: str, check: CheckRun) -> None:
        command = [sys.executable, self.node.kit / "bench" / script, *self.workloads]
        try:
            choices = ["--device", self.node.device, "--steps", self.steps]
            self.node.launch(check, placement, *command, *choices)
        finally:
            found = re.findall(r"^(\S+)/(\w+)/(\w+)=([\d.]+)$", check.output, re.MULTILINE)
            self.ms |= {(name, precision, key): float(ms) for name, precision, key, ms in found}
        if not found:
            raise FailedError("it printed no time")

    def time_muon(self, check: CheckRun) -> None:
        workload = self.node.kit / "bench/workloads/bert-base.tsv"
        if not self.node.on_gpu:
            workload = check.folder / "two-matrices.tsv"
            workload.write_text("tall\t96x24\nwide\t24x96\n")
        command = [sys.executable, self.node.kit / "bench/iteration.py", workload]
        flags = ["--device", self.node.device, "--precision=fp32", "--steps", self.steps]
        loops = ["--loop=halay-muon", "--loop=ddp-muon"]
        try:
            output = self.node.launch(check, self.loop_ranks, *command, *flags, *loops)
        except FailedError:
            if "has no attribute 'Muon'" in check.output:
                raise SkippedError("torch.optim.Muon needs PyTorch 2.9") from None
            raise
        found = dict(re.findall(r"/(\w+)-muon=([\d.]+)", output))
        halay, ddp = float(found["halay"]), float(found["ddp"])
        check.notes.append(f"Halay {halay:.3f} ms, DDP {ddp:.3f} ms: {ddp / halay:.2f}x")
        if self.node.on_gpu and self.loop_ranks.ranks > 1:
            check.notes.append(target_result(f"{MUON_TARGET}x", ddp >= MUON_TARGET * halay))

    def checks(self) -> Iterator[Check]:
        yield "the kernels' bandwidth", self.time_kernels
        for workload in self.workloads:
            yield f"Halay's step on {workload.stem}", partial(self.time_step, workload)
        yield "PyTorch's step", partial(self.time_script, ONE_RANK, "pytorch_gpu_step.py")
        loop = partial(self.time_script, self.loop_ranks, "iteration.py")
        yield f"a training loop, {self.loop_ranks.title}", loop
        yield f"a loop with Muon on matrices, {self.loop_ranks.title}", self.time_muon
        if placement := self.node.one_rank_per_gpu():
            title = f"AdamW on {self.workloads[0].stem}, {placement.title}"
            yield title, partial(self.time_across_gpus, placement)

    def step_row(self, name: str, precision: str, optimizer: str) -> list[str]:
        keys = (optimizer, f"{optimizer}_copy", f"pytorch_{optimizer}")
        step, copy, pytorch = (self.ms.get((name, precision, key)) for key in keys)
        share = speedup = "-"
        outcomes = []
        if step and copy:
            fraction = STEP_BYTES[optimizer][precision] / step / (COPY_BYTES / copy)
            share = f"{fraction:.0%}"
            if name == "bert-base":
                target = f"{SHARE_OF_COPY:.0%} of the copy"
                outcomes.append(target_result(target, fraction >= SHARE_OF_COPY))
        if step and pytorch:
            speedup = f"{pytorch / step:.2f}x"
            target, factor = PYTORCH_TARGETS[optimizer]
            outcomes.append(target_result(target, pytorch > factor * step))
        if not self.node.on_gpu:
            outcomes = []
        figures = [format_ms(step), format_ms(copy), share, format_ms(pytorch), speedup]
        return [name, precision, optimizer, *figures, "; ".join(outcomes)]

    def loop_row(self, name: str, precision: str) -> list[str]:
        bare, *totals = (self.ms.get((name, precision, key)) for key in ("bare", "halay", "ddp"))
        added = [total - bare if total and bare else None for total in totals]
        return [name, precision, *map(format_ms, [bare, *added])]

    def tables(self) -> str:
        cases = list(product((workload.stem for workload in self.workloads), PRECISIONS))
        headings = ["model", "type", "optimizer", "Halay", "copy", "bandwidth", "PyTorch"]
        headings += ["speed-up", "targets"]
        steps = [self.step_row(*case, optimizer) for case in cases for optimizer in STEP_BYTES]
        loops = [self.loop_row(*case) for case in cases]
        where = self.node.gpu_name or "a GPU"
        if not self.node.on_gpu:
            where = f"a CPU, with 1/{CPU_DIVISOR} of each tensor; the targets are for GPUs"
        return (
            f"\nMilliseconds a step, and Halay's bandwidth as a share of the copy's, on {where}.\n"
            f"{aligned([headings, *steps])}\n"
            f"\nMilliseconds that AdamW adds to a bare training loop, {self.loop_ranks.title}.\n"
            f"{aligned([['model', 'type', 'bare loop', 'Halay adds', 'DDP adds'], *loops])}"
        )


def format_ms(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else f"{milliseconds:.3f}"
