"""Checks that includes point one way, and that the library keeps MPI inside collectives/."""

import re
import sys
from pathlib import Path

# Each may include itself and those before it.
LIBRARY = ["core", "kernels", "collectives", "runtime", "callbacks"]
# Each may include itself, cli/ and the public headers.
PROGRAMS = ["cli", "examples", "bench"]


def is_allowed(folder: str, header: str) -> bool:
    if header == "mpi.h":
        return folder in ("collectives", "bench")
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
        for path in sorted((root / folder).rglob("*.[ch]"))
        for header in re.findall(r'^#include [<"](.+)[>"]', path.read_text(), re.MULTILINE)
        if not is_allowed(folder, header)
    ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
