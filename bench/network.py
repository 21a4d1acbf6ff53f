"""Times resnet50's training across hosts, beside DDP and beside what their link carries.

Run this script on the first host. Every host needs iperf3, and the project at the same path.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from dataclasses import dataclass
from itertools import accumulate

from harness import (
    PROGRAMS,
    Fields,
    iteration_command,
    last_fields,
    loop_times,
    output_of,
    step_command,
    target,
    workload_path,
)
from torch_common import read_shapes

WORKLOAD = workload_path("resnet50")
LENGTHS = [math.prod(shape) for shape in read_shapes(WORKLOAD)]
# The backward pass lasts this many times as long as the gradients take between two hosts.
PASS_OVER_TRANSFER = 1.285

# The server may not be listening yet at the client's first try.
IPERF = """
if [ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" = 1 ]; then exec iperf3 --server --one-off >/dev/null; fi
for try in 1 2 3 4 5; do
  sleep 1
  report=$(iperf3 --client "$1" --time 4 --omit 1 --json) && exec echo "$report"
done
exit 1
"""


@dataclass
class Job:
    hosts: list[str]
    ranks_each: int
    steps: int
    interface: str

    def output(self, *command: object) -> str:
        slots = ",".join(f"{host}:{self.ranks_each}" for host in self.hosts)
        settings = f"GLOO_SOCKET_IFNAME={self.interface}", "HALAY_LOG_LEVEL=warning"
        launcher = PROGRAMS / "halayrun", "-H", slots, "--no-tag-output"
        return output_of(*launcher, "env", *settings, *command)

    def step(self, *flags: object) -> str:
        command = step_command(PROGRAMS / "halay-bench", WORKLOAD, "adamw", self.steps)
        return self.output(*command, *flags)

    def added_ms(self, backward_ms: float, *loops: str) -> Fields:
        command = iteration_command(WORKLOAD, self.steps, "bare", *loops)
        times = loop_times(self.output(sys.executable, *command, "--backward-ms", backward_ms))
        return {loop: times[loop] - times["bare"] for loop in loops}


def hideable_ms(backward_ms: float, transfer_ms: float) -> float:
    """The most of the transfer that fits into the pass, if no gradient travels before it exists."""
    starts = [length / sum(LENGTHS) for length in accumulate([0, *reversed(LENGTHS)])]
    ends = (
        ready * backward_ms + (1 - sent) * transfer_ms for sent, ready in zip(starts, starts[1:])
    )
    return backward_ms + transfer_ms - max(ends)


def time_from_c(job: Job, two_hosts_ms: float) -> None:
    transfer_ms = two_hosts_ms * 2 * (len(job.hosts) - 1) / len(job.hosts)
    print(f"  from C, where the link needs {transfer_ms:.0f} ms")

    for activity, flags in ("sleeps", ["--backward-sleeps"]), ("computes", []):
        times = last_fields(job.step("--backward-ms", PASS_OVER_TRANSFER * two_hosts_ms, *flags))
        serial_ms, overlapped_ms = times["serial_ms"], times["overlapped_ms"]
        backward_ms = serial_ms - times["step_ms"]
        hidden = (serial_ms - overlapped_ms) / hideable_ms(backward_ms, transfer_ms)
        print(
            f"    a step of {times['step_ms']:.0f} ms and a pass that {activity} for",
            f"{backward_ms:.0f} take {overlapped_ms:.0f} overlapped, which hides {hidden:.0%};",
            target("90%", hidden >= 0.9),
        )


def compare(added: Fields, loop: str, peer: str, factor: float | None = None) -> None:
    ratio = added[peer] / added[loop]
    verdict = f"; {target(f'{factor}x', ratio >= factor)}" if factor else ""
    print(f"    {loop} adds {added[loop]:.0f} ms, {peer} {added[peer]:.0f}: {ratio:.2f}x{verdict}")


def time_from_pytorch(job: Job, backward_ms: float) -> None:
    print(f"  from PyTorch, with a backward pass of {backward_ms:.0f} ms")
    loops = "halay", "ddp", "halay-clipped", "ddp-clipped", "wrapped", "ddp-tuned"
    added = job.added_ms(backward_ms, *loops)
    compare(added, "halay", "ddp", 2)
    compare(added, "halay-clipped", "ddp-clipped", 2)
    compare(added, "wrapped", "ddp")
    compare(added, "halay", "ddp-tuned")
    print("  from PyTorch, with no pass to hide behind")
    added = job.added_ms(0, "halay", "ddp", "halay-bf16")
    compare(added, "halay", "ddp", 1 if job.ranks_each == 1 else 1.4)
    compare(added, "halay-bf16", "halay", 1.8)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench-network", description=__doc__)
    parser.add_argument("hosts", nargs="+", metavar="HOST", help="at least two")
    parser.add_argument("--steps", type=int, default=5, help="to take the median of (5)")
    parser.add_argument("--interface", default="eth0", help="the one that gloo uses (eth0)")
    arguments = parser.parse_args()
    hosts = arguments.hosts
    if len(hosts) < 2:
        parser.error("there must be at least two hosts")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    shapes = [(hosts[:2], 1), (hosts[:2], 2), *([(hosts, 1)] if len(hosts) > 2 else [])]
    jobs = [Job(some, ranks, arguments.steps, arguments.interface) for some, ranks in shapes]
    report = json.loads(jobs[0].output("sh", "-c", IPERF, "sh", hosts[1]))
    link_bps = report["end"]["sum_received"]["bits_per_second"]
    print(f"iperf3 carries {link_bps / 1e9:.3f} Gbit/s one way")
    two_hosts_ms = 1e3 * 32 * sum(LENGTHS) / link_bps
    for job in jobs:
        print(f"{len(job.hosts)} hosts with {job.ranks_each} rank(s) each")
        time_from_c(job, two_hosts_ms)
        time_from_pytorch(job, PASS_OVER_TRANSFER * two_hosts_ms)


if __name__ == "__main__":
    main()
