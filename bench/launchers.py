"""Times Halay's step and hvd.init() under each launcher, on 2 CPU ranks of this host."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from harness import HERE, Fields, medians, run, target, workload_path

BIN = Path(sys.executable).parent
STEPS = {"bert-base": 20, "resnet50": 60, "many-small": 400}


def launchers() -> dict[str, list[object]]:
    halayrun: list[object] = [BIN / "halayrun", "--no-tag-output", "-np", 2]
    (own_mpirun,) = BIN.parent.glob("lib/*/site-packages/halay/lib/mpich/bin/mpiexec.hydra")
    return {
        "mpirun": ["mpirun", "-np", 2],
        "halayrun": halayrun,
        "halayrun with no MPI installed": [*halayrun, "--mpirun", own_mpirun],
        "torchrun": [BIN / "torchrun", "--standalone", "--nproc-per-node", 2, "--no-python"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs to take the median of (5)")
    rounds = max(parser.parse_args().rounds, 1)
    os.environ["OMP_NUM_THREADS"] = "1"
    for workload, steps in STEPS.items():
        rank = [sys.executable, HERE / "python_rank.py", "halay", "step", workload_path(workload)]
        runs: dict[str, list[Fields]] = {name: [] for name in launchers()}
        # The launchers take turns, so that a drift in the machine's speed affects all alike.
        for _ in range(rounds):
            for name, launcher in launchers().items():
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
