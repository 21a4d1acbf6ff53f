"""PyTorch's fused AdamW on one GPU, timed as halay-bench times its step. compare.py starts this."""

import argparse
import statistics
import time
from pathlib import Path

import torch
from pytorch_step import WARM_UP_STEPS, make_optimizer, make_params, read_shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        return
    params, flat = make_params(read_shapes(arguments.workload), "cuda")
    fresh = flat.clone()
    optimizer = make_optimizer("adamw", params)
    times = []
    for _ in range(WARM_UP_STEPS + arguments.steps):
        flat.copy_(fresh)
        torch.cuda.synchronize()
        start = time.perf_counter()
        optimizer.step()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    print(f"pytorch_ms={statistics.median(times[WARM_UP_STEPS:]):.4f}")


if __name__ == "__main__":
    main()
