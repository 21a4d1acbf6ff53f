"""The correctness parts. Each yields its checks, which may run concurrently."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kit_check.node import ONE_RANK, Node, Placement
from kit_check.runner import Check, CheckRun, FailedError, SkippedError

PRECISIONS = ["fp32", "bf16"]
# The number of cases for each tool. racecheck is by far the slower.
SANITIZER_CASES = {"memcheck": 200, "racecheck": 40}
# Guessing scores 0.1. These flags reach about 0.84 on the kit's subset of Fashion-MNIST.
TRAIN_FLAGS = ["--batch", "64", "--epochs", "3"]
LEAST_ACCURACY = 0.75
STOP_STEP = 7
# Maps a title to a test program and the arguments that follow the device.
C_TESTS = {
    "the optimizers' reference cases": ["test_reference_optimizers"],
    "the reference cases of training": ["test_reference_training"],
    "mixed precision": ["test_precision"],
    "borrowed gradients": ["test_borrowed"],
    "Muon": ["test_muon"],
    "checkpoints": ["test_checkpoints"],
    "NaN and infinity": ["test_non_finite"],
    "the outfeed": ["test_outfeed"],
    "named collectives": ["test_named"],
    "random collectives": ["test_stress", "2"],
}
# These programs and test_gpu_step also open a CPU context, which refuses HALAY_TRANSPORT=nccl.
WITH_CPU_CONTEXT = {"test_precision", "test_checkpoints", "test_named"}
PYTHON_TESTS = ["devices", "fused", "distributed", "habits", "reads", "differential"]
PYTHON_TESTS += ["overlap", "refusals", "broadcasts", "collectives", "replica_check"]
PYTHON_TESTS += ["checkpoints", "weighted", "skipping", "lamb", "process_group", "elastic", "muon"]


def matching_lines(pattern: str, output: str) -> list[str]:
    return [line for line in output.splitlines() if re.search(pattern, line)]


def compare_kernels(node: Node, check: CheckRun) -> None:
    program = node.kit / "tests" / ("kernel_check" if node.on_gpu else "test_kernels")
    check.notes += matching_lines("bit for bit", node.run_without_mpi(check, program))


def sanitize_kernels(node: Node, tool: str, check: CheckRun) -> None:
    if not node.on_gpu:
        raise SkippedError("it is only for GPUs")
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    path = os.pathsep.join([*os.get_exec_path(), f"{toolkit}/bin", f"{toolkit}/compute-sanitizer"])
    sanitizer = shutil.which("compute-sanitizer", path=path)
    if not sanitizer:
        raise SkippedError(f"compute-sanitizer is neither on the PATH nor in {toolkit}")
    command = [sanitizer, "--tool", tool, "--error-exitcode", 1, node.kit / "tests/kernel_check"]
    try:
        output = node.run_without_mpi(check, *command, SANITIZER_CASES[tool])
    except FailedError:
        if "Device not supported" in check.output:
            raise SkippedError("compute-sanitizer does not support this device") from None
        raise
    check.notes += matching_lines("bit for bit|SUMMARY", output)


def kernels(node: Node) -> Iterator[Check]:
    yield "against the CPU's plain ones", partial(compare_kernels, node)
    for tool in SANITIZER_CASES:
        yield f"under compute-sanitizer's {tool}", partial(sanitize_kernels, node, tool)


def train_and_resume(node: Node, placement: Placement, precision: str, check: CheckRun) -> None:
    def run(*flags: object) -> tuple[int, float, str]:
        command = [node.kit / "bin/halay-train", "--data", node.kit / "data", *TRAIN_FLAGS]
        choices = ["--device", node.device, "--precision", precision]
        output = node.launch(check, placement, *command, *choices, *flags)
        if placement.transport and f"transport {placement.transport}," not in output:
            raise FailedError(f"its transport was not {placement.transport}")
        ending = r"^(\d+) steps in .*^test_accuracy=(\S+) weights_hash=(\w+)"
        found = re.search(ending, output, re.DOTALL | re.MULTILINE)
        if not found:
            raise FailedError("halay-train printed no result")
        return int(found[1]), float(found[2]), found[3]

    steps, accuracy, weights = run()
    check.notes.append(f"test accuracy {accuracy:.4f} after {steps} steps; weights {weights}")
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
        for placement in node.placements():
            title = f"learns and resumes in {precision}, {placement.title}"
            yield title, partial(train_and_resume, node, placement, precision)


def run_c_test(node: Node, placement: Placement, argv: list[str], check: CheckRun) -> None:
    output = node.launch(check, placement, node.kit / "tests" / argv[0], *argv[1:])
    if not re.search(r"PASSED  \] [1-9]", output):
        raise FailedError("it ran no test")
    check.notes += sorted(set(matching_lines("^ *skipped: ", output)))


def compare_steps(node: Node, placement: Placement, check: CheckRun) -> None:
    if not node.on_gpu:
        raise SkippedError("it is only for GPUs")
    # With "insist", the case that asks for NCCL fails instead of skipping if NCCL is unusable.
    insist = ["insist"] if placement.transport == "nccl" else []
    run_c_test(node, placement, ["test_gpu_step", "12", "*", *insist], check)


def reference(node: Node) -> Iterator[Check]:
    placements = node.placements()
    with_cpu = [replace(placements[0], title=ONE_RANK.title, variables={}), *placements[1:]]
    for placement in with_cpu:
        title = f"the step against the CPU's, {placement.title}"
        yield title, partial(compare_steps, node, placement)
    for title, (program, *arguments) in C_TESTS.items():
        argv = [program, node.device, *arguments]
        for placement in with_cpu if program in WITH_CPU_CONTEXT else placements:
            yield f"{title}, {placement.title}", partial(run_c_test, node, placement, argv)


def run_pytest(node: Node, placement: Placement, names: list[str], check: CheckRun) -> None:
    files = [node.kit / f"tests/python/ranks/test_{name}.py" for name in names]
    output = node.launch(check, placement, sys.executable, "-m", "pytest", "-rfEs", *files)
    totals = matching_lines(r"\d+ passed", output)
    if not totals:
        raise FailedError("it ran no test")
    check.notes += [totals[0], *sorted(set(re.findall(r"SKIPPED .*?:\d+: (.*)", output)))]


def python(node: Node) -> Iterator[Check]:
    # A job for each file keeps a crash on a GPU from hiding the other files, but takes longer.
    groups = [[name] for name in PYTHON_TESTS] if node.on_gpu else [PYTHON_TESTS]
    for names in groups:
        for placement in node.placements():
            title = ", ".join([*names, placement.title])
            yield title, partial(run_pytest, node, placement, names)


def run_jax_tests(node: Node, placement: Placement, check: CheckRun) -> None:
    probe = f"import jax; jax.devices('{node.device}')"
    try:
        node.run_without_mpi(check, sys.executable, "-c", probe)
    except FailedError:
        raise SkippedError(f"{sys.executable} has no JAX for the device {node.device}") from None
    run_pytest(node, placement, ["jax"], check)


def jax(node: Node) -> Iterator[Check]:
    for placement in node.placements():
        # JAX's arrays pass through the host, where NCCL has no part.
        title = placement.title.removesuffix(" through NCCL")
        variables = {name: value for name, value in placement.variables.items() if value != "nccl"}
        yield title, partial(run_jax_tests, node, replace(placement, variables=variables))


PARTS = {"kernels": kernels, "train": train, "python": python, "reference": reference, "jax": jax}
