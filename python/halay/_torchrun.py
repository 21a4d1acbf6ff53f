"""Notices a rank that has exited with 0, which torchrun takes for a success."""

import os
from pathlib import Path


def exited_ranks() -> set[int]:
    """Returns ranks of this host that are gone. Call it only once torchrun has started them all."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return set()
    parent = Path(f"/proc/{os.getppid()}")
    try:
        # A parent that has this variable is a rank's wrapper script, and not torchrun.
        if b"TORCHELASTIC_RUN_ID=" in (parent / "environ").read_bytes():
            return set()
        pids = " ".join(file.read_text() for file in parent.glob("task/*/children")).split()
        variables = b"\0".join(Path(f"/proc/{pid}/environ").read_bytes() for pid in pids)
    except OSError:
        return set()
    count = int(os.environ["LOCAL_WORLD_SIZE"])
    if not 0 < len(pids) < count:
        return set()
    first = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
    living = set(variables.split(b"\0"))
    return {rank for rank in range(first, first + count) if b"RANK=%d" % rank not in living}
