"""Times Halay's step and hvd.init() under each launcher, on 2 CPU ranks."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from harness import HERE, Fields, medians, run, target, workload_path

BIN = Path(sys.executable).parent
STEPS = {"bert-base": 20, "resnet50": 60, "many-small": 400}
STEPS_ACROSS_HOSTS = {"resnet50": 6, "many-small": 100}


def launchers(hosts: list[str] | None) -> dict[str, list[object]]:
    """With hosts, each has one rank, and halayrun starts a torchrun on each."""
    placement = ["-H", ",".join(f"{host}:1" for host in hosts)] if hosts else ["-np", "2"]
    halayrun: list[object] = [BIN / "halayrun", "--no-tag-output", *placement]
    (own_mpirun,) = BIN.parent.glob("lib/*/site-packages/halay/lib/mpich/bin/mpiexec.hydra")
    torchrun: list[object] = [BIN / "torchrun", "--standalone", "--nproc-per-node=2"]
    if hosts:
        torchrun = [*halayrun, BIN / "torchrun", "--nnodes=2", "--rdzv-backend=c10d"]
        torchrun.append(f"--rdzv-endpoint={hosts[0]}")
    return {
        # Open MPI would bind the ranks of hosts that share a machine to the same core.
        "mpirun": ["mpirun", *placement, *(["--bind-to", "none"] if hosts else [])],
        "halayrun": halayrun,
        "halayrun with no MPI installed": [*halayrun, "--mpirun", own_mpirun],
        "torchrun": [*torchrun, "--no-python"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs to take the median of (5)")
    parser.add_argument("--hosts", nargs=2, help="this host and another, for a rank on each")
    arguments = parser.parse_args()
    commands = launchers(arguments.hosts)
    os.environ["OMP_NUM_THREADS"] = "1"
    for workload, steps in (STEPS_ACROSS_HOSTS if arguments.hosts else STEPS).items():
        rank = [sys.executable, HERE / "python_rank.py", "halay", "step", workload_path(workload)]
        runs: dict[str, list[Fields]] = {name: [] for name in commands}
        # The launchers take turns, so that a drift in the machine's speed affects all alike.
        for _ in range(max(arguments.rounds, 1)):
            for name, launcher in commands.items():
                runs[name].append(run(*launcher, *rank, steps))
        baseline = medians(runs["mpirun"])["ms"]
        for name, fields in runs.items():
            step, init = medians(fields)["ms"], medians(fields)["init_ms"]
            times = [one["ms"] for one in fields]
            print(
                f"{workload} under {name}: a step takes {step:.2f} ms",
                f"({min(times):.2f} to {max(times):.2f}), or {step / baseline:.2f}x mpirun's;",
                target("1.05x", step <= 1.05 * baseline) + f"; init takes {init:.0f} ms;",
                target("1 s", init < 1000),
            )


if __name__ == "__main__":
    main()
