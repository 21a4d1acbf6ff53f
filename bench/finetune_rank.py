"""One rank of examples/python/finetune_gpt2.py, with the fused AdamW or with DDP and PyTorch's."""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch_common import PeakMemory
from transformers import AutoModelForCausalLM

import halay.torch as hvd

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples/python"))
from finetune_gpt2 import make_parser, read_rows, train


def with_ddp(model: Any, lr: float, store: Path) -> tuple[Any, torch.optim.Optimizer]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store.as_uri(), rank=hvd.rank(), world_size=hvd.size())
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return wrapped, torch.optim.AdamW(model.parameters(), lr=lr, fused=True)


def main() -> None:
    parser = make_parser()
    parser.add_argument("--ddp", type=Path, metavar="STORE_FILE")
    parser.add_argument("--memory", action="store_true", help="sample the PSS, which is slow")
    arguments = parser.parse_args()
    hvd.init(device="cpu")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    rows = read_rows(arguments)
    memory = PeakMemory(arguments.memory)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    if arguments.ddp:
        model, optimizer = with_ddp(model, arguments.lr, arguments.ddp)
    else:
        optimizer = hvd.optim.AdamW(model.parameters(), lr=arguments.lr)

    losses, ends = [], []
    for loss in train(model, optimizer, rows, arguments.steps):
        losses.append(hvd.allreduce(loss, name="loss").item())
        ends.append(time.perf_counter())
    peak = hvd.allreduce(torch.tensor(memory.stop()), op=hvd.Sum).item()
    milliseconds = 1e3 * statistics.median(b - a for a, b in zip(ends, ends[1:]))
    if hvd.rank() == 0:
        curve = " ".join(f"loss{step}={loss:.6f}" for step, loss in enumerate(losses))
        print(f"ms={milliseconds:.1f} pss_mib={peak:.0f} {curve}")
    if arguments.ddp:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
