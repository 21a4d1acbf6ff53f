"""Shows how a step's time and memory grow with the number of tensors and of parameters."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import PROGRAMS, last_fields, step_command

# Each model is a number of tensors, and of millions of parameters.
MODELS = [(200, 50), (2_000, 50), (20_000, 50), (200, 150), (200, 500)]


def measure(tensors: int, millions: int, optimizer: str) -> tuple[float, float, float]:
    """Returns the step's milliseconds, the run's seconds, and a rank's peak resident bytes."""
    with tempfile.NamedTemporaryFile("w") as shapes:
        shapes.writelines(f"t{i}\t{millions * 10**6 // tensors}\n" for i in range(tensors))
        shapes.flush()
        step = step_command(PROGRAMS / "halay-bench", Path(shapes.name), optimizer, 10)
        command = ["mpirun", "-np", "2", *map(str, step), "--no-baselines"]
        start = time.monotonic()
        job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        output = job.stdout.read() if job.stdout else ""
        _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        sys.exit(f"this failed: {' '.join(command)}")
    return last_fields(output)["step_ms"], time.monotonic() - start, 1024 * usage.ru_maxrss


def main() -> None:
    print("| tensors | million parameters | AdamW, ns | LAMB, ns | run, ns | bytes |")
    print(f"|{'---|' * 6}")
    for tensors, millions in MODELS:
        (adamw, seconds, peak), (lamb, _, _) = (
            measure(tensors, millions, name) for name in ("adamw", "lamb")
        )
        steps = f"{adamw / millions:.2f} | {lamb / millions:.2f}"
        whole = f"{1e3 * seconds / millions:.0f} | {peak / millions / 1e6:.1f}"
        print(f"| {tensors:,} | {millions} | {steps} | {whole} |", flush=True)


if __name__ == "__main__":
    main()
