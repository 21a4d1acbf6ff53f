"""What the PyTorch benchmarks share: the workload's shapes, the optimizers and the timing loop."""

import statistics
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

WARM_UP_STEPS = 2


def read_shapes(workload: Path) -> list[list[int]]:
    """Reads a workload file, whose format bench/c/workload.h describes."""
    lines = (line.strip() for line in workload.read_text("utf-8-sig").splitlines())
    shapes = (line.split("\t")[1] for line in lines if line and not line.startswith("#"))
    return [[int(extent) for extent in shape.partition("#")[0].split("x")] for shape in shapes]


def make_optimizer(
    name: str, params: list[torch.Tensor], is_sharded: bool = False
) -> torch.optim.Optimizer:
    """Lamb's clipping is off, because halay-bench does not clip by default."""
    optimizer_class: type[torch.optim.Optimizer] = torch.optim.AdamW
    options: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
    if name == "lamb":
        optimizer_class = import_module("timm.optim").Lamb
    options |= {"fused": True} if name == "adamw" else {"max_grad_norm": None}
    if not is_sharded:
        return optimizer_class(params, **options)
    from torch.distributed.optim import ZeroRedundancyOptimizer as Zero

    return Zero(params, optimizer_class, parameters_as_bucket_view=True, **options)


def median_ms(
    work: Callable[[], object],
    steps: int,
    device: str,
    prepare: Callable[[], object] = lambda: None,
    max_over_ranks: Callable[[float], float] = float,
) -> float:
    """Times `work` from an idle device until the device is idle again. `prepare` is not timed."""
    synchronize: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        synchronize()
        prepare()
        start = time.perf_counter()
        work()
        synchronize()
        times.append(max_over_ranks(1e3 * (time.perf_counter() - start)))
    return statistics.median(times[WARM_UP_STEPS:])


class PeakMemory:
    """Samples the PSS, which splits each shared page among the processes that map it."""

    def __init__(self, is_on: bool) -> None:
        self._peak_mib, self._has_stopped = 0.0, threading.Event()
        if is_on:
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while not self._has_stopped.wait(0.02):
            fields = Path("/proc/self/smaps_rollup").read_text().split()
            self._peak_mib = max(self._peak_mib, int(fields[fields.index("Pss:") + 1]) / 1024)

    def stop(self) -> float:
        """Returns the peak in MiB."""
        self._has_stopped.set()
        return self._peak_mib
