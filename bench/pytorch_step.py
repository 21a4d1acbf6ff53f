"""One rank of PyTorch's step: a gloo allreduce of one flat buffer, then fused AdamW or timm's Lamb.

compare.py starts this script under mpirun. As in halay-bench, the gradients are rewritten
before each step, untimed, and a step lasts until the slowest rank is done.
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch_common import make_optimizer, median_ms, read_shapes


def make_params(shapes: list[list[int]]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Returns the parameters, and the one flat buffer that holds their gradients."""
    lengths = [math.prod(shape) for shape in shapes]
    flat = torch.rand(sum(lengths)).sub_(0.5).mul_(0.25)
    params = []
    for shape, grad in zip(shapes, flat.split(lengths)):
        params.append(grad.view(shape).clone().requires_grad_())
        params[-1].grad = grad.view(shape)
    return params, flat


def max_over_ranks(value: float) -> float:
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def time_step(shapes: list[list[int]], optimizer_name: str, steps: int, is_sharded: bool) -> float:
    params, flat = make_params(shapes)
    original = flat.clone()
    optimizer = make_optimizer(optimizer_name, params, is_sharded)

    def prepare() -> None:
        flat.copy_(original)
        dist.barrier()

    def step() -> None:
        dist.all_reduce(flat)
        flat.div_(dist.get_world_size())
        optimizer.step()

    return median_ms(step, steps, "cpu", prepare, max_over_ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("optimizer", choices=["adamw", "lamb"])
    parser.add_argument("steps", type=int)
    parser.add_argument("store_file", type=Path)
    parser.add_argument("--zero", action="store_true", help="use ZeroRedundancyOptimizer")
    arguments = parser.parse_args()
    shapes = read_shapes(arguments.workload)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    dist.init_process_group(
        "gloo",
        init_method=arguments.store_file.as_uri(),
        rank=int(os.environ["OMPI_COMM_WORLD_RANK"]),
        world_size=int(os.environ["OMPI_COMM_WORLD_SIZE"]),
    )
    milliseconds = time_step(shapes, arguments.optimizer, arguments.steps, arguments.zero)
    if dist.get_rank() == 0:
        print(f"{'zero' if arguments.zero else 'pytorch'}_ms={milliseconds:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
