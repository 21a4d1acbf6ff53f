"""Times a step across two hosts, beside what their link carries and beside MPI and PyTorch's gloo.

Run this script on the first host. Both hosts need iperf3, and the project at the same path.
"""

import argparse
import json
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from harness import HERE, PROGRAMS, last_fields, output_of, step_command, target, workload_path

WORKLOAD = workload_path("resnet50")

# The server may not be listening yet at the client's first try.
IPERF = """
if [ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" = 1 ]; then exec iperf3 --server --one-off >/dev/null; fi
for try in 1 2 3 4 5; do
  sleep 1
  report=$(iperf3 --client "$1" --time 4 --omit 1 --json) && exec echo "$report"
done
exit 1
"""


def run_on_hosts(hosts: list[str], ranks_each: int, *command: object) -> str:
    slots = ",".join(f"{host}:{ranks_each}" for host in hosts)
    return output_of(PROGRAMS / "halayrun", "-H", slots, "--no-tag-output", *command)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench-network", description=__doc__)
    parser.add_argument("hosts", nargs=2, metavar="HOST")
    parser.add_argument("--ranks", type=int, default=1, help="on each host (1)")
    parser.add_argument("--steps", type=int, default=5, help="to take the median of (5)")
    parser.add_argument("--interface", default="eth0", help="the one that gloo uses (eth0)")
    arguments = parser.parse_args()
    hosts, ranks = arguments.hosts, arguments.ranks

    def bench(*flags: object) -> str:
        command = step_command(PROGRAMS / "halay-bench", WORKLOAD, "adamw", arguments.steps)
        return run_on_hosts(hosts, ranks, *command, *flags)

    report = json.loads(run_on_hosts(hosts, 1, "sh", "-c", IPERF, "sh", hosts[1]))
    link_bps = report["end"]["sum_received"]["bits_per_second"]
    output = bench()
    times = last_fields(output)
    step_ms = times["step_ms"]
    bits = 32 * int(re.findall(r"(\d+) parameter", output)[0])
    share = bits / (step_ms / 1e3) / link_bps
    print(f"iperf3 carries {link_bps / 1e9:.3f} Gbit/s one way")
    print(f"the step takes {step_ms:.0f} ms, at {share:.0%} of that;", target("90%", share >= 0.9))
    peers = {"MPI_Allreduce and an update": times["plain_ms"]}
    if find_spec("torch"):
        with tempfile.TemporaryDirectory(dir=PROGRAMS) as folder:
            script = [sys.executable, HERE / "pytorch_step.py", WORKLOAD, "adamw", arguments.steps]
            store = [Path(folder) / "store", "--interface", arguments.interface]
            output = run_on_hosts(hosts, ranks, *script, *store)
        peers["PyTorch"] = last_fields(output)["pytorch_ms"]
    else:
        print(f"To add PyTorch: {sys.executable} -m pip install torch")
    for name, time in peers.items():
        print(f"{name} takes {time:.0f} ms;", target("ahead of it", time > step_ms))

    times = last_fields(bench("--precision", "bf16", "--compression", "bf16"))
    bf16_ms, ratio = times["step_ms"], times["step_ms"] / times["fp32_ms"]
    print(f"bfloat16 takes {bf16_ms:.0f} ms, or {ratio:.0%};", target("55%", ratio <= 0.55))

    # Only the gradients can travel during the backward pass, and they are half of the traffic.
    times = last_fields(bench("--backward-ms", step_ms / 2))
    step_ms, serial_ms, overlapped_ms = times["step_ms"], times["serial_ms"], times["overlapped_ms"]
    backward_ms = serial_ms - step_ms
    hidden = (serial_ms - overlapped_ms) / min(backward_ms, step_ms / 2)
    print(
        f"a backward pass of {backward_ms:.0f} ms and the step take {serial_ms:.0f} ms, or",
        f"{overlapped_ms:.0f} overlapped, which hides {hidden:.0%};",
        target("80%", hidden >= 0.8),
    )


if __name__ == "__main__":
    main()
