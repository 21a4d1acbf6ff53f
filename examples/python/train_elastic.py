"""Survives lost hosts, and ends with the same weights on any number of ranks.

halayrun --elastic -np 3 --min-np 2 python examples/python/train_elastic.py [EPOCHS]
"""

import hashlib
import sys

import torch
from torch import nn

import halay.torch as hvd

hvd.init()
epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 5
torch.manual_seed(0)
inputs = torch.randn(500, 16)
dataset = torch.utils.data.TensorDataset(inputs, (inputs[:, :4].argmax(1)))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
optimizer = hvd.optim.AdamW(model.named_parameters(), lr=0.01, max_grad_norm=1.0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
sampler = hvd.Sampler(dataset, global_batch_size=80, micro_batch_size=8)
loader = hvd.ReproducibleLoader(dataset, sampler, model)


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    while sampler.epoch < epochs:
        for batch in loader:
            for x, y in batch:
                nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            scheduler.step()
            if scheduler.last_epoch % 5 == 0:
                state.commit()
        if hvd.rank() == 0:
            print(f"epoch {sampler.epoch}/{epochs} on {hvd.size()} rank(s)")


train(hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sampler=sampler))
if hvd.rank() == 0:
    weights = torch.cat([param.detach().flatten() for param in model.parameters()])
    digest = hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()
    print(f"weights_hash={digest[:16]}")
