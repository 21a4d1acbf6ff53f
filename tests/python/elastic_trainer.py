"""elastic_trainer.py STEPS [WORD]... trains until STEPS, or until the file `enough` exists.

The words are `wrapped`, for DistributedOptimizer; `checkpoints`, for hvd.Checkpoints in place of a
TorchState; `folder`, for checkpoints on disk too; and `at=STEP:CODE`, to run that code after a step
of the job's first start.
"""

import hashlib
import os
import sys
from pathlib import Path

import torch
from torch import nn

import halay.torch as hvd


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 101

    def __getitem__(self, index):
        return torch.full([8], index / 100) + torch.randn(8), index % 4


hvd.init()
steps, words = int(sys.argv[1]), sys.argv[2:]
events = dict(word[3:].split(":", 1) for word in words if word.startswith("at="))
is_first_start = os.environ.get("HALAYRUN_RESTART_COUNT") == "0"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Dropout(0.2), nn.Linear(300, 4))
if "wrapped" in words:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
else:
    optimizer = hvd.optim.Lamb(model.named_parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
sampler = hvd.Sampler(Noisy(), 33, micro_batch_size=3)
loader = hvd.ReproducibleLoader(Noisy(), sampler, model)
objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "sampler": sampler}


def train(commit):
    while scheduler.last_epoch < steps and not hvd.broadcast_object(Path("enough").exists()):
        for batch in loader:
            for x, y in batch:
                nn.functional.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            commit()
            if is_first_start:
                exec(events.get(str(scheduler.last_epoch), ""))
        if hvd.rank() == 0:
            print(f"epoch {sampler.epoch}")


@hvd.elastic.run
def train_with_state(state):
    def commit():
        if checkpoints:
            checkpoints.save_if_due()
        state.commit() if scheduler.last_epoch % 3 == 0 else state.check_host_updates()

    train(commit)


folder, checkpoints = "saved" if "folder" in words else None, None
if folder or "checkpoints" in words:
    every = 3 * ("checkpoints" in words)
    checkpoints = hvd.Checkpoints(
        folder, **objects, every_steps=8, snapshot_every_steps=every, stops_on_signal=bool(every)
    )
    checkpoints.load()
if "checkpoints" in words:
    train(checkpoints.save_if_due)
else:
    train_with_state(hvd.elastic.TorchState(**objects))
weights = torch.cat([param.detach().flatten() for param in model.parameters()])
digest = hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()
if hvd.rank() == 0:
    print(f"steps={scheduler.last_epoch} weights_hash={digest[:16]}")
