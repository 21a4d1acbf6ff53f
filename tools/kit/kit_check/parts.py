"""The parts that test: each gives its checks, which may run at the same time."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kit_check.node import ALONE, Layout, Node
from kit_check.runner import Attempt, Check, FailedError, SkippedError

PRECISIONS = ["fp32", "bf16"]
# racecheck is by far the slower.
SANITIZER_CASES = {"memcheck": 200, "racecheck": 40}
# Guessing scores 0.1, and these flags about 0.84 on the kit's share of Fashion-MNIST.
TRAIN_FLAGS = ["--batch", "64", "--epochs", "3"]
LEAST_ACCURACY = 0.75
STOP_STEP = 7
# Each program with its arguments after the device.
C_TESTS = {
    "the optimizers' reference cases": ["test_reference_optimizers"],
    "the reference cases of training": ["test_reference_training"],
    "mixed precision": ["test_precision"],
    "checkpoints": ["test_checkpoints"],
    "NaN and infinity": ["test_non_finite"],
    "the outfeed": ["test_outfeed"],
    "named collectives": ["test_named"],
    "random collectives": ["test_stress", "2"],
}
# Like test_gpu_step, these open a context on the CPU too, which refuses HALAY_TRANSPORT=nccl.
WITH_CPU_CONTEXT = {"test_precision", "test_checkpoints", "test_named"}
PYTHON_TESTS = ["devices", "fused", "distributed", "collectives"]


def lines_like(pattern: str, output: str) -> list[str]:
    return [line for line in output.splitlines() if re.search(pattern, line)]


def compare_kernels(node: Node, attempt: Attempt) -> None:
    program = node.kit / "tests" / ("kernel_check" if node.on_gpu else "test_kernels")
    attempt.notes += lines_like("bit for bit", node.run_without_mpi(attempt, program))


def sanitize_kernels(node: Node, tool: str, attempt: Attempt) -> None:
    if not node.on_gpu:
        raise SkippedError("it is only for GPUs")
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    path = os.pathsep.join([*os.get_exec_path(), f"{toolkit}/bin", f"{toolkit}/compute-sanitizer"])
    sanitizer = shutil.which("compute-sanitizer", path=path)
    if not sanitizer:
        raise SkippedError(f"compute-sanitizer is neither on the PATH nor in {toolkit}")
    command = [sanitizer, "--tool", tool, "--error-exitcode", 1, node.kit / "tests/kernel_check"]
    try:
        output = node.run_without_mpi(attempt, *command, SANITIZER_CASES[tool])
    except FailedError:
        if "Device not supported" in attempt.output:
            raise SkippedError("compute-sanitizer does not support this device") from None
        raise
    attempt.notes += lines_like("bit for bit|SUMMARY", output)


def kernels(node: Node) -> Iterator[Check]:
    yield "against the CPU's plain ones", partial(compare_kernels, node)
    for tool in SANITIZER_CASES:
        yield f"under compute-sanitizer's {tool}", partial(sanitize_kernels, node, tool)


def train_and_resume(node: Node, layout: Layout, precision: str, attempt: Attempt) -> None:
    def run(*flags: object) -> tuple[int, float, str]:
        command = [node.kit / "bin/halay-train", "--data", node.kit / "data", *TRAIN_FLAGS]
        choices = ["--device", node.device, "--precision", precision]
        output = node.launch(attempt, layout, *command, *choices, *flags)
        if layout.transport and f"transport {layout.transport}," not in output:
            raise FailedError(f"its transport was not {layout.transport}")
        ending = r"^(\d+) steps in .*^test_accuracy=(\S+) weights_hash=(\w+)"
        found = re.search(ending, output, re.DOTALL | re.MULTILINE)
        if not found:
            raise FailedError("halay-train printed no result")
        return int(found[1]), float(found[2]), found[3]

    steps, accuracy, weights = run()
    attempt.notes.append(f"test accuracy {accuracy:.4f} after {steps} steps; weights {weights}")
    if not accuracy >= LEAST_ACCURACY:
        raise FailedError(f"it did not learn: the accuracy should reach {LEAST_ACCURACY}")
    run("--checkpoint", "saved", "--stop-after", STOP_STEP)
    later_steps, _, resumed_weights = run("--checkpoint", "saved")
    if later_steps != steps - STOP_STEP:
        raise FailedError(f"it did not resume after step {STOP_STEP}")
    if resumed_weights != weights:
        raise FailedError(f"the resumed run ended with other weights, {resumed_weights}")


def train(node: Node) -> Iterator[Check]:
    for precision in PRECISIONS:
        for layout in node.layouts():
            title = f"learns and resumes in {precision}, {layout.title}"
            yield title, partial(train_and_resume, node, layout, precision)


def run_c_test(node: Node, layout: Layout, words: list[str], attempt: Attempt) -> None:
    output = node.launch(attempt, layout, node.kit / "tests" / words[0], *words[1:])
    if not re.search(r"PASSED  \] [1-9]", output):
        raise FailedError("it ran no test")
    attempt.notes += sorted(set(lines_like("^ *skipped: ", output)))


def compare_steps(node: Node, layout: Layout, attempt: Attempt) -> None:
    if not node.on_gpu:
        raise SkippedError("it is only for GPUs")
    # One of its tests names NCCL itself, and with this word fails rather than skips without it.
    insist = ["insist"] if layout.transport == "nccl" else []
    run_c_test(node, layout, ["test_gpu_step", "12", "*", *insist], attempt)


def reference(node: Node) -> Iterator[Check]:
    layouts = node.layouts()
    with_cpu = [replace(layouts[0], title=ALONE.title, variables={}), *layouts[1:]]
    for layout in with_cpu:
        yield f"the step against the CPU's, {layout.title}", partial(compare_steps, node, layout)
    for title, (program, *arguments) in C_TESTS.items():
        words = [program, node.device, *arguments]
        for layout in with_cpu if program in WITH_CPU_CONTEXT else layouts:
            yield f"{title}, {layout.title}", partial(run_c_test, node, layout, words)


def run_pytest(node: Node, layout: Layout, names: list[str], attempt: Attempt) -> None:
    files = [node.kit / f"tests/python/ranks/test_{name}.py" for name in names]
    output = node.launch(attempt, layout, sys.executable, "-m", "pytest", "-rfEs", *files)
    totals = lines_like(r"\d+ passed", output)
    if not totals:
        raise FailedError("it ran no test")
    attempt.notes += [totals[0], *sorted(set(re.findall(r"SKIPPED .*?:\d+: (.*)", output)))]


def python(node: Node) -> Iterator[Check]:
    # A job for each file keeps a crash on a GPU from hiding the other files, but takes longer.
    groups = [[name] for name in PYTHON_TESTS] if node.on_gpu else [PYTHON_TESTS]
    for names in groups:
        for layout in node.layouts():
            yield f"{', '.join(names)}, {layout.title}", partial(run_pytest, node, layout, names)


PARTS = {"kernels": kernels, "train": train, "python": python, "reference": reference}
