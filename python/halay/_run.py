"""halay.run, which calls a function on every rank of a new job and returns the results.

halayrun starts the ranks, and each fetches the call and returns its outcome on a connection to the
caller. The connection is a Unix socket, or TCP if the job names hosts.
"""

from __future__ import annotations

import os
import pickle
import secrets
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import IO, Any, NamedTuple

from halay._launcher import HALAYRUN

_KEY_VARIABLE = "HALAYRUN_CALL_KEY"
_AS_HOROVOD = "halay.as_horovod"
# These keywords of horovod.run have other names as flags. Every other keyword is a flag as it is.
_FLAGS = {"np": "num_proc", "slots": "slots_per_host", "use_gloo": "gloo", "use_mpi": "mpi"}
_FLAGS |= {"cooldown_range": "blacklist_cooldown_range"}


class RankError(Exception):
    """The cause of an exception that halay.run raises again. It has the rank and its traceback."""


class _Rank(NamedTuple):
    restart: int
    number: int


class _Outcome(NamedTuple):
    trace: str | None  # None unless the function has raised an exception
    pickled: bytes  # the result or the exception


def _as_flags(keywords: Mapping[str, Any]) -> list[str]:
    flags = []
    for keyword, value in keywords.items():
        flag = "--" + _FLAGS.get(keyword, keyword).replace("_", "-")
        if value is True or (keyword == "verbose" and value):
            flags.append(flag)
        elif keyword == "env" and not isinstance(value, str):
            is_dict = isinstance(value, Mapping)
            flags += [
                f"{flag}={name}={value[name]}" if is_dict else f"{flag}={name}"
                for name in value or ()
            ]
        elif isinstance(value, (list, tuple, set)):
            flags.append(f"{flag}={','.join(map(str, value))}")
        elif value is not None and value is not False and keyword != "verbose":
            flags.append(f"{flag}={value}")
    return flags


class _Caller:
    """Serves the call to the ranks, and collects their outcomes in the order of their arrival."""

    def __init__(self, call: bytes, has_other_hosts: bool) -> None:
        self.call = call
        self.key = secrets.token_hex(16)
        self.ranks: list[_Rank] = []
        self.outcomes: dict[_Rank, _Outcome] = {}
        if has_other_hosts:
            self.listener = socket.create_server(("", 0), backlog=socket.SOMAXCONN)
            self.address = f"{socket.gethostname()}:{self.listener.getsockname()[1]}"
        else:
            self.address = f"halay-{secrets.token_hex(8)}"
            self.listener = socket.socket(socket.AF_UNIX)
            self.listener.bind(f"\0{self.address}")
            self.listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with self.listener, suppress(OSError):
            while True:
                connection = Connection(self.listener.accept()[0].detach())
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(connection, self.key.encode())
            answer_challenge(connection, self.key.encode())
            self.ranks.append(rank := connection.recv())
            connection.send((sys.path, _AS_HOROVOD in sys.modules))
            connection.send_bytes(self.call)
            self.outcomes[rank] = connection.recv()
            connection.send(None)  # the rank exits only once its outcome is here

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)

    def results(self, failure: str | None) -> list[Any]:
        """Returns what the last start of the job has given, or raises its first exception."""
        last = max((rank.restart for rank in self.ranks), default=0)
        for rank, (trace, pickled) in list(self.outcomes.items()):
            if rank.restart == last and trace is not None:
                _raise_again(rank.number, trace, pickled)
        if failure is not None:
            raise RuntimeError(failure)
        ranks = sorted(rank for rank in self.ranks if rank.restart == last)
        for rank in ranks:
            if rank not in self.outcomes:
                raise RuntimeError(f"rank {rank.number} has exited before its function returned")
        return [pickle.loads(self.outcomes[rank].pickled) for rank in ranks]


def _copy_lines(source: Iterable[str], target: IO[str], notes: list[str]) -> None:
    """A notebook shows only what goes through sys.stdout and sys.stderr."""
    for line in source:
        with suppress(OSError, ValueError):  # the job would block if its output were not read
            target.write(line)
            target.flush()
        if line.startswith("halayrun: "):
            notes.append(line.strip())


def _run_halayrun(command: list[str], key: str) -> str | None:
    """Returns None if the job succeeds, and otherwise what halayrun has said."""
    notes: list[str] = []
    with subprocess.Popen(
        [HALAYRUN, *command],
        env=os.environ | {_KEY_VARIABLE: key},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as job:
        copiers = [
            threading.Thread(target=_copy_lines, args=(job.stdout, sys.stdout, [])),
            threading.Thread(target=_copy_lines, args=(job.stderr, sys.stderr, notes)),
        ]
        for copier in copiers:
            copier.start()
        try:
            job.wait()
        finally:
            # After a KeyboardInterrupt this ends the job. Any gentler signal may be ignored.
            job.kill()
            for copier in copiers:
                copier.join()
    if job.returncode == 0:
        return None
    return "; ".join(notes[-3:]) or f"halayrun exited with status {job.returncode}"


def _raise_again(rank: int, trace: str, pickled: bytes) -> None:
    cause = RankError(f"on rank {rank}:\n{trace}")
    try:
        error = pickle.loads(pickled)
    except Exception:  # many exceptions cannot be built again from their arguments
        error = None
    # A rank's SystemExit must not end the caller.
    if not isinstance(error, Exception):
        error = RuntimeError(f"rank {rank} raised {trace.splitlines()[-1]}")
    raise error from cause


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    executable: str | None = None,
    **options: Any,
) -> list[Any]:
    """Calls func(*args, **kwargs) on `num_proc` ranks, and returns their results in rank order.

    If a rank raises an exception, the job ends and that exception is raised here. `options` are
    horovod.run's other keywords or halayrun's flags, as in hosts="a:4,b:4" or max_restarts=2.
    """
    import cloudpickle

    names_hosts = any(map(options.get, ("hosts", "hostfile", "host_discovery_script")))
    has_other_hosts = names_hosts or "SLURM_JOB_ID" in os.environ
    caller = _Caller(cloudpickle.dumps((func, args, kwargs or {})), has_other_hosts)
    flags = _as_flags({"num_proc": num_proc, **options})
    program = [executable or sys.executable, "-c", "import halay._run as r; r.run_rank()"]
    try:
        failure = _run_halayrun([*flags, "--", *program, caller.address], caller.key)
    finally:
        caller.close()
    return caller.results(failure)


def _exit_with_the_caller(connection: Connection, has_answer: threading.Event) -> None:
    """A notebook's kernel that is killed or restarted must not leave its job running."""
    try:
        connection.recv()
    except (OSError, EOFError):
        os._exit(1)
    has_answer.set()


def run_rank() -> None:
    import cloudpickle

    host, _, port = sys.argv.pop().rpartition(":")
    address = (host, int(port)) if host else f"\0{port}"
    connection = Client(address, authkey=os.environ.pop(_KEY_VARIABLE).encode())
    connection.send(_Rank(int(os.environ["HALAYRUN_RESTART_COUNT"]), int(os.environ["HALAY_RANK"])))
    (sys.path[:], is_horovod), call = connection.recv(), connection.recv_bytes()
    if is_horovod:
        import_module(_AS_HOROVOD)
    has_answer = threading.Event()
    threading.Thread(
        target=_exit_with_the_caller, args=(connection, has_answer), daemon=True
    ).start()
    trace, pickled = None, b""
    try:
        func, args, kwargs = pickle.loads(call)
        pickled = cloudpickle.dumps(func(*args, **kwargs))
    except BaseException as error:
        trace = traceback.format_exc()
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
    connection.send(_Outcome(trace, pickled))
    has_answer.wait()
    sys.exit(0 if trace is None else 1)
