"""One rank of a step, or of named allreduces, in Halay's or Horovod's Python package.

The other scripts here start this one. As in halay-bench, the gradients are rewritten
before each step, untimed, and a step lasts until the slowest rank is done.
"""

import argparse
import importlib
import time
from itertools import cycle
from pathlib import Path

import torch
from torch_common import median_ms, read_shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=["halay", "horovod"])
    parser.add_argument("task", choices=["step", "allreduce"])
    parser.add_argument("workload", type=Path)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    hvd = importlib.import_module(f"{arguments.package}.torch")
    start = time.perf_counter()
    hvd.init(**({"device": "cpu"} if arguments.package == "halay" else {}))
    # The rank that comes last has waited for no other's imports.
    init_ms = -float(hvd.allreduce(torch.tensor(1e3 * (start - time.perf_counter())), op=hvd.Max))
    torch.set_num_threads(1)
    tensors = [torch.randn(shape) for shape in read_shapes(arguments.workload)]
    names = [f"gradient {i}" for i in range(len(tensors))]
    values = cycle(0.01 * (i + hvd.rank() - 0.7) for i in range(3))

    def allreduce() -> None:
        handles = [hvd.allreduce_async_(tensor, name=name) for tensor, name in zip(tensors, names)]
        for handle in handles:
            hvd.synchronize(handle)

    def prepare() -> None:
        value = next(values)
        for tensor in tensors:
            tensor.fill_(value)
        hvd.barrier()

    def max_over_ranks(value: float) -> float:
        return float(hvd.allreduce(torch.tensor(value), name="time", op=hvd.Max))

    work = allreduce
    if arguments.task == "step":
        params = [torch.nn.Parameter(tensor) for tensor in tensors]
        if arguments.package == "halay":
            work = hvd.optim.AdamW(params).step
        else:
            work = hvd.DistributedOptimizer(torch.optim.AdamW(params)).step
        torch.stack([param.sum() for param in params]).sum().backward()
        work()
        tensors = [param.grad for param in params if param.grad is not None]
    milliseconds = median_ms(work, arguments.steps, "cpu", prepare, max_over_ranks)
    if hvd.rank() == 0:
        print(f"ms={milliseconds:.4f} init_ms={init_ms:.1f}")


if __name__ == "__main__":
    main()
