"""The report: a summary, which is also printed as it grows, and then each check's whole output."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path

from kit_check.runner import Attempt


class Report:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = ""
        self.attempts: list[Attempt] = []
        self.lock = threading.Lock()
        path.write_text("")

    def say(self, text: str) -> None:
        """Rewrites the file too, so that a check that is killed leaves what it had found."""
        with self.lock:
            self.summary += text + "\n"
            logs = "".join(f"\n==== {one.title}\n{one.log}" for one in self.attempts if one.log)
            self.path.write_text(self.summary + logs, errors="replace")
            with suppress(OSError, UnicodeError):
                print(text, flush=True)

    def record(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        line = f"{attempt.state:7} {attempt.title} ({attempt.seconds:.0f} s)"
        self.say("\n          ".join([line, *attempt.notes]))

    def count(self, state: str) -> int:
        return sum(one.state == state for one in self.attempts)
