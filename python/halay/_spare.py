"""`python -m halay._spare SCRIPT ...` waits to become a rank, as launch/host_daemon/spares.h says.

Only the script's first imports of installed packages run early. The script itself then runs from
its top, with the rank's environment, so that nothing that it does happens early or twice.
"""

from __future__ import annotations

import ast
import ctypes
import io
import os
import socket
import struct
import sys
import sysconfig
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_PLACEHOLDER = "HALAYRUN_SPARE"


def _is_installed(name: str) -> bool:
    """The user's own modules may do anything as they are imported."""
    top = name.partition(".")[0]
    spec = None if top in sys.modules else find_spec(top)
    if spec is None:
        return top in sys.modules
    # A folder with no __init__.py has no origin, and a built-in module has no place at all.
    places = [spec.origin or ""] if spec.has_location else spec.submodule_search_locations or []
    return all(
        {"site-packages", "dist-packages"} & set(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        for path in map(Path, places)
    )


def _import_early(source: bytes, script: str) -> None:
    module = ast.parse(source)
    for statement in module.body[ast.get_docstring(module) is not None :]:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            names = [statement.module]
        else:
            break
        # Importing mpi4py starts MPI, which needs the rank's environment.
        if not all(_is_installed(name) and not name.startswith("mpi4py") for name in names):
            break
        exec(compile(ast.Module([statement], []), script, "exec"), {})
    # PyTorch's first optimizer spends seconds on this import, which reads the environment.
    if "torch" in sys.modules and b"environ[" not in source:
        import_module("torch._dynamo")


def _accept_rank_wrapper() -> socket.socket:
    listener = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    listener.setblocking(True)
    with listener:
        while True:
            connection = listener.accept()[0]
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", peer)[1] == os.geteuid():
                return connection
            connection.close()


def _show_rank_in_proc() -> None:
    """/proc shows a process's first environment, so the placeholder there is overwritten."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    start = getenv(_PLACEHOLDER.encode()) - len(f"{_PLACEHOLDER}=")
    room = len(f"{_PLACEHOLDER}={os.environ.pop(_PLACEHOLDER)}")
    ctypes.memmove(
        start, f"HALAY_RANK={os.environ['HALAY_RANK']}".encode().ljust(room, b"\0"), room
    )


def _become_rank(first_environment: dict[bytes, bytes]) -> None:
    with _accept_rank_wrapper() as connection, connection.makefile("rb") as stream:
        fds = socket.recv_fds(connection, 1, 4)[1]
        for name, _, value in (entry.partition(b"=") for entry in stream.read().split(b"\0")):
            # A variable that an import has changed keeps that value, as it would in a new process.
            if name and first_environment.get(name) != value:
                os.environb[name] = value
    for number, fd in enumerate(fds[:3]):
        os.dup2(fd, number)
        os.close(fd)
    if len(fds) > 3:
        os.environ["PMI_FD"] = str(fds[3])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if "halay.as_horovod" in sys.modules:
        os.environ.setdefault("HOROVOD_RANK", os.environ["HALAY_RANK"])
    _show_rank_in_proc()


def _main() -> None:
    del sys.argv[0]
    script, first_environment = str(Path(sys.argv[0]).absolute()), dict(os.environb)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(script).resolve().parent)
    source = Path(script).read_bytes()
    with suppress(Exception):  # The script meets the same error, and then reports it.
        _import_early(source, script)
    if "mpi4py.MPI" in sys.modules:
        return
    _become_rank(first_environment)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = script
    exec(compile(source, script, "exec", dont_inherit=True), vars(main))


if __name__ == "__main__":
    _main()
