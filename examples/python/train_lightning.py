"""Trains a classifier on 2 ranks, which Lightning starts itself: python train_lightning.py"""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from halay.lightning import HalayStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        is_right = self.layers(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", is_right.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)  # This becomes the fused AdamW.


def main() -> None:
    points = torch.randn(2048, 2, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(points, (points.prod(1) > 0).long()), batch_size=32)
    trainer = lightning.Trainer(
        strategy=HalayStrategy(), devices=2, max_epochs=3, gradient_clip_val=1.0, logger=False
    )
    trainer.fit(Classifier(), loader, loader)
    trainer.print(f"accuracy={trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
