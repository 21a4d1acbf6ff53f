"""Makes the GPU kit from a build with -DHALAY_KIT=ON. Usage: assemble.py BUILD KIT"""

from __future__ import annotations

import gzip
import json
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from licences import add_licence, output_of

ROOT = Path(__file__).resolve().parents[2]
MAX_MIB = 55
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SAMPLES = {"train": 6000, "t10k": 1000}
# Maps a path in the source tree to the folder of the kit that it is copied into.
SOURCES = {
    "bench/iteration.py": "bench",
    "bench/pytorch_gpu_step.py": "bench",
    "bench/torch_common.py": "bench",
    "bench/workloads": "bench",
    "docs/gpu-kit.md": ".",
    "pyproject.toml": "tests",  # for pytest's settings
    "python/halay": "python",
    "tests/python/ranks": "tests/python",
    "tests/reference": "tests",
    "tools/kit/check": ".",
    "tools/kit/kit_check": "python",
}
# The files taken from MPICH's wheel. Its compilers and its standard-ABI library are left out.
MPICH = {"bin/hydra_pmi_proxy": "bin", "bin/mpiexec.hydra": "bin"}
MPICH |= {"lib/libmpi.so.12": "lib", "lib/mpich": "lib"}
GLIBC = re.compile(r"lib(c|dl|m|mvec|pthread|rt|util)\.so")


def copy(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, folder / source.name, ignore=ignored, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)


def add_system_libraries(kit: Path) -> None:
    programs = [file for file in (*kit.glob("bin/*"), *kit.glob("tests/*")) if file.is_file()]
    listing = output_of("ldd", *programs)
    for name, path in sorted(set(re.findall(r"(\S+) => (.*?)(?: \(0x.*)?$", listing, re.M))):
        if path == "not found":
            sys.exit(f"run: the kit needs {name}, which is not on the library path")
        if not GLIBC.match(name) and kit not in Path(path).resolve().parents:
            shutil.copy(path, kit / "lib" / name)
            add_licence(Path(path), kit / "licences")


def add_data(kit: Path) -> None:
    """Copies the first samples of each IDX file. Its header is a magic, a count and the extents."""
    (kit / "data").mkdir()
    for split, count in SAMPLES.items():
        for name, extents, size in (("images-idx3", 2, 28 * 28), ("labels-idx1", 0, 1)):
            path = FASHION_MNIST / f"{split}-{name}-ubyte.gz"
            with gzip.open(path) as file:
                magic, _, rest = file.read(4), file.read(4), file.read(4 * extents + count * size)
            content = magic + struct.pack(">I", count) + rest
            (kit / "data" / path.name).write_bytes(gzip.compress(content, 6))
    add_licence(path, kit / "licences")


def add_wheels(build: Path, kit: Path) -> None:
    for name, folder in MPICH.items():
        copy(build / "venv" / name, kit / folder)
    (licences,) = build.glob("venv/lib/*/site-packages/mpich-*.dist-info/licenses")
    shutil.copytree(licences, kit / "licences/mpich")
    # Python imports pure wheels without unpacking them, and each has its licence inside.
    for wheel in build.glob("wheels/*-none-any.whl"):
        copy(wheel, kit / "python")


def add_versions(build: Path, kit: Path) -> None:
    build_info = json.loads((build / "build.json").read_text())
    build_info["commit"] = (
        output_of("git", "-C", ROOT, "describe", "--always", "--dirty") or "unknown"
    )
    (kit / "build.json").write_text(json.dumps(build_info))
    record = kit / f"python/halay-{build_info['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: halay\nVersion: {build_info['version']}\n"
    )


def main() -> None:
    build, kit = (Path(argument).resolve() for argument in sys.argv[1:])
    shutil.rmtree(kit, ignore_errors=True)
    install = ["cmake", "--install", str(build), "--prefix", str(kit), "--component", "kit"]
    subprocess.run(install, stdout=subprocess.DEVNULL, check=True)
    add_wheels(build, kit)
    add_system_libraries(kit)
    add_data(kit)
    add_versions(build, kit)
    for name, folder in SOURCES.items():
        copy(ROOT / name, kit / folder)
    mebibytes = sum(path.stat().st_size for path in kit.rglob("*")) / 2**20
    if mebibytes > MAX_MIB:
        shutil.rmtree(kit)
        sys.exit(f"run: the kit would take {mebibytes:.1f} MiB, but may take {MAX_MIB}")
    print(f"run: {kit} takes {mebibytes:.1f} MiB; its gpu-kit.md says how to use it")


if __name__ == "__main__":
    main()
