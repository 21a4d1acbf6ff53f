"""Finds the node's GPUs and PyTorch, and launches jobs on the node."""

from __future__ import annotations

import json
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from kit_check.runner import CheckRun, FailedError, SkippedError

# PyTorch loads its NCCL and cuBLAS on import, wherever they were installed.
PYTORCH_PROBE = """
import platform, torch
print(f"Python {platform.python_version()}, PyTorch {torch.__version__}")
maps = open("/proc/self/maps").read().splitlines()
lines = [line for line in maps if "/libnccl.so" in line or "/libcublas.so" in line]
print(*sorted({line[line.index("/"):] for line in lines}), sep="\\n")
"""


@dataclass(frozen=True)
class Placement:
    """Where a job's ranks run."""

    title: str
    ranks: int
    transport: str | None = None  # the job must report this transport
    variables: dict[str, str] = field(default_factory=dict)


ONE_RANK = Placement("1 rank", 1)


@dataclass
class Node:
    kit: Path
    on_gpu: bool
    hostfile: Path | None
    gpus: int = 1
    gpu_name: str = ""
    lacks_gpu: bool = False

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def build(self) -> dict[str, str]:
        return dict(json.loads((self.kit / "build.json").read_text()))

    def variables(self) -> dict[str, str]:
        """Returns the variables that every command gets on top of the user's environment."""
        python = self.kit / "python"
        variables = {
            "PYTHONPATH": search_path("PYTHONPATH", python, *sorted(python.glob("*.whl"))),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HALAY_REFERENCE_DIR": str(self.kit / "tests/reference"),
            # With this timeout Halay names a hung rank and operation before the check is killed.
            "HALAY_TIMEOUT_SECONDS": os.environ.get("HALAY_TIMEOUT_SECONDS", "45"),
            "OMP_NUM_THREADS": "1",
            "TEST_DEVICE": self.device,
            # JAX would otherwise take most of a GPU that other checks share.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        if not self.on_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if not self.hostfile:
            # MPICH's UCX would otherwise listen on the network, which one host does not need.
            variables |= {"UCX_TLS": "self,sm", "GLOO_SOCKET_IFNAME": "lo"}
        return variables

    def launcher(self, ranks: int | None) -> list[object]:
        """If `ranks` is None, halayrun starts a rank in each slot, or one for each GPU."""
        hosts: list[object] = ["-H", "localhost", "--network-interface", "lo"]
        if self.hostfile:
            hosts = ["--hostfile", self.hostfile]
        count = ["-np", ranks] if ranks else []
        return [self.kit / "bin/halayrun", "--no-tag-output", "--no-bind", *hosts, *count]

    def launch(self, check: CheckRun, placement: Placement, *command: object) -> str:
        return check.run([*self.launcher(placement.ranks), *command], placement.variables)

    def run_without_mpi(self, check: CheckRun, *command: object) -> str:
        """With a hostfile the command runs on its first host, since this host may have no GPU."""
        return self.launch(check, ONE_RANK, *command) if self.hostfile else check.run(command)

    def one_rank_per_gpu(self) -> Placement | None:
        if not self.on_gpu or self.gpus < 2:
            return None
        return Placement(f"a rank on each of {self.gpus} GPUs", self.gpus, "nccl")

    def placements(self) -> list[Placement]:
        if not self.on_gpu:
            has_one_slot = self.hostfile and self.gpus < 2
            return [ONE_RANK] if has_one_slot else [ONE_RANK, Placement("2 ranks", 2)]
        placements = [Placement("1 rank through NCCL", 1, "nccl", {"HALAY_TRANSPORT": "nccl"})]
        if not self.hostfile:
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            shared = {"CUDA_VISIBLE_DEVICES": first}
            placements.append(Placement("2 ranks that share a GPU", 2, "messages", shared))
        return placements + [placement for placement in [self.one_rank_per_gpu()] if placement]

    def find_gpus(self, check: CheckRun) -> None:
        """Reads the GPUs' count and name from one step of halay-bench that does not use NCCL."""
        (check.folder / "one.tsv").write_text("w\t1\n")
        flags = ["--workload", "one.tsv", "--steps", 1, "--no-baselines", "--device", self.device]
        command = [*self.launcher(None), self.kit / "bin/halay-bench", "step", *flags]
        try:
            output = check.run(command, {"HALAY_TRANSPORT": "messages"})
        finally:
            self.lacks_gpu = "cannot use the device" in check.output
        found = re.search(r"(\d+) rank\(s\) on \d+ host\(s\).*", output)
        if not found:
            raise FailedError("halay-bench did not say what it ran on")
        self.gpus = int(found[1])
        self.gpu_name = "".join(re.findall(r"on GPU \d+ \((.*)\)", found[0]))
        check.notes.append(found[0])

    def find_pytorch(self, check: CheckRun) -> None:
        """Points the C programs to PyTorch's NCCL and cuBLAS, which may be the node's only ones."""
        try:
            output = check.run([sys.executable, "-W", "ignore", "-c", PYTORCH_PROBE])
        except FailedError:
            if "No module named 'torch'" in check.output:
                advice = "run check with the Python that has it"
                raise SkippedError(f"{sys.executable} has no PyTorch; {advice}") from None
            raise
        check.notes += output.strip().splitlines()
        libraries = [Path(line) for line in output.splitlines() if line.startswith("/")]
        folders = [library.parent for library in libraries]
        for cublas in (one for one in libraries if one.name.startswith("libcublas")):
            # halay-train loads its own toolkit's cuBLAS version, but any version has its calls.
            major = self.build["cuda"].partition(".")[0]
            (check.folder / f"libcublas.so.{major}").symlink_to(cublas)
            folders.append(check.folder)
            break
        if folders:
            check.runner.environment["LD_LIBRARY_PATH"] = search_path("LD_LIBRARY_PATH", *folders)


def search_path(variable: str, *first: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get(variable)]))
