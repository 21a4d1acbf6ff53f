"""Collects the licences of system files that go into the wheel or the GPU kit."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from pathlib import Path


def output_of(*command: object) -> str:
    """Returns the command's stdout, or "" if the program is missing."""
    argv = [str(word) for word in command]
    if not shutil.which(argv[0]):
        return ""
    return subprocess.run(argv, capture_output=True, text=True, check=False).stdout.strip()


def add_licence(file: Path, folder: Path) -> None:
    """Adds the licence of the Debian package that owns `file`, and the texts that it refers to."""
    # dpkg knows some files of /usr/lib by their older place in /lib.
    places = (file.resolve(), str(file.resolve()).removeprefix("/usr"))
    package = output_of("dpkg-query", "-S", *places).partition(":")[0]
    terms = Path("/usr/share/doc", package, "copyright")
    if not terms.is_file():
        print(f"run: add the licence of {file} before you pass this build on", file=sys.stderr)
        return
    source = output_of("dpkg-query", "-Wf", "${source:Package} ${source:Version}", package)
    text = f"From the system's source package {source}.\n\n{terms.read_text()}"
    (folder / "common-licenses").mkdir(parents=True, exist_ok=True)
    (folder / package).write_text(text)
    for name in re.findall(r"/usr/share/common-licenses/[\w.-]*\w", text):
        if Path(name).exists():
            shutil.copy(name, folder / "common-licenses")
