"""Times how long training waits for a save, beside torch.save and async_save, on 2 CPU ranks."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from harness import HERE, Fields, medians, run, target, workload_path

WAYS = {
    "halay": "hvd.Checkpoints",
    "torch-save": "state_dict() and torch.save",
    "halay-wrapped": "hvd.Checkpoints, DistributedOptimizer",
    "ddp-torch-save": "DDP, state_dict() and torch.save",
    "async-save": "DDP, async_save",
    "async-save-cached": "DDP, async_save that keeps its staging memory",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of (3)")
    parser.add_argument("--folder", default=HERE.parent / "build", help="on the disk to write to")
    arguments = parser.parse_args()
    torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node=2"]
    runs: dict[str, list[Fields]] = {way: [] for way in WAYS}
    for _ in range(max(arguments.rounds, 1)):
        for way in WAYS:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                rank = [HERE / "checkpoint_rank.py", way, workload_path("bert-base"), folder]
                runs[way].append(run(*torchrun, *rank))
    results = {way: medians(fields) for way, fields in runs.items()}
    print("| way | training waits | on disk after | a rank's extra memory |\n|---|---|---|---|")
    for way, one in results.items():
        row = "| {} | {wait_ms:.0f} ms | {done_ms:.0f} ms | {extra_mib:.0f} MiB |"
        print(row.format(WAYS[way], **one))
    wait = {way: one["wait_ms"] for way, one in results.items()}
    ratio = wait["torch-save"] / wait["halay"]
    print(f"state_dict() and torch.save wait {ratio:.1f}x as long;", target("5x", ratio >= 5))
    ratio = min(wait["async-save"], wait["async-save-cached"]) / wait["halay"]
    print(f"the faster async_save waits {ratio:.1f}x as long;", target("1x", ratio > 1))


if __name__ == "__main__":
    main()
