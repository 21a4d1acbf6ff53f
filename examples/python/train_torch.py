"""A Horovod script with one import changed: halayrun -np 2 python train_torch.py [--fused]"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

import halay.torch as hvd


def spirals(count: int) -> TensorDataset:
    """Points on three interleaved arms, each labelled with its arm."""
    generator = torch.Generator().manual_seed(0)
    arms = torch.arange(count) % 3
    radii = 0.2 + 2 * torch.rand(count, generator=generator)
    angles = 2 * radii + arms * 2 * torch.pi / 3 + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radii * angles.cos(), radii * angles.sin()], 1), arms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fused", action="store_true", help="use halay.torch.optim.AdamW")
    parser.add_argument("--muon", action="store_true", help="use halay.torch.optim.Muon")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()

    hvd.init()
    device = "cpu"
    if hvd.cuda_built() and torch.cuda.is_available():
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
        device = "cuda"
    data = spirals(4096)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    ).to(device)

    optimizer: torch.optim.Optimizer
    if arguments.muon:
        rest = [param for param in model.parameters() if param is not model[2].weight]
        groups = [{"params": [model[2].weight]}, {"params": rest, "use_muon": False}]
        optimizer = hvd.optim.Muon(groups, lr=0.01, weight_decay=0.01)
    elif arguments.fused:
        optimizer = hvd.optim.AdamW(model.parameters(), lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(arguments.epochs):
        # DistributedSampler would repeat some samples to give all ranks equally many.
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch))
        correct = torch.zeros((), device=device)
        for batch in order.split(32 * hvd.size()):
            points, labels = data[batch.tensor_split(hvd.size())[hvd.rank()]]
            optimizer.zero_grad()
            scores = model(points.to(device))
            loss = nn.functional.cross_entropy(scores, labels.to(device), reduction="sum")
            # Ranks may get unequal shares. This factor makes the mean over ranks a sample mean.
            (loss * hvd.size() / len(batch)).backward()
            optimizer.step()
            correct += (scores.argmax(1) == labels.to(device)).sum()
        accuracy = hvd.allreduce(correct, name="correct", op=hvd.Sum) / len(data)
        if hvd.rank() == 0:
            print(f"epoch={epoch + 1} accuracy={accuracy:.4f}")


if __name__ == "__main__":
    main()
