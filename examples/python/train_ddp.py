"""Plain DDP on the halay back end: torchrun --nproc-per-node 2 train_ddp.py"""

import torch
import torch.distributed as dist
from torch import nn

import halay.torch  # noqa: F401  (registers the back end)


def main() -> None:
    dist.init_process_group("halay")  # in place of "nccl" or "gloo"
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for points in torch.randn(100, 64, 2):
        labels = (points.prod(1) > 0).long()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
    points = torch.randn(1000, 2)
    accuracy = (layers(points).argmax(1) == (points.prod(1) > 0)).float().mean()
    dist.all_reduce(accuracy, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"accuracy={accuracy:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
