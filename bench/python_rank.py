"""One rank's step or named allreduces from Python. The comparisons start it."""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_step import WARM_UP_STEPS, read_shapes


def median_ms(
    hvd: Any, tensors: list[torch.Tensor], work: Callable[[], object], steps: int
) -> float:
    """As in halay-bench: gradients are written afresh, untimed, and the slowest rank counts."""
    times = []
    for step in range(WARM_UP_STEPS + steps):
        for tensor in tensors:
            tensor.fill_(0.01 * (step % 3 + hvd.rank() - 0.7))
        hvd.barrier()
        start = time.perf_counter()
        work()
        own = torch.tensor(1e3 * (time.perf_counter() - start))
        times.append(hvd.allreduce(own, name="time", op=hvd.Max).item())
    return float(statistics.median(times[WARM_UP_STEPS:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=["halay", "horovod"])
    parser.add_argument("task", choices=["step", "allreduce"])
    parser.add_argument("workload", type=Path)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    hvd = importlib.import_module(f"{arguments.package}.torch")
    hvd.init(**({"device": "cpu"} if arguments.package == "halay" else {}))
    torch.set_num_threads(1)
    tensors = [torch.randn(shape) for shape in read_shapes(arguments.workload)]
    names = [f"gradient {i}" for i in range(len(tensors))]

    def allreduce() -> None:
        handles = [hvd.allreduce_async_(tensor, name=name) for tensor, name in zip(tensors, names)]
        for handle in handles:
            hvd.synchronize(handle)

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
    milliseconds = median_ms(hvd, tensors, work, arguments.steps)
    if hvd.rank() == 0:
        print(f"ms={milliseconds:.4f}")


if __name__ == "__main__":
    main()
