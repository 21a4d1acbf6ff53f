"""One rank of checkpoints.py. The arguments are the way to save, a workload and a folder."""

from __future__ import annotations

import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch_common import read_shapes

import halay.torch as hvd

SAVES = 4
# A save returns the function that waits until the files are written.
Save = Callable[[int], Callable[[], object]]


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def make_save(way: str, model: torch.nn.Module, optimizer: Any, folder: Path) -> Save:
    if way.startswith("halay"):
        checkpoints = hvd.Checkpoints(folder, model, optimizer, keep=SAVES)

        def save_with_halay(_: int) -> Callable[[], object]:
            checkpoints.save()
            return checkpoints.wait

        return save_with_halay

    def state() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def save_with_torch(number: int) -> Callable[[], object]:
        whole = state()
        if hvd.rank() == 0:
            torch.save(whole, folder / f"{number}.pt")
        return lambda: None

    if way.endswith("torch-save"):
        return save_with_torch
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict_saver import async_save

    dist.init_process_group("gloo")
    # Pinning needs a GPU, and a copy in the background would race with the next step.
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    stager = DefaultStager(options) if way.endswith("cached") else None

    def save_asynchronously(number: int) -> Callable[[], object]:
        future: Any = async_save(state(), checkpoint_id=folder / str(number), async_stager=stager)
        return future.result  # type: ignore[no-any-return]

    return save_asynchronously


def main(way: str, workload: str, folder: str) -> None:
    hvd.init()
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(shape) for shape in read_shapes(Path(workload)))
    for param in model:
        param.grad = torch.randn_like(param)
    optimizer: Any = torch.optim.AdamW(model.parameters(), fused=True)
    if way in ("halay", "torch-save"):
        optimizer = hvd.optim.AdamW(model.named_parameters())
    elif way == "halay-wrapped":
        optimizer = hvd.DistributedOptimizer(optimizer)
    save = make_save(way, model, optimizer, Path(folder))
    optimizer.step()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, times = memory_mib("VmRSS"), []
    for number in range(SAVES):
        optimizer.step()
        hvd.barrier()
        start = time.perf_counter()
        wait = save(number)
        returned = time.perf_counter()
        wait()
        own = [
            1e3 * (returned - start),
            1e3 * (time.perf_counter() - start),
            memory_mib("VmHWM") - before,
        ]
        times.append(hvd.allreduce(torch.tensor(own), op=hvd.Max).tolist())
    # The first save is left out, since it also sets up.
    wait_ms, done_ms, extra_mib = map(statistics.median, zip(*times[1:]))
    if hvd.rank() == 0:
        print(f"{wait_ms=} {done_ms=} {extra_mib=}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
