"""Times a step across two hosts, beside what their link carries and beside MPI and PyTorch's gloo.

Run it on the first host. Both need iperf3, and this folder at the same path.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from compare import HERE, target_status

PROGRAMS = HERE.parent / "build/bin"
WORKLOAD = HERE / "workloads/resnet50.tsv"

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
    argv = [PROGRAMS / "halayrun", "-H", slots, "--no-tag-output", *command]
    finished = subprocess.run(
        list(map(str, argv)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if finished.returncode != 0:
        sys.exit(f"{command[0]} failed")
    return finished.stdout


def milliseconds(output: str) -> dict[str, float]:
    return {name: float(value) for name, value in re.findall(r"(\w+)_ms=(\S+)", output)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench-network", description=__doc__)
    parser.add_argument("hosts", nargs=2, metavar="HOST")
    parser.add_argument("--ranks", type=int, default=1, help="on each host (1)")
    parser.add_argument("--steps", type=int, default=5, help="to take the median of (5)")
    parser.add_argument("--interface", default="eth0", help="the one that gloo uses (eth0)")
    arguments = parser.parse_args()
    hosts, ranks = arguments.hosts, arguments.ranks

    def bench(*flags: object) -> tuple[str, dict[str, float]]:
        step = [PROGRAMS / "halay-bench", "step", "--workload", WORKLOAD]
        output = run_on_hosts(hosts, ranks, *step, "--steps", arguments.steps, *flags)
        return output, milliseconds(output)

    report = json.loads(run_on_hosts(hosts, 1, "sh", "-c", IPERF, "sh", hosts[1]))
    link = report["end"]["sum_received"]["bits_per_second"]
    output, plain = bench()
    bits = 32 * int(re.findall(r"(\d+) parameter", output)[0])
    share = bits / (plain["step"] / 1e3) / link
    print(f"iperf3 carries {link / 1e9:.3f} Gbit/s one way")
    print(
        f"the step takes {plain['step']:.0f} ms, at {share:.0%} of that;",
        target_status("90%", share >= 0.9),
    )
    peers = {"MPI_Allreduce and an update": plain["plain"]}
    if find_spec("torch"):
        with tempfile.TemporaryDirectory(dir=PROGRAMS) as folder:
            script = [sys.executable, HERE / "pytorch_step.py", WORKLOAD, "adamw", arguments.steps]
            store = [Path(folder) / "store", "--interface", arguments.interface]
            peers["PyTorch"] = milliseconds(run_on_hosts(hosts, ranks, *script, *store))["pytorch"]
    else:
        print(f"To add PyTorch: {sys.executable} -m pip install torch")
    for name, time in peers.items():
        print(f"{name} takes {time:.0f} ms;", target_status("ahead of it", time > plain["step"]))

    _, bf16 = bench("--precision", "bf16", "--compression", "bf16")
    ratio = bf16["step"] / bf16["fp32"]
    print(
        f"bfloat16 takes {bf16['step']:.0f} ms, or {ratio:.0%};",
        target_status("55%", ratio <= 0.55),
    )

    # Only the gradients can travel early, and they are half of the traffic.
    _, times = bench("--backward-ms", plain["step"] / 2)
    backward = times["serial"] - times["step"]
    hidden = (times["serial"] - times["overlapped"]) / min(backward, times["step"] / 2)
    print(
        f"a backward pass of {backward:.0f} ms and the step take {times['serial']:.0f} ms, or",
        f"{times['overlapped']:.0f} overlapped, which hides {hidden:.0%};",
        target_status("80%", hidden >= 0.8),
    )


if __name__ == "__main__":
    main()
