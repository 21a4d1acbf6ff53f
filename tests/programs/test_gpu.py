"""The programs on emulated GPUs, GPU faults, and whether the doubles catch misuse of CUDA."""

import os
import re
import time

import pytest
from conftest import ROOT, fields

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def emulated(build):
    if not (build.folder / "tests/emulated").exists():
        pytest.skip("this build has no CUDA toolkit with the headers of NCCL and cuBLAS")
    return build


def train(data, *flags, program="emulated/halay-train"):
    return [program, "--data", data, "--batch", 64, "--epochs", 3, *flags]


@pytest.mark.parametrize(
    ("ranks", "flags", "env"),
    [
        (1, [], {}),
        (2, ["--optimizer", "adamw", "--strategy", "replicated"], {"NCCL_COMM_BLOCKING": "1"}),
        (3, ["--optimizer", "sgd", "--micro-batch", 8], {"DOUBLE_GPUS": "2"}),
        (4, ["--batch", 101], {}),
    ],
)
def test_training_on_gpus_follows_the_cpu(emulated, data, ranks, flags, env):
    losses = {}
    for device in ("cpu", "cuda"):
        command = train(data, "--device", device, "--curves", device, *flags)
        finished = emulated.run(*command, ranks=ranks, env=env)
        assert float(fields(finished)["test_accuracy"]) > 0.9
        losses[device] = [float(loss) for loss in re.findall(r" loss (\S+)", finished.stdout)]
    assert "kernels cuda, rank 0 on GPU 0 (Emulated GPU)" in finished.stdout
    assert finished.stderr.count("share a GPU") == ("DOUBLE_GPUS" in env)
    assert len(losses["cuda"]) == 3
    assert losses["cuda"] == pytest.approx(losses["cpu"], abs=2e-3)


def test_reproducible_training_gives_one_hash_on_any_number_of_gpus(emulated, data):
    command = train(data, "--reproducible", "--stop-after", 3)
    assert len({emulated.result(*command, ranks=n)["weights_hash"] for n in (1, 3, 4)}) == 1


def test_without_a_gpu_auto_says_so_once_and_cuda_fails(build, data):
    finished = build.run(*train(data, program="halay-train"), ranks=2, env=NO_GPU)
    assert "test_accuracy" in fields(finished)
    assert finished.stderr.count("halay: using the CPU: ") == 1
    for command in (train(data, program="halay-train"), bench("halay-bench")):
        assert "cannot use the device 'cuda': " in build.error(
            *command, "--device", "cuda", env=NO_GPU
        )


def bench(program, workload=ROOT / "bench/workloads/many-small.tsv"):
    return [program, "step", "--workload", workload, "--steps", 1, "--device", "cuda"]


@pytest.fixture
def workloads(tmp_path):
    (tmp_path / "workloads").mkdir()
    (tmp_path / "workloads/tiny.tsv").write_text("w\t100x99\nb\t100\n")
    return tmp_path / "workloads"


@pytest.mark.parametrize(("ranks", "flags", "step_bytes"), [(1, [], 28), (2, ["--adopt"], 4)])
def test_the_benchmark_gives_bandwidths(emulated, workloads, ranks, flags, step_bytes):
    command = bench("emulated/halay-bench", workloads / "tiny.tsv")
    result = {k: float(v) for k, v in emulated.result(*command, *flags, ranks=ranks).items()}
    moved = {"step": step_bytes, "memcpy": 8} | ({"nccl": 4} if ranks > 1 else {})
    assert len(result) == 2 * len(moved)
    for name, each in moved.items():
        assert result[f"{name}_gbps"] * result[f"{name}_ms"] * 100 == pytest.approx(each, rel=0.02)


def run_faulty(build, *arguments, timeout="60"):
    started = time.monotonic()
    env = {"HALAY_TIMEOUT_SECONDS": timeout, "ASAN_OPTIONS": "detect_leaks=0"}
    finished = build.run("emulated/faulty_gpu_job", *arguments, ranks=3, env=env)
    assert finished.returncode == 1, finished.stderr
    # A rank that the error did not reach would have waited for the whole timeout.
    assert time.monotonic() - started < 50
    assert len(re.findall(r"^shutdown: [679]$", finished.stdout, re.MULTILINE)) == 3
    return re.findall(r"^step: (.*)", finished.stdout, re.MULTILINE)


@pytest.mark.parametrize("nth_call", [1, 2, 3, 4, 9, 18, 23, 26, 29, 32, 35, 38, 44, 47, 52, 80])
def test_a_cuda_error_reaches_every_rank(emulated, nth_call):
    for line in run_faulty(emulated, "cuda", nth_call):
        assert re.match(r"9 .*on rank 1: .* failed on GPU 1: an illegal address", line)


@pytest.mark.parametrize("waiting", ["polling", "blocked"])
def test_a_network_fault_reaches_every_rank(emulated, waiting):
    lines = run_faulty(emulated, "network", waiting)
    named = [line for line in lines if re.match("7 .*on rank 1: .*failed: a remote error", line)]
    assert len(named) == 3


@pytest.mark.parametrize("waiting", ["polling", "blocked"])
def test_a_stalled_collective_is_aborted_at_the_deadline(emulated, waiting):
    for line in run_faulty(emulated, "stall", waiting, timeout="2"):
        assert re.match("6 .*has waited 2 s", line)


ALL_CANCELLED = sorted(["wait: 12", "changed: 0", "shutdown: 12"] * 2)


def run_aborted(build, variation, timeout="2", **env):
    started = time.monotonic()
    env |= {"HALAY_TIMEOUT_SECONDS": timeout, "ASAN_OPTIONS": "detect_leaks=0"}
    finished = build.run("emulated/aborted_gpu_job", variation, ranks=2, env=env)
    assert finished.returncode == 1, finished.stderr
    assert time.monotonic() - started < 50
    return finished


@pytest.mark.parametrize("variation", ["adamw", "lamb", "replicated", "peer-aborts"])
def test_an_aborted_step_says_so_and_changes_no_weight(emulated, variation):
    finished = run_aborted(emulated, variation)
    assert finished.stdout.count("changed: 0\n") == 2, finished.stdout + finished.stderr
    assert len(re.findall("halay: rank . aborts NCCL.*has waited 2 s", finished.stderr)) == 2


def test_all_communicators_are_aborted_together(emulated):
    finished = run_aborted(emulated, "cancelled", timeout="60")
    assert sorted(finished.stdout.splitlines()) == ALL_CANCELLED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variation", "cause"),
    [("abort-blocks", "aborts NCCL.*ncclCommAbort"), ("watchdog-blocks", "a call into CUDA")],
)
def test_the_job_is_ended_if_nccl_cannot_be_aborted(emulated, variation, cause):
    finished = run_aborted(emulated, variation)
    assert re.search(f"{cause}.* has not returned", finished.stderr, re.DOTALL), finished.stderr
    assert "changed" not in finished.stdout


def test_exit_on_abort_ends_the_job_only_if_nccl_has_work_in_flight(emulated):
    finished = run_aborted(emulated, "adamw", HALAY_EXIT_ON_ABORT="on")
    assert re.search("has waited 2 s.*ends the job", finished.stderr, re.DOTALL)
    assert "changed" not in finished.stdout
    finished = run_aborted(emulated, "idle", timeout="60", HALAY_EXIT_ON_ABORT="on")
    assert sorted(finished.stdout.splitlines()) == ALL_CANCELLED


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("missing-wait", "with no wait between them"),
        ("host-read", "the host touched GPU memory"),
        ("order", "the ranks' NCCL calls differ"),
        ("count", "the ranks' NCCL calls differ"),
        ("in-place", "overlap, but are not in place"),
        ("call-in-progress", "has a call in progress"),
        ("stream-in-progress", "an NCCL call is still in progress"),
        ("two-streams", "is not ordered after the NCCL call before it"),
        ("second-communicator", "NCCL 2.19 to 2.25 crash"),
        ("early-use", "with no wait between them"),
        ("finalize", "is not finalized"),
        ("lazy-loading", "first launch"),
        ("pageable", "neither a GPU's nor pinned"),
        ("wrong-gpu", "uses a stream of GPU"),
        ("empty-grid", "a launch has 0 blocks"),
        ("alignment", "misaligned"),
        ("bounds", "outside any allocation"),
        ("shuffle", "only 31 lanes"),
        ("barrier", "only 63 threads"),
    ],
)
def test_the_doubles_end_a_program_that_misuses_cuda_or_nccl(emulated, misuse, message):
    finished = emulated.run("emulated/cuda_misuse_job", misuse, ranks=2)
    assert finished.returncode != 0
    assert re.search(f"^double: .*{message}", finished.stderr, re.MULTILINE), finished.stderr


def test_gpu_memory_is_guarded_without_protection_keys_too(emulated):
    for misuse, is_caught in (("host-read", True), ("none", False)):
        finished = emulated.run(
            "emulated/cuda_misuse_job", misuse, ranks=2, env={"DOUBLE_NO_KEYS": "1"}
        )
        assert ("the host touched GPU memory" in finished.stderr) == is_caught
        assert (finished.returncode != 0) == is_caught


def test_the_doubles_accept_the_same_program_without_the_misuse(emulated):
    assert emulated.run("emulated/cuda_misuse_job", "none", ranks=2).returncode == 0


def compile_project(build, *options):
    strict = f"-DHALAY_WERROR={'ON' if os.environ.get('CI') == 'true' else 'OFF'}"
    configure = ["-S", ROOT, "-B", "other", "-DCMAKE_BUILD_TYPE=Debug", strict, *options]
    for command in (configure, ["--build", "other", "-j2"]):
        finished = build.execute(["cmake", *command])
        assert finished.returncode == 0, finished.stderr


@pytest.mark.slow
def test_a_build_without_the_toolkit_trains_on_the_cpu(build, data):
    compile_project(build, "-DHALAY_CUDA=OFF")
    finished = build.execute(["other/bin/halay-train", "--data", data, "--batch", "64"])
    assert "test_accuracy" in fields(finished)
    assert "using the CPU: this Halay was built without the CUDA toolkit" in finished.stderr
