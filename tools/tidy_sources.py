"""Prints, each followed by a NUL, the C and C++ files that clang-tidy has the flags for."""

import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
commands = json.loads((Path(sys.argv[1]) / "compile_commands.json").read_text())
# Only a build without the CUDA toolkit compiles absent.c, but it needs no special flags.
files = {str(ROOT / "kernels/cuda/without_cuda.c"), *(command["file"] for command in commands)}
print(*sorted(file for file in files if file.endswith((".c", ".cpp"))), sep="\0", end="\0")
