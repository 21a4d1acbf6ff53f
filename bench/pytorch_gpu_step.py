"""PyTorch's fused AdamW and a foreach LAMB on one device, timed as halay-bench times its step.

Each line of output is MODEL/PRECISION/pytorch_OPTIMIZER=MILLISECONDS. With bfloat16 weights the
optimizers keep float32 master weights and moments, as Halay does.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from itertools import product
from pathlib import Path

import torch
from torch_common import make_optimizer, median_ms, read_shapes

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
OPTIMIZERS = ["adamw", "lamb"]


def grads_of(params: list[torch.Tensor]) -> list[torch.Tensor]:
    return [param.grad for param in params if param.grad is not None]


class ForeachLamb:
    """The arithmetic of timm's Lamb without clipping, in a few kernel launches for all tensors."""

    lr, beta1, beta2, eps, weight_decay = 1e-3, 0.9, 0.999, 1e-6, 0.01

    def __init__(self, params: list[torch.Tensor]) -> None:
        self.params = params
        self.grads = grads_of(params)
        self.m = [torch.zeros_like(param) for param in params]
        self.v = [torch.zeros_like(param) for param in params]
        self.count = 0

    def step(self) -> None:
        self.count += 1
        torch._foreach_lerp_(self.m, self.grads, 1 - self.beta1)
        torch._foreach_mul_(self.v, self.beta2)
        torch._foreach_addcmul_(self.v, self.grads, self.grads, 1 - self.beta2)
        # The updates are kept divided by `debias`, which spares two passes over memory.
        root = math.sqrt(1 - self.beta2**self.count)
        debias = root / (1 - self.beta1**self.count)
        roots = torch._foreach_sqrt(self.v)
        torch._foreach_add_(roots, self.eps * root)
        updates = torch._foreach_div(self.m, roots)
        torch._foreach_add_(updates, self.params, alpha=self.weight_decay / debias)
        norms = torch.stack(torch._foreach_norm([*self.params, *updates])).view(2, -1)
        ratios = torch.where((norms > 0).all(0), norms[0] / norms[1], debias)
        # tolist() waits for the device once, but a list of tensors would launch a kernel for each.
        torch._foreach_mul_(updates, (-self.lr * ratios).tolist())
        torch._foreach_add_(self.params, updates)


def make_step(
    name: str, shapes: list[list[int]], dtype: torch.dtype, device: str
) -> Callable[[], object]:
    # Each tensor has an allocation of its own, since PyTorch's wide loads need that alignment.
    masters = [torch.empty(shape, device=device).uniform_(-0.125, 0.125) for shape in shapes]
    for master in masters:
        master.grad = master.clone()
    update = ForeachLamb(masters).step if name == "lamb" else make_optimizer(name, masters).step
    if dtype == torch.float32:
        return update
    fp32_grads = grads_of(masters)
    weights, grads = ([one.to(dtype) for one in tensors] for tensors in (masters, fp32_grads))

    def step() -> None:
        torch._foreach_copy_(fp32_grads, grads)
        update()
        torch._foreach_copy_(weights, masters)

    return step


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=20, help="how many to time (20)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="(cuda)")
    parser.add_argument("--precision", choices=DTYPES, action="append", help="(both)")
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, action="append", help="(both)")
    arguments = parser.parse_args()
    for workload, precision, name in product(
        arguments.workloads, arguments.precision or DTYPES, arguments.optimizer or OPTIMIZERS
    ):
        step = make_step(name, read_shapes(workload), DTYPES[precision], arguments.device)
        milliseconds = median_ms(step, arguments.steps, arguments.device)
        print(f"{workload.stem}/{precision}/pytorch_{name}={milliseconds:.4f}", flush=True)


if __name__ == "__main__":
    main()
