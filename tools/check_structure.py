"""Checks the C sources: layers, cycles, folder sizes, and who declares and writes what."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Sources = dict[Path, str]

# Each may include itself and those before it.
LIBRARY = ["core", "kernels", "collectives", "runtime", "callbacks"]
# Each may include itself, cli/ and the public headers.
PROGRAMS = ["cli", "examples", "bench", "launch"]
# The programs compile these few parts of core/ themselves.
SHARED_WITH_PROGRAMS = {
    "core/halayrun_protocol.h",
    "core/os/host_identity.h",
    "core/os/processes.h",
    "core/os/tcp.h",
    "core/text_file.h",
}
MAX_FILES_IN_A_FOLDER = 24
# The parts of halay_optimizer and halay_param, and the one folder that may assign to each.
OWNERS = {
    "model": "runtime/model",
    "layout": "runtime/sharding",
    "batch": "runtime/step/batch",
    "scaler": "runtime/step/loss_scale",
    "steps|stop|updates|work": "runtime/step",
}
# These declare an interface that several files implement.
INTERFACES = {"core/device/gpu_device.h", "kernels/backend.h", "kernels/matrix_backend.h"}


def includes(text: str) -> list[str]:
    return re.findall(r'^#include [<"](.+?)[>"]', text, re.MULTILINE)


def is_allowed(path: Path, header: str) -> bool:
    folder = path.parts[0]
    if header == "mpi.h":
        return folder == "bench" or path.name == "embed.c"
    if header in SHARED_WITH_PROGRAMS and folder in PROGRAMS:
        return True
    if header == "nccl.h":
        return folder == "bench"
    if header.startswith(("cuda", "cublas")):
        return folder in PROGRAMS or "cuda" in path.parts or path.name == "real_scalar.h"
    target = header.split("/")[0]
    if target not in [*LIBRARY, *PROGRAMS, "tests"]:
        return True
    if folder in LIBRARY:
        return target in LIBRARY[: LIBRARY.index(folder) + 1]
    return folder in PROGRAMS and target in (folder, "cli")


def check_layers(sources: Sources) -> Iterator[str]:
    for path, text in sources.items():
        for header in includes(text):
            if not is_allowed(path, header):
                yield f"{path} may not include {header}"


def check_cycles(sources: Sources) -> Iterator[str]:
    """A module is a source file together with the header of its name."""
    graph: TopologicalSorter[Path] = TopologicalSorter()
    for path, text in sources.items():
        module = path.with_suffix("")
        used = {
            Path(header).with_suffix("") for header in includes(text) if Path(header) in sources
        }
        graph.add(module, *sorted(used - {module}))
    try:
        graph.prepare()
    except CycleError as error:
        yield "a cycle of includes: " + " -> ".join(map(str, reversed(error.args[1])))


def check_folder_sizes(sources: Sources) -> Iterator[str]:
    for folder, count in Counter(path.parent for path in sources).items():
        if count > MAX_FILES_IN_A_FOLDER:
            yield f"{folder} has {count} source files, but may have {MAX_FILES_IN_A_FOLDER}"


def check_declarations(sources: Sources) -> Iterator[str]:
    """A header declares the functions of its own source file, and not its neighbours'."""
    start = r"^(?!static|typedef|_Static)\w[\w *]*?\b(\w+)\([^;{]*\)"
    for path, text in sources.items():
        if path.suffix != ".h" or path.parts[0] == "include" or str(path) in INTERFACES:
            continue
        own = sources.get(path.with_suffix(".c"), "") + sources.get(path.with_suffix(".cu"), "")
        for name in re.findall(start + ";", text, re.MULTILINE):
            if not re.search(rf"^\w[^;{{(]*\b{name}\([^;{{]*\{{", own, re.MULTILINE):
                yield f"{path} declares {name}, which its source file does not define"


def check_owners(sources: Sources) -> Iterator[str]:
    for parts, owner in OWNERS.items():
        field = rf"(?:optimizer|param|\))->(?:{parts})\b[\w.]*(?:\[\w*\])?"
        assignment = re.compile(rf"{field}(?: [-+|&]?= |\+\+|--)|(?:\+\+|--)\w*{field}")
        for path, text in sources.items():
            if path.parts[0] in LIBRARY and not path.is_relative_to(owner):
                for found in assignment.findall(text):
                    yield f"{path} has '{found.strip()}', but only {owner}/ may write that"


def main() -> None:
    root = Path(__file__).resolve().parent.parent
    sources = {
        path.relative_to(root): path.read_text()
        for folder in ["include", *LIBRARY, *PROGRAMS]
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in (".c", ".h", ".cu", ".cuh")
    }
    checks = [check_layers, check_cycles, check_folder_sizes, check_declarations, check_owners]
    if faults := [fault for check in checks for fault in check(sources)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
