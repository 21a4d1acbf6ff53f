"""PyTorch-Ignite's Horovod back end on Halay, with 2 ranks: python train_ignite.py"""

import halay.as_horovod  # noqa: F401  (must come before any library that imports horovod)

# isort: split
import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from torch import nn


def train(local_rank: int) -> None:
    points = torch.randn(2048, 2, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(points, (points.prod(1) > 0).long())
    loader = idist.auto_dataloader(data, batch_size=64)
    model = idist.auto_model(nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)))
    optimizer = idist.auto_optim(torch.optim.AdamW(model.parameters(), lr=0.02))
    device = idist.device()
    create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), device).run(loader, 3)
    state = create_supervised_evaluator(model, {"accuracy": Accuracy()}, device).run(loader)
    if idist.get_rank() == 0:
        print(f"accuracy={state.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    with idist.Parallel("horovod", nproc_per_node=2) as parallel:
        parallel.run(train)
