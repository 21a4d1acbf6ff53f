"""Checks the direction of includes, and that MPI, NCCL and CUDA stay in their place."""

import re
import sys
from pathlib import Path

# Each may include itself and those before it.
LIBRARY = ["core", "kernels", "collectives", "runtime", "callbacks"]
# Each may include itself, cli/ and the public headers.
PROGRAMS = ["cli", "examples", "bench", "launch"]


def is_allowed(path: Path, header: str) -> bool:
    folder = path.parts[0]
    if header in ("mpi.h", "nccl.h"):
        return folder in ("collectives", "bench") or path.name == "embed.c"
    if header.startswith(("cuda", "cublas")):
        return folder in PROGRAMS or "cuda" in path.parts or path.name == "real_scalar.h"
    target = header.split("/")[0]
    if target not in [*LIBRARY, *PROGRAMS, "tests"]:
        return True
    if folder in LIBRARY:
        return target in LIBRARY[: LIBRARY.index(folder) + 1]
    return folder in PROGRAMS and target in (folder, "cli")


def main() -> None:
    root = Path(__file__).resolve().parent.parent
    faults = [
        f"{path.relative_to(root)} may not include {header}"
        for folder in ["include", *LIBRARY, *PROGRAMS]
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in (".c", ".h", ".cu", ".cuh")
        for header in re.findall(r'^#include [<"](.+)[>"]', path.read_text(), re.MULTILINE)
        if not is_allowed(path.relative_to(root), header)
    ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
