"""Times a training loop with Muon on bert-base's matrices, beside PyTorch's, on 2 CPU ranks."""

from __future__ import annotations

import sys
from pathlib import Path

from harness import iteration_command, loop_times, output_of, target, workload_path

LOOPS = {
    "halay-muon32": "hvd.optim.Muon, float32",
    "halay-muon": "hvd.optim.Muon, its default precision",
    "ddp-muon32": "DDP and torch.optim.Muon, changed to float32",
    "ddp-muon": "DDP and torch.optim.Muon, bfloat16",
}


def main() -> None:
    launcher = [Path(sys.executable).with_name("halayrun"), "-np", 2, sys.executable]
    command = iteration_command(workload_path("bert-base"), 3, *LOOPS)
    times = loop_times(output_of(*launcher, *command))
    print("| loop | an iteration |\n|---|---|")
    for loop, title in LOOPS.items():
        print(f"| {title} | {times[loop] / 1e3:.2f} s |")
    ratio = times["ddp-muon32"] / times["halay-muon32"]
    print(f"In float32, Halay is {ratio:.2f}x as fast;", target("1.8x", ratio >= 1.8))
    print(
        f"With each side's defaults, it is {times['ddp-muon'] / times['halay-muon']:.2f}x as fast"
    )


if __name__ == "__main__":
    main()
