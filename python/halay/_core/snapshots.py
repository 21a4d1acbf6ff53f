"""What halayrun tells a rank about snapshots, and the calls for one that need no framework."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halay._core import structs, world
from halay._core.library import c, check, create

# core/halayrun_protocol.h describes these names.
STORE = "HALAYRUN_SNAPSHOT_STORE"
_RESTART_REQUEST = "restart"
_BLOB = b"hvd.elastic"
STATE_SETTING = "the number of the elastic state"

has_sigterm = False


def are_kept() -> bool:
    return STORE in os.environ


def path_to_resume() -> str | None:
    return os.environ.get("HALAYRUN_SNAPSHOT") or None


def describe_loss() -> str | None:
    return os.environ.get("HALAYRUN_LOST_SNAPSHOT") or None


def state_number_in(path: str) -> int:
    """Returns which of the program's states has taken the snapshot."""
    settings = json.loads(Path(path, "manifest.json").read_bytes())["settings"]
    if STATE_SETTING not in settings:
        raise ValueError(f"{path} is not the snapshot of an hvd.elastic state")
    return int(settings[STATE_SETTING])


def is_restart_requested() -> bool:
    return are_kept() and Path(os.environ[STORE], _RESTART_REQUEST).exists()


def create_step_counter(context: world.Context) -> int:
    """Returns a halay_optimizer with no parameters, for a run that has no fused one.

    The library agrees on stops and on timed saves within a step, so this takes empty steps.
    """
    options = structs.OptimizerOptions(strategy=b"replicated")
    handle = create(c.halay_optimizer_create, context.handle, b"sgd", ctypes.byref(options))
    create(c.halay_optimizer_add_variable, handle, b"step counter", 0, None, 0, None)
    check(c.halay_optimizer_commit(handle))
    return handle


def set_blob(checkpoints: int, data: bytes) -> None:
    check(c.halay_checkpoints_set_blob(checkpoints, _BLOB, data, len(data)))


def get_blob(checkpoints: int) -> bytes:
    data, size = ctypes.c_void_p(), ctypes.c_size_t()
    check(c.halay_checkpoints_get_blob(checkpoints, _BLOB, ctypes.byref(data), ctypes.byref(size)))
    return bytes((ctypes.c_char * size.value).from_address(data.value or 0))


def _has_default_sigterm() -> bool:
    """Python does not know of a handler that the library or another extension has set."""
    masks = Path("/proc/self/status").read_text(errors="replace").split()
    taken = int(masks[masks.index("SigCgt:") + 1], 16) | int(masks[masks.index("SigIgn:") + 1], 16)
    return not taken >> (signal.SIGTERM - 1) & 1


def end_by_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


@contextmanager
def deferring_sigterm() -> Iterator[None]:
    """Makes SIGTERM wait for the next snapshot, unless the program handles the signal itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (are_kept() and is_main and _has_default_sigterm()):
        yield
        return
    process = os.getpid()

    def on_sigterm(*_: object) -> None:
        global has_sigterm
        if os.getpid() != process:  # A forked child takes no snapshot.
            end_by_sigterm()
        has_sigterm = True
        Path(os.environ[STORE], _RESTART_REQUEST).touch()

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if has_sigterm:
        end_by_sigterm()
