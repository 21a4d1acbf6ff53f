"""One rank of PyTorch's step: a gloo allreduce of one flat buffer, then fused AdamW or timm's Lamb.

compare.py starts this under mpirun. It does the arithmetic that halay-bench does, so Lamb does not
clip, and it is timed the same way.
"""

import argparse
import math
import os
import statistics
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

WARM_UP_STEPS = 2


def make_optimizer(
    name: str, params: list[torch.Tensor], is_sharded: bool = False
) -> torch.optim.Optimizer:
    optimizer_class: type[torch.optim.Optimizer] = torch.optim.AdamW
    options: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
    if name == "lamb":
        optimizer_class = import_module("timm.optim").Lamb
    options |= {"fused": True} if name == "adamw" else {"max_grad_norm": None}
    if not is_sharded:
        return optimizer_class(params, **options)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(
        params, optimizer_class, parameters_as_bucket_view=True, **options
    )


def read_shapes(workload: Path) -> list[list[int]]:
    lines = workload.read_text().splitlines()
    return [[int(extent) for extent in line.split("\t")[1].split("x")] for line in lines]


def make_params(shapes: list[list[int]]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Also returns the one flat buffer that holds their gradients."""
    lengths = [math.prod(shape) for shape in shapes]
    flat = torch.rand(sum(lengths)).sub_(0.5).mul_(0.25)
    params = []
    for shape, grad in zip(shapes, flat.split(lengths), strict=True):
        params.append(grad.view(shape).clone().requires_grad_())
        params[-1].grad = grad.view(shape)
    return params, flat


def time_steps(
    shapes: list[list[int]], optimizer_name: str, steps: int, is_sharded: bool
) -> list[float]:
    params, flat = make_params(shapes)
    fresh = flat.clone()
    optimizer = make_optimizer(optimizer_name, params, is_sharded)

    times = []
    for _ in range(WARM_UP_STEPS + steps):
        flat.copy_(fresh)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(flat)
        flat.div_(dist.get_world_size())
        optimizer.step()
        milliseconds = torch.tensor(1e3 * (time.perf_counter() - start))
        dist.all_reduce(milliseconds, dist.ReduceOp.MAX)
        times.append(milliseconds.item())
    return times[WARM_UP_STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("optimizer", choices=["adamw", "lamb"])
    parser.add_argument("steps", type=int)
    parser.add_argument("store_file", type=Path)
    parser.add_argument("--interface", default="lo")
    parser.add_argument("--zero", action="store_true", help="use ZeroRedundancyOptimizer")
    arguments = parser.parse_args()
    shapes = read_shapes(arguments.workload)

    os.environ["GLOO_SOCKET_IFNAME"] = arguments.interface
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    dist.init_process_group(
        "gloo",
        init_method=arguments.store_file.as_uri(),
        rank=int(os.environ["OMPI_COMM_WORLD_RANK"]),
        world_size=int(os.environ["OMPI_COMM_WORLD_SIZE"]),
    )
    times = time_steps(shapes, arguments.optimizer, arguments.steps, arguments.zero)
    if dist.get_rank() == 0:
        print(f"{'zero' if arguments.zero else 'pytorch'}_ms={statistics.median(times):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
