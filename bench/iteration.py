"""Times an ordinary training loop, with Halay's AdamW and with DDP and fused AdamW.

Start this script with halayrun, in a folder that all ranks can write. The model computes nothing
but a gradient for each tensor, so that the cost of the optimizer and the averaging stands out. Each
line of output is MODEL/PRECISION/LOOP=MILLISECONDS, and the last gives rank 0's peak memory. With
bfloat16 weights only Halay keeps float32 master weights and moments.
"""

from __future__ import annotations

import ctypes
import gc
import math
import resource
import statistics
import time
import uuid
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from pytorch_gpu_step import DTYPES, make_parser
from torch_common import median_ms, read_shapes

import halay.torch as hvd

# `bare` has no optimizer, and `wrapped` is DistributedOptimizer around PyTorch's fused AdamW.
# `halay-bf16` compresses its gradients, and `ddp-tuned` has smaller buckets than DDP's default.
# `averaging` is DDP with no optimizer, and `averaging-halay` is the same on the halay back end.
# The `muon` loops train only the matrices, with Muon; `muon32` makes its iteration float32.
LOOPS = [
    "bare",
    "halay",
    "ddp",
    "wrapped",
    "halay-clipped",
    "ddp-clipped",
    "halay-bf16",
    "ddp-tuned",
    "averaging",
    "averaging-halay",
    "halay-muon",
    "halay-muon32",
    "ddp-muon",
    "ddp-muon32",
]
TUNED_BUCKET_MIB = 2
STEPS_A_TURN = 3
# These are mallopt's parameters.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class MakeGradient(torch.autograd.Function):
    """Autograd gets the gradients one at a time, last tensor first, as from a real model."""

    @staticmethod
    def forward(
        context: Any, activation: torch.Tensor, weight: torch.Tensor, pace: float
    ) -> torch.Tensor:
        context.save_for_backward(weight)
        context.pace = pace
        return activation.clone()

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        (weight,) = context.saved_tensors
        if context.pace:
            # The pass sleeps, as the host of a busy GPU does.
            time.sleep(context.pace * weight.numel())
        return grads[0], torch.full_like(weight, 0.001), None


class Chain(torch.nn.Module):
    def __init__(
        self, shapes: list[list[int]], dtype: torch.dtype, device: str, backward_ms: float
    ) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape in shapes
        )
        # Iterating over a ParameterList is slow, so the forward pass uses a plain list.
        self.in_order = list(self.weights)
        self.pace = backward_ms / 1e3 / sum(map(math.prod, shapes))  # in seconds an element

    def forward(self, activation: torch.Tensor) -> torch.Tensor:
        for weight in self.in_order:
            activation = MakeGradient.apply(activation, weight, self.pace)
        return activation


def make_muon(is_halays: bool, is_float32: bool, params: list[Any]) -> torch.optim.Optimizer:
    if is_halays:
        return hvd.optim.Muon(params, ns_dtype=torch.float32 if is_float32 else None)
    optimizer = torch.optim.Muon(params)
    if is_float32:
        # PyTorch's Muon has no option for this, and its releases convert in one of two ways.
        step = patch("torch.bfloat16", torch.float32)(optimizer.step)
        vars(optimizer)["step"] = patch("torch.Tensor.bfloat16", torch.Tensor.clone)(step)
    return optimizer


def make_loop(name: str, chain: Chain, device: str) -> Callable[[], None]:
    model: torch.nn.Module = chain
    optimizer: torch.optim.Optimizer | None = None
    name, _, option = name.partition("-")
    if option.startswith("muon"):
        optimizer = make_muon(name == "halay", option == "muon32", chain.in_order)
    elif name == "ddp":
        optimizer = torch.optim.AdamW(chain.in_order, fused=True)
    elif name == "wrapped":
        optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(chain.in_order, fused=True))
    elif name == "halay":
        compression = hvd.Compression.bf16 if option == "bf16" else hvd.Compression.none
        optimizer = hvd.optim.AdamW(chain.in_order, compression=compression)
    if name in ("ddp", "averaging"):
        tuning: dict[str, Any] = {"bucket_cap_mb": TUNED_BUCKET_MIB} if option == "tuned" else {}
        if option == "halay":
            tuning["process_group"] = dist.new_group(backend="halay")
        model = torch.nn.parallel.DistributedDataParallel(
            chain, gradient_as_bucket_view=True, **tuning
        )
    sample = torch.zeros((), device=device)

    def iterate() -> None:
        if optimizer is None:
            for weight in chain.in_order:
                weight.grad = None
            model(sample).backward()
            return
        optimizer.zero_grad()
        model(sample).backward()
        if option == "clipped":
            torch.nn.utils.clip_grad_norm_(chain.in_order, 1.0)
        optimizer.step()

    return iterate


def slowest(milliseconds: float) -> float:
    """An iteration lasts until the last rank is done, also in the bare loop."""
    return float(hvd.allreduce(torch.tensor(milliseconds), op=hvd.Max))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--loop", choices=LOOPS, action="append", help="(bare, halay and ddp)")
    parser.add_argument("--backward-ms", type=float, default=0, help="that the pass sleeps (0)")
    arguments = parser.parse_args()
    device = arguments.device
    torch.set_num_threads(1)
    # Like CUDA's caching allocator, malloc now keeps freed memory, so page faults are not timed.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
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
    for workload, precision in product(arguments.workloads, arguments.precision or DTYPES):
        loops = {}
        for name in arguments.loop or LOOPS[:3]:
            shapes = [one for one in read_shapes(workload) if len(one) == 2 or "muon" not in name]
            chain = Chain(shapes, DTYPES[precision], device, arguments.backward_ms)
            loops[name] = make_loop(name, chain, device)
        # The loops take turns, so that a drift in the machine's speed affects all of them alike.
        turns = [
            [median_ms(loop, STEPS_A_TURN, device, hvd.barrier, slowest) for loop in loops.values()]
            for _ in range(math.ceil(arguments.steps / STEPS_A_TURN))
        ]
        for name, times in zip(loops, zip(*turns)) if hvd.rank() == 0 else []:
            print(f"{workload.stem}/{precision}/{name}={statistics.median(times):.4f}", flush=True)
        # Garbage is collected now, so that the collection does not fall into the next timing.
        del loops, chain
        gc.collect()
    if hvd.rank() == 0:
        print(f"peak_mib={resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}")
    dist.destroy_process_group()
    hvd.barrier()
    store.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
