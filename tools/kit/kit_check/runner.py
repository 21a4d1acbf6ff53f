"""Runs checks concurrently, each with a deadline, and ends every process that they start."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
# How long a process has to exit after a signal.
GRACE_SECONDS = 3
# The part of the time limit that is reserved for ending processes and writing the report.
RESERVE_SECONDS = 3 * GRACE_SECONDS
EXCERPT_LINES = 6


class FailedError(Exception):
    """A check failed, for the reason given."""


class SkippedError(Exception):
    """A check cannot run on this node, for the reason given."""


@dataclass
class CheckRun:
    """One run of a check: its deadline and folder, and then its outcome."""

    title: str
    runner: Runner
    deadline: float
    folder: Path
    state: str = "ok"
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    log: str = ""
    output: str = ""  # the output of the latest command

    def is_past_deadline(self) -> bool:
        overall = self.runner.deadline - self.runner.reserved_seconds
        return time.monotonic() >= min(self.deadline, overall)

    def run(self, command: Iterable[object], variables: Mapping[str, str] | None = None) -> str:
        """Returns stdout and stderr together, or raises FailedError."""
        argv = [str(word) for word in command]
        variables = variables or {}
        self.output = ""
        if self.is_past_deadline():
            raise FailedError("there was no time left to run it")
        # Output goes to a file, because a stray process could hold a pipe open for ever.
        with tempfile.TemporaryFile(dir=self.folder) as file:
            process = subprocess.Popen(
                argv,
                cwd=self.folder,
                env={**self.runner.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            while (status := process.poll()) is None and not self.is_past_deadline():
                time.sleep(0.02)
            end_process_group(process)
            file.seek(0)
            self.output = file.read().decode(errors="replace")
        settings = [f"{name}={value}" for name, value in variables.items()]
        self.log += f"$ {shlex.join(settings + argv)}\n{self.output}\n"
        if status is None:
            raise FailedError("it had not finished in time, and was ended")
        if status != 0:
            raise FailedError(f"it ended with status {status}")
        return self.output


def error_excerpt(output: str) -> list[str]:
    """Returns the first lines that look like errors, or else the last lines."""
    lines = [line[:300] for line in output.splitlines() if line.strip()]
    pattern = r"^(halay\S*:|double:|expected |E  |FAILED )|[eE]rror\b|ERROR|failed"
    error_lines = list(dict.fromkeys(line for line in lines if re.search(pattern, line)))
    return error_lines[:EXCERPT_LINES] or lines[-EXCERPT_LINES:]


def end_process_group(process: subprocess.Popen[bytes]) -> None:
    # After SIGINT, halayrun ends its ranks on every host and removes their shared memory.
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


Check = tuple[str, Callable[[CheckRun], None]]


class Runner:
    def __init__(self, seconds: float, folder: Path, record: Callable[[CheckRun], None]) -> None:
        self.deadline = time.monotonic() + seconds - RESERVE_SECONDS
        # A check gets only part of the time limit, so one that hangs leaves time for the others.
        self.seconds_per_check = 0.4 * (seconds - RESERVE_SECONDS)
        self.reserved_seconds = 0.0  # seconds before the deadline that later checks need
        self.is_interrupted = False
        self.folder = folder
        self.record = record
        self.environment = dict(os.environ)
        # Orphans become this process's children, so close() finds them all.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self.stop)

    def stop(self, *_: object) -> None:
        # The flag is set first, because a check reads it once the deadline has ended the check.
        self.is_interrupted = True
        self.deadline = 0

    def run_check(self, definition: Check) -> CheckRun:
        title, function = definition
        started = time.monotonic()
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        check = CheckRun(title, self, started + self.seconds_per_check, folder)
        try:
            function(check)
        except SkippedError as reason:
            check.state, check.notes = "skipped", [str(reason)]
        except Exception as error:  # Any error fails only this check.
            reason_text = str(error) if isinstance(error, FailedError) else repr(error)
            check.state = "FAILED"
            check.notes += [reason_text, *error_excerpt(check.output)]
        if self.is_interrupted and check.state == "FAILED":
            check.state, check.notes = "skipped", ["the check was interrupted"]
        check.seconds = time.monotonic() - started
        self.record(check)
        return check

    def run_checks(self, checks: Iterable[Check], concurrency: int) -> None:
        with ThreadPoolExecutor(concurrency) as pool:
            futures = [pool.submit(self.run_check, check) for check in checks]
            # Python runs signal handlers in the main thread, which a signal does not always wake.
            while wait(futures, timeout=0.1).not_done:
                pass
            for future in futures:
                future.result()

    def close(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while (left := children()) and time.monotonic() < deadline:
            for child in left:
                with suppress(ProcessLookupError, ChildProcessError):
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, os.WNOHANG)
            time.sleep(0.02)
