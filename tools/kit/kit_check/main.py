"""The command line, the order of the parts, and the overall result."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from shlex import quote

from kit_check.node import Node
from kit_check.parts import PARTS
from kit_check.report import Report
from kit_check.runner import RESERVE_SECONDS, Check, Runner
from kit_check.speed import Speed

ALL_PARTS = [*PARTS, "speed"]
# The tests' CUDA emulation gives its GPUs this name. A pass on them has its own exit status.
EMULATED_GPU = "Emulated GPU"
PASSED_UNDER_EMULATION = 77


def parse(kit: Path) -> tuple[argparse.Namespace, Report]:
    about = "Tests and times Halay on this node's GPUs, and writes one report."
    parser = argparse.ArgumentParser(prog="check", description=about, allow_abbrev=False)
    add = parser.add_argument
    add("--cpu", action="store_true", help="take the same path on CPUs")
    add("--part", choices=ALL_PARTS, action="append", help="run only this; may be repeated")
    add("--hostfile", type=Path, help="use these hosts, which must see the kit and the report")
    add("--report", type=Path, help="(halay-check.txt, here or else in the temporary folder)")
    add("--seconds", type=int, default=300, help="the time limit (300)")
    arguments = parser.parse_args()
    if arguments.seconds <= RESERVE_SECONDS:
        parser.error(f"--seconds must be more than {RESERVE_SECONDS}")
    if arguments.hostfile and not arguments.hostfile.is_file():
        parser.error(f"there is no hostfile '{arguments.hostfile}'")
    if os.pathsep in str(kit):
        parser.error(f"PYTHONPATH cannot name {kit}; move the kit to a path with no '{os.pathsep}'")
    if not os.access(kit / "bin/halayrun", os.X_OK):
        parser.error(f"the kit's programs are not executable; do: chmod -R +x {quote(str(kit))}")
    folder = Path() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    try:
        report = (arguments.report or folder / "halay-check.txt").resolve()
        if arguments.hostfile and arguments.hostfile.resolve() == report:
            parser.error("the report would overwrite the hostfile")
        return arguments, Report(report)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")


def with_part_name(part: str, checks: Iterable[Check]) -> list[Check]:
    return [(f"{part}: {title}", function) for title, function in checks]


def run_parts(node: Node, parts: list[str], runner: Runner, report: Report) -> None:
    first = runner.run_check((f"node: a job starts with --device {node.device}", node.find_gpus))
    if node.lacks_gpu:
        report.append("There is no GPU that this kit can use; `check --cpu` runs without one.")
        return
    if node.hostfile and first.state == "FAILED":
        report.append("No job starts on the hostfile's hosts, and every other check needs one.")
        return
    runner.run_check(("node: PyTorch, with its NCCL and cuBLAS", node.find_pytorch))
    # Most of a check's time goes to starting Python, CUDA and NCCL, so checks overlap well.
    cores = len(os.sched_getaffinity(0))
    concurrency = max(1, min(4, cores // max(2, node.gpus)))
    chosen = [part for part in PARTS if part in parts]
    checks = [one for part in chosen for one in with_part_name(part, PARTS[part](node))]
    # Time is reserved so that the speed tables are made even if the tests run out of time.
    runner.reserved_seconds = runner.seconds_per_check / 2 if "speed" in parts else 0
    runner.run_checks(checks, concurrency)
    if "speed" in parts:
        runner.reserved_seconds = 0
        speed = Speed(node, runner.folder)
        runner.run_checks(with_part_name("speed", speed.checks()), 1)
        report.append(speed.tables())


def overall_result(node: Node, report: Report) -> tuple[str, int]:
    if report.count("FAILED"):
        return "FAILED", 1
    if not node.on_gpu:
        return "PASSED on CPUs; no GPU was tested", 0
    if any(EMULATED_GPU in check.log for check in report.check_runs):
        return "PASSED under emulation; no GPU was tested", PASSED_UNDER_EMULATION
    return f"PASSED on {node.gpus} x {node.gpu_name}", 0


def main(kit: Path) -> int:
    started = time.monotonic()
    arguments, report = parse(kit)
    parts = arguments.part or ALL_PARTS
    node = Node(kit, not arguments.cpu, arguments.hostfile and arguments.hostfile.resolve())
    built = "Halay {version} ({commit}), built with CUDA {cuda} for {architectures}"
    report.append(f"{built.format(**node.build)}\n{platform.platform()}; {time.ctime()}\n")
    # The other hosts must see the jobs' folders.
    parent = report.path.parent if node.hostfile else None
    folder = Path(tempfile.mkdtemp(prefix="halay-check-", dir=parent))
    runner = Runner(arguments.seconds, folder, report.record)
    runner.environment |= node.variables()
    try:
        run_parts(node, parts, runner, report)
    finally:
        runner.close()
        shutil.rmtree(folder, ignore_errors=True)
    result, status = ("INTERRUPTED", 1) if runner.is_interrupted else overall_result(node, report)
    counts = ", ".join(f"{report.count(one)} {one.lower()}" for one in ("ok", "FAILED", "skipped"))
    scope = f" of {', '.join(parts)} alone" if arguments.part else ""
    report.append(f"\nChecks{scope}: {counts}, in {time.monotonic() - started:.0f} s.")
    report.append(f"The report is {report.path}\n{result}")
    return status
