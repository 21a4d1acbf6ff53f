"""The GPU kit's check, on emulated GPUs. tests/kit has the tests of the kit as it is built."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, processes_in

pytestmark = pytest.mark.slow


class Kit:
    """A folder with the kit's layout, but emulated programs, small data and small workloads."""

    def __init__(self, build, data):
        self.build = build
        self.folder = build.work / "kit"
        self.emulated = build.folder / "tests/emulated"
        links = {f"tests/{path.name}": path for path in self.emulated.glob("test_*")}
        links |= {f"bin/{name}": self.emulated / name for name in ("halay-train", "halay-bench")}
        links |= {"bin/halayrun": build.folder / "bin/halayrun", "data": data}
        links |= {"tests/reference": ROOT / "tests/reference"}
        links |= {"python/kit_check": ROOT / "tools/kit/kit_check"}
        for name, target in links.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).symlink_to(target)
        shutil.copy(ROOT / "tools/kit/check", self.folder)
        build_info = {"version": "0", "commit": "none", "cuda": "13.0", "architectures": "none"}
        self.write("build.json", json.dumps(build_info))
        self.write("bench/workloads/bert-base.tsv", "w\t100x99\nb\t100\n")
        # The real PyTorch would take seconds to import, and has no GPU here.
        self.write("python/torch.py", "__version__ = 'none'")
        self.script("tests/kernel_check", f'exec "{self.emulated}/kernel_check" 60')
        self.script("tests/kernel_speed", f'exec "{self.emulated}/kernel_speed" 4096')
        self.script("tools/compute-sanitizer", "echo Device not supported; exit 1")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)
        return path

    def script(self, name, text):
        self.write(name, f"#!/bin/sh\n{text}\n").chmod(0o755)

    def check(self, *flags, gpus=1, **variables):
        """Returns the exit status, and the report's summary."""
        variables |= {
            "DOUBLE_GPUS": str(gpus),
            "DOUBLE_GPU_BUSES": "1" * gpus,
            "LD_LIBRARY_PATH": str(self.build.folder / "tests/driver"),
            "PATH": f"{self.folder}/tools:{os.environ['PATH']}",
        }
        finished = self.build.execute([sys.executable, self.folder / "check", *flags], variables)
        assert finished.stderr == ""
        assert (self.build.work / "halay-check.txt").read_text().startswith(finished.stdout)
        return finished.returncode, finished.stdout


@pytest.fixture
def kit(build, data):
    if not (build.folder / "tests/emulated").exists():
        pytest.skip("this build has no CUDA toolkit with the headers of NCCL and cuBLAS")
    return Kit(build, data)


def titles(state, summary):
    return re.findall(rf"^{state} +(?!node: )(\S.*) \(\d+ s\)$", summary, re.MULTILINE)


def test_the_main_job_trains_but_emulation_is_never_a_gpus_pass(kit):
    status, summary = kit.check("--part", "train", gpus=2)
    placements = ["1 rank through NCCL", "2 ranks that share a GPU", "a rank on each of 2 GPUs"]
    assert sorted(titles("ok", summary)) == [
        f"train: learns and resumes in {precision}, {placement}"
        for precision in ("bf16", "fp32")
        for placement in placements
    ], summary
    assert summary.endswith("\nPASSED under emulation; no GPU was tested\n")
    assert status == 77


def test_the_kernels_and_the_reference_cases_pass(kit):
    status, summary = kit.check("--part", "kernels", "--part", "reference")
    assert status == 77, summary
    assert len(titles("ok", summary)) == 23
    assert "cases match the CPU bit for bit" in summary
    assert summary.count("compute-sanitizer does not support this device") == 2


def test_a_hostfile_gives_the_ranks(kit):
    kit.script("bin/halay-train", "exit 1")
    (kit.build.work / "hosts").write_text("localhost slots=3\n")
    _, summary = kit.check("--part", "train", "--hostfile", "hosts", gpus=4)
    placements = {title.partition(", ")[2] for title in titles("FAILED", summary)}
    assert placements == {"1 rank through NCCL", "a rank on each of 3 GPUs"}


def test_the_table_has_what_was_timed_and_a_missed_target_is_no_failure(kit):
    times = "bert-base/fp32/pytorch_adamw=0.0001\nbert-base/bf16/pytorch_lamb=1000000"
    kit.write("bench/pytorch_gpu_step.py", f"print({times!r})")
    times = "bert-base/fp32/bare=1\nbert-base/fp32/halay=3\nbert-base/fp32/ddp=7"
    times += "\nbert-base/fp32/halay-muon=4\nbert-base/fp32/ddp-muon=6"
    kit.write("bench/iteration.py", f"print({times!r})")
    status, summary = kit.check("--part", "speed", gpus=2)
    assert status == 77, summary
    for pattern in (
        r"AdamW.* GB/s .*% of the copy",
        r"bare ncclAllReduce .* GB/s of bus",
        r"bert-base +fp32 +adamw .*\d% .*; ahead of fused AdamW: missed\n",
        r"bert-base +bf16 +lamb .*\d% .*; 3x foreach LAMB: met\n",
        r"bert-base +fp32 +lamb .*\d% +- +- +90% of the copy: \w+\n",
        r"bert-base +fp32 +1.000 +2.000 +6.000\n",
        r"Halay 4.000 ms, DDP 6.000 ms: 1.50x\s+1.8x: missed\n",
    ):
        assert re.search(pattern, summary), summary


def test_it_fails_where_nccl_cannot_be_used_and_goes_on(kit):
    status, summary = kit.check("--part", "train", DOUBLE_NCCL_VERSION="21000")
    assert status == 1
    assert [title.partition(", ")[2] for title in titles("FAILED", summary)] == [
        "1 rank through NCCL"
    ] * 2
    assert "NCCL is version 2.10" in summary
    assert len(titles("ok", summary)) == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("s/test_accuracy=[^ ]*/test_accuracy=0.25/", "it did not learn"),
        ("s/^5 steps/12 steps/", "it did not resume"),
        ("/^5 steps/,$s/hash=/hash=f/", "the resumed run ended with other weights"),
        ("s/transport [a-z]*/transport none/", "its transport was not"),
    ],
)
def test_a_main_job_that_only_seems_to_work_fails(kit, edit, message):
    kit.script(
        "bin/halay-train",
        f"""[ -e saved ] && steps=5 || steps=12
        case "$*" in *--stop-after*) touch saved;; esac
        printf 'transport %s,\\n%s steps in 1 s\\ntest_accuracy=1 weights_hash=1\\n' \\
          "${{HALAY_TRANSPORT:-messages}}" $steps | sed '{edit}'""",
    )
    status, summary = kit.check("--part", "train")
    assert (status, summary.count(message)) == (1, 4), summary


def test_a_hang_is_ended_with_all_that_it_started(kit):
    work = kit.build.work
    kit.script("tests/kernel_check", f"cd '{work}'; trap '' INT TERM; setsid sleep 999 & sleep 999")
    kit.script("tools/compute-sanitizer", "case $2 in memcheck) exit 1;; esac")
    status, summary = kit.check("--part", "kernels", "--seconds", "34")
    assert status == 1
    assert "it had not finished in time, and was ended" in summary
    assert len(titles("FAILED", summary)) == 2
    assert titles("ok", summary) == ["kernels: under compute-sanitizer's racecheck"]
    assert processes_in(work) == []


def test_the_programs_get_pytorchs_cublas_whatever_its_version(kit):
    library = kit.folder / "nvidia/libcublas.so.12"
    library.parent.mkdir()
    shutil.copy(kit.build.folder / "tests/driver/libcuda.so.1", library)
    kit.write("python/torch.py", f"import ctypes; ctypes.CDLL('{library}'); __version__ = 'none'")
    load = "import ctypes; ctypes.CDLL('libcublas.so.13').cuInit; print('bit for bit')"
    kit.script("tests/kernel_check", f'exec "{sys.executable}" -c "{load}"')
    status, summary = kit.check("--part", "kernels")
    assert status == 77, summary


def test_an_interrupt_is_not_reported_as_a_failure_of_the_node(kit):
    # The signal goes to a worker thread, which is the case that does not wake the main thread.
    worker = "$(ls /proc/$PPID/task | grep -vx $PPID | head -n 1)"
    kit.script("tests/kernel_check", f"kill -TERM {worker}; sleep 999")
    status, summary = kit.check("--part", "kernels", "--seconds", "34")
    assert (status, titles("FAILED", summary)) == (1, [])
    assert summary.endswith("\nINTERRUPTED\n")


def test_a_bad_hostfile_is_reported_once(kit):
    (kit.build.work / "hosts").write_text("localhost slots=many\n")
    status, summary = kit.check("--hostfile", "hosts")
    assert (status, titles(r"\w+", summary)) == (1, [])
    assert "No job starts on the hostfile's hosts" in summary


@pytest.mark.parametrize(
    ("flags", "advice"),
    [([], "chmod -R +x"), (["--hostfile", "hosts", "--report", "hosts"], "would overwrite")],
)
def test_a_mistake_that_would_spoil_every_check_is_refused(kit, flags, advice):
    (kit.build.work / "hosts").write_text("localhost\n")
    if not flags:
        kit.write("bin/halayrun", "copied without its mode")
    finished = kit.build.execute([sys.executable, kit.folder / "check", *flags])
    assert finished.returncode == 2
    assert advice in finished.stderr
    assert (kit.build.work / "hosts").read_text() == "localhost\n"


def test_with_no_gpu_it_fails_at_once(kit):
    status, summary = kit.check(gpus=0)
    assert status == 1
    assert "There is no GPU that this kit can use" in summary
    assert titles(r"\w+", summary) == []


def test_gpu_check_refuses_before_it_builds(build):
    finished = build.execute([ROOT / "run", "gpu-check", "gone"])
    assert (finished.returncode, finished.stderr) == (1, "run: there is no hostfile 'gone'\n")
    if not any(Path("/dev").glob("nvidia[0-9]*")) and not Path("/dev/dxg").exists():
        finished = build.execute([ROOT / "run", "gpu-check"])
        assert finished.returncode == 1
        assert "no NVIDIA GPU" in finished.stderr
