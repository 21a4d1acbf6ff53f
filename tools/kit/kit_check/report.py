"""The report: a summary, which is also printed as it grows, and then each check's whole output."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path

from kit_check.runner import CheckRun


class Report:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = ""
        self.check_runs: list[CheckRun] = []
        self.lock = threading.Lock()
        path.write_text("")

    def append(self, text: str) -> None:
        """Prints the text and rewrites the file, so that results survive if check is killed."""
        with self.lock:
            self.summary += text + "\n"
            logs = "".join(f"\n==== {one.title}\n{one.log}" for one in self.check_runs if one.log)
            self.path.write_text(self.summary + logs, errors="replace")
            with suppress(OSError, UnicodeError):
                print(text, flush=True)

    def record(self, check: CheckRun) -> None:
        self.check_runs.append(check)
        line = f"{check.state:7} {check.title} ({check.seconds:.0f} s)"
        self.append("\n          ".join([line, *check.notes]))

    def count(self, state: str) -> int:
        return sum(one.state == state for one in self.check_runs)
