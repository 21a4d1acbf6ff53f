"""Hosts made of namespaces on one machine, named host0, host1 and so on.

Each has its own name, /dev/shm and eth0, on a switch that is joined to no other network. Files are
shared. The namespaces are unnamed, and vanish with the process that made them.

Run by hand, this runs a command on host0, then prints the bytes that crossed each host's link:

    virtual_hosts.py --rate 1gbit build/bin/halayrun -H host0:2,host1:2 build/bin/halay-train
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from host_init import processes_on_host

HERE = Path(__file__).resolve().parent
PYTHON = [sys.executable, "-B", "-S"]
TOOLS_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
REMOTE_SHELL = [*PYTHON, str(HERE / "remote_shell.py")]
# With these variables, halayrun and plain mpirun both reach the other hosts.
ENVIRONMENT = {
    "HALAYRUN_REMOTE_SHELL": shlex.join(REMOTE_SHELL),
    "OMPI_MCA_plm_rsh_agent": " ".join(REMOTE_SHELL),
    "PRTE_MCA_plm_ssh_agent": " ".join(REMOTE_SHELL),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # UCX would otherwise see that the hosts share a kernel, and bypass the network.
    "UCX_TLS": "tcp,self",
    # The hosts share cores, which MPI cannot know.
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


class UnavailableError(Exception):
    """This machine or this user cannot make the hosts."""


class Traffic(NamedTuple):
    received: int
    sent: int


def address_of(index: int) -> str:
    return f"192.0.2.{index + 1}"  # a range that is reserved for documentation


class VirtualHosts:
    """A context manager. `rate` is as for tc; `own_cores` shares the cores out among the hosts."""

    def __init__(self, count: int, rate: str | None = None, own_cores: bool = False) -> None:
        self.names = [f"host{index}" for index in range(count)]
        self._rate = rate
        self._own_cores = own_cores
        self._inits: dict[str, subprocess.Popen[str]] = {}
        self._stack = ExitStack()
        # A user other than root becomes root of one user namespace, which holds all the others.
        self._needs_user_namespace = os.geteuid() != 0

    def __enter__(self) -> "VirtualHosts":
        tools = {
            "unshare": "util-linux",
            "nsenter": "util-linux",
            "ip": "iproute2",
            "tc": "iproute2",
        }
        for tool, package in tools.items():
            if not shutil.which(tool, path=TOOLS_PATH):
                raise UnavailableError(f"{tool} is not installed; it is in {package}")
        with self._stack:
            self._make_switch()
            for index in range(len(self.names)):
                self._make_host(index)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def command(self, host: str, argv: Sequence[object], folder: Path | None = None) -> list[str]:
        """Returns a command that runs `argv` on the host, even if the host's link is cut."""
        settings = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
        place = ["env", "-C", str(folder or Path.cwd()), *settings]
        entry = self._enter(host, "--net", "--uts", "--mount")
        return [*self._pin(host), *entry, *place, *map(str, argv)]

    def limit_rate(self, host: str, rate: str) -> None:
        shape = f"root tbf rate {rate} burst 256kb latency 20ms"
        self._configure(host, f"tc qdisc replace dev eth0 {shape}")
        self._configure("switch", f"tc qdisc replace dev {host} {shape}")

    def cut_link(self, host: str) -> None:
        """Packets vanish at the switch, and neither side is told."""
        self._configure("switch", f"ip link set {host} nomaster")

    def restore_link(self, host: str) -> None:
        self._configure("switch", f"ip link set {host} master switch")

    def kill(self, host: str) -> None:
        """As in a power cut, no connection is closed first."""
        self.cut_link(host)
        self._inits.pop(host).communicate()

    def traffic(self, host: str) -> Traffic:
        """The bytes through the host's eth0 so far."""
        table = Path(f"/proc/{self._inits[host].pid}/net/dev").read_text()
        counts = table.split("eth0:")[1].split()
        return Traffic(received=int(counts[0]), sent=int(counts[8]))

    def processes(self, host: str) -> list[int]:
        return processes_on_host(self._inits[host].pid)

    def shared_memory(self, host: str) -> list[Path]:
        return list(Path(f"/proc/{self._inits[host].pid}/root/dev/shm").iterdir())

    def _enter(self, name: str, *namespaces: str) -> list[str]:
        user = ["--user", "--preserve-credentials"] if self._needs_user_namespace else []
        argv = [*user, *namespaces]
        return ["nsenter", "--target", str(self._inits[name].pid), *argv] if argv else []

    def _pin(self, host: str) -> list[str]:
        if not self._own_cores:
            return []
        cores = sorted(os.sched_getaffinity(0))
        each = max(len(cores) // len(self.names), 1)
        first = self.names.index(host) * each % len(cores)
        return ["taskset", "--cpu-list", ",".join(map(str, cores[first : first + each]))]

    def _configure(self, name: str, line: str) -> None:
        finished = subprocess.run(
            [*self._enter(name, "--net"), *line.split()],
            env=os.environ | {"PATH": TOOLS_PATH},
            capture_output=True,
            text=True,
            check=False,
        )
        if finished.returncode != 0:
            raise UnavailableError(f"{line}: {finished.stderr.strip()}")

    def _start(self, name: str, command: list[str]) -> None:
        # Ctrl-C does not reach a new session, so the process survives to clean up.
        pipe = subprocess.PIPE
        init = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        )
        self._inits[name] = self._stack.enter_context(init)
        assert init.stdout
        if init.stdout.readline() != "ready\n":
            reason = init.communicate()[1].strip().rpartition("\n")[2]
            raise UnavailableError(f"cannot make namespaces: {reason}")

    def _make_switch(self) -> None:
        user = ["--user", "--map-root-user"] if self._needs_user_namespace else []
        self._start("switch", ["unshare", *user, "--net", "sh", "-c", "echo ready; exec cat"])
        self._configure("switch", "ip link add name switch up type bridge")

    def _make_host(self, index: int) -> None:
        name = self.names[index]
        table = "".join(f"{address_of(i)} {other}\n" for i, other in enumerate(self.names))
        init = [*PYTHON, str(HERE / "host_init.py"), name, f"127.0.0.1 localhost\n{table}"]
        unshare = [*self._enter("switch"), "unshare", "--net", "--uts", "--mount"]
        self._start(name, [*self._pin(name), *unshare, *init])
        peer = f"peer name eth0 netns {self._inits[name].pid}"
        self._configure("switch", f"ip link add name {name} up master switch type veth {peer}")
        self._configure(name, f"ip address add {address_of(index)}/24 dev eth0")
        self._configure(name, "ip link set eth0 up")
        self._configure(name, "ip link set lo up")
        if self._rate:
            self.limit_rate(name, self._rate)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hosts", type=int, default=2, choices=range(1, 65), metavar="COUNT")
    parser.add_argument("--rate", help="of each link, each way, such as 1gbit")
    parser.add_argument("--own-cores", action="store_true", help="share the cores out")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("there is no command to run")
    with VirtualHosts(args.hosts, args.rate, args.own_cores) as hosts:
        status = subprocess.run(hosts.command("host0", args.command), check=False).returncode
        for name in hosts.names:
            received, sent = hosts.traffic(name)
            print(f"{name} received_bytes={received} sent_bytes={sent}", file=sys.stderr)
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UnavailableError as error:
        sys.exit(f"virtual_hosts.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
