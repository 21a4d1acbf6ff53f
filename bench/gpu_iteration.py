"""Times an ordinary training loop, with Halay's AdamW and with DDP and fused AdamW.

Start this script with halayrun, in a folder that all ranks can write. The model computes nothing
but a gradient for each tensor, so that the cost of the optimizer and the averaging stands out. Each
line of output is MODEL/PRECISION/LOOP=MILLISECONDS. LOOP is `halay`, `ddp`, or `bare` for a loop
with no optimizer. With bfloat16 weights only Halay keeps float32 master weights and moments.
"""

from __future__ import annotations

import gc
import uuid
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_gpu_step import DTYPES, make_parser
from torch_common import median_ms, read_shapes

import halay.torch as hvd


class MakeGradient(torch.autograd.Function):
    """Autograd gets the gradients one at a time, last tensor first, as from a real model."""

    @staticmethod
    def forward(context: Any, activation: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(weight)
        return activation.clone()

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return grads[0], torch.full_like(context.saved_tensors[0], 0.001)


class Chain(torch.nn.Module):
    def __init__(self, shapes: list[list[int]], dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape in shapes
        )
        # Iterating over a ParameterList is slow, so the forward pass uses a plain list.
        self.in_order = list(self.weights)

    def forward(self, activation: torch.Tensor) -> torch.Tensor:
        for weight in self.in_order:
            activation = MakeGradient.apply(activation, weight)
        return activation


def make_loop(name: str, chain: Chain, device: str) -> Callable[[], None]:
    model: torch.nn.Module = chain
    optimizer: torch.optim.Optimizer | None = None
    if name == "halay":
        optimizer = hvd.optim.AdamW(chain.in_order)
    if name == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(chain, gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(chain.in_order, fused=True)
    sample = torch.zeros((), device=device)

    def iterate() -> None:
        if optimizer is None:
            for weight in chain.in_order:
                weight.grad = None
            model(sample).backward()
            return
        optimizer.zero_grad()
        model(sample).backward()
        optimizer.step()

    return iterate


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    device = arguments.device
    hvd.init(device=device)
    if device == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    store = Path(hvd.broadcast_object(f"ddp-{uuid.uuid4()}")).resolve()
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=hvd.rank(),
        world_size=hvd.size(),
    )
    for workload, precision, name in product(
        arguments.workloads, arguments.precision or DTYPES, ["bare", "halay", "ddp"]
    ):
        loop = make_loop(name, Chain(read_shapes(workload), DTYPES[precision], device), device)
        milliseconds = median_ms(loop, arguments.steps, device, hvd.barrier)
        if hvd.rank() == 0:
            print(f"{workload.stem}/{precision}/{name}={milliseconds:.4f}", flush=True)
        # Garbage is collected now, so that the collection does not fall into the next timing.
        del loop
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
