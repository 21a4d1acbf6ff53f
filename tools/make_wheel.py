"""Builds an sdist, and from it a manylinux wheel. Usage: make_wheel.py FOLDER [BUILD'S FLAG]..."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from licences import add_licence, output_of

ROOT = Path(__file__).resolve().parents[1]
# MPICH's plugins for fast networks need these. They must match the host's drivers, so the wheel
# leaves them out, and MPICH skips a plugin that cannot load.
HOST_LIBRARIES = ["efa", "ibverbs", "mlx5", "psm2", "rdmacm"]
# These are compiled into libhalay.
HEADERS = ["dlpack/dlpack.h", "uthash.h", "xxhash.h"]


def run_module(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def add_cuda_licence(folder: Path) -> None:
    """libhalay has CUDA's runtime linked in. The toolkit is from NVIDIA, pip or Debian."""
    toolkit = Path(shutil.which(os.environ.get("CUDACXX", "nvcc")) or "").resolve().parent.parent
    terms = [*toolkit.glob("EULA.txt"), *toolkit.glob("dist-info/*cuda_runtime*/**/Licen[cs]e*")]
    if terms:
        shutil.copy(terms[0], folder / "cuda-runtime")
    else:
        add_licence(toolkit / "lib64/libcudart_static.a", folder)


def add_licences(tree: Path) -> None:
    (metadata,) = tree.glob("*.dist-info")
    folder = metadata / "licenses"
    for header in HEADERS:
        add_licence(Path("/usr/include", header), folder)
    # auditwheel adds a hash to the name of each library that it copies in.
    for library in tree.glob("halay.libs/*"):
        name = re.sub(r"-[0-9a-f]{8}", "", library.name)
        add_licence(Path(output_of("cc", f"-print-file-name={name}")), folder)
    if b"cudaRuntimeGetVersion" in (tree / "halay/lib/libhalay.so.0").read_bytes():
        add_cuda_licence(folder)


def main() -> None:
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    for earlier in target.glob("halay-*"):
        earlier.unlink()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run_module("build", "-o", work / "built", *sys.argv[2:], ROOT)
        excluded = [f"--exclude=lib{library}.so*" for library in HOST_LIBRARIES]
        run_module("auditwheel", "repair", *excluded, "-w", work, *work.glob("built/*.whl"))
        run_module("wheel", "unpack", "-d", work / "unpacked", *work.glob("*.whl"))
        (tree,) = work.glob("unpacked/*")
        add_licences(tree)
        run_module("wheel", "pack", "-d", target, tree)
        shutil.copy(next(work.glob("built/*.tar.gz")), target)


if __name__ == "__main__":
    main()
