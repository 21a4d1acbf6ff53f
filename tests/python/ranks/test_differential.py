"""Runs random training programs on all ranks, and compares each with one process.

TEST_SEEDS=FIRST:END chooses other programs, such as the one that a failure names.
"""

import copy
import os
import random
from typing import NamedTuple

import pytest
import torch
from common import DEVICE, RANK, SIZE, close
from torch import nn

import halay.torch as hvd

GUESSED = 3  # as overlapped_pass: the optimizer is not told which pass is the last
SEEDS = range(*map(int, os.environ.get("TEST_SEEDS", "0:60").split(":")))
# A large eps keeps the rounding of tiny gradients from deciding the update.
SETTINGS = {
    "AdamW": {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.05},
}
LAYERS = ("stem", "body", "branch", "head")


class Setup(NamedTuple):
    algorithm: str
    is_fused: bool
    overlapped_pass: int  # 0 for no overlap
    strategy: str


def some_ranks(rng):
    return [rank for rank in range(SIZE) if rng.random() < 0.5]


def random_batch(rng, previous):
    """Returns the statements from the first backward pass to zero_grad.

    Ranks pair their reads by their numbers of passes since the last step. If those differ, Halay
    may refuse a read between passes or in a dropped batch, and DDP cannot run such a program.
    """
    everyone = list(range(SIZE))
    dropped = [] if ("step",) in previous else previous
    was_uneven = any(name == "backward" and rest[1] != everyone for name, *rest in dropped)
    is_dropped = rng.random() < 0.15 and not was_uneven
    is_uneven = was_uneven or (rng.random() < 0.3 and ("read", everyone) not in dropped)
    statements, workers = [], set()
    for index in range(rng.choice([1, 1, 2, 3])):
        if index and not is_dropped and not is_uneven and rng.random() < 0.25:
            statements.append(("peek", [rng.choice(sorted(workers))]))
        ranks = (some_ranks(rng) or [rng.randrange(SIZE)]) if is_uneven else everyone
        branching = rng.choice([everyone, [], some_ranks(rng)])
        statements.append(("backward", rng.randrange(1000), ranks, branching))
        workers.update(ranks)
    if is_dropped:
        if not is_uneven and rng.random() < 0.5:
            statements.append(("read", everyone))
    else:
        if rng.random() < 0.3:
            statements.append(("read", [rng.choice(sorted(workers))]))
        if rng.random() < 0.5:
            statements.append((rng.choice(["clip", "clip_by_method"]), rng.choice([0.05, 0.3, 50])))
        statements.append(("step",))
    ways = ["optimizer", "model"] if is_dropped and is_uneven else ["optimizer", "model", "data"]
    return [*statements, ("zero", rng.choice(ways), rng.random() < 0.6)]


def random_interlude(rng):
    layer = rng.choice(LAYERS[:-1])
    return rng.choice(
        [
            ("freeze", layer),
            ("unfreeze", layer),
            ("edit", rng.choice(LAYERS), rng.choice(["no_grad", "data", "assignment"])),
            ("swap_average_in", rng.choice(["copy", "assignment"])),
            ("reload",),
            ("set_rate", rng.choice([0.01, 0.05])),
        ]
    )


def random_program(seed):
    rng = random.Random(seed)
    setup = Setup(
        rng.choice(list(SETTINGS)),
        rng.random() < 0.5,
        rng.choice([0, 0, 1, 2, GUESSED, GUESSED]),
        rng.choice(["auto", "sharded", "replicated"]),
    )
    statements = [("freeze", layer) for layer in LAYERS[:-1] if rng.random() < 0.15]
    statements.append(("make_optimizer",))
    batch = []
    for _ in range(5):
        batch = random_batch(rng, batch)
        statements += batch
        statements += [random_interlude(rng) for _ in range(rng.randrange(3))]
    return setup, statements


class OneProcess:
    """Each public method is a statement. `seen` has the values that this rank's program read."""

    def __init__(self, setup):
        torch.manual_seed(0)
        self.model = nn.ModuleDict({name: nn.Linear(5, 5) for name in LAYERS}).to(DEVICE)
        self.params = list(self.model.parameters())
        self.setup, self.seen, self.ranks = setup, [], range(SIZE)

    def run(self, statements):
        for name, *arguments in statements:
            getattr(self, name)(*arguments)
        hvd.barrier()  # A rank's last statement may need the others to have the optimizer still.
        return {"weights": self.params, "values read": [value.item() for value in self.seen]}

    def make_optimizer(self):
        name = self.setup.algorithm
        self.optimizer = getattr(torch.optim, name)(self.params, **SETTINGS[name])

    def _loss(self, batch, rank, takes_branch):
        generator = torch.Generator().manual_seed(100 * batch + rank)
        hidden = torch.randn(3, 5, generator=generator).to(DEVICE)
        for name in LAYERS:
            if takes_branch or name != "branch":
                hidden = self.model[name](hidden).tanh()
        return (hidden - 0.5).square().mean()

    def backward(self, batch, ranks, branching):
        for rank in set(ranks) & set(self.ranks):
            (self._loss(batch, rank, rank in branching) / len(self.ranks)).backward()

    def peek(self, ranks):
        """The value depends on how far the other ranks have come, so it is not compared."""
        if RANK in ranks:
            self.params[-1].grad.norm()

    def read(self, ranks):
        if RANK in ranks:
            self.seen.append(self.params[-1].grad.norm())

    def clip(self, limit):
        return nn.utils.clip_grad_norm_(self.params, limit)

    def clip_by_method(self, limit):
        self.seen.append(self.clip(limit))

    def step(self):
        self.optimizer.step()

    def zero(self, through, set_to_none):
        if through != "data":
            getattr(self, through).zero_grad(set_to_none=set_to_none)
            return
        for param in self.params:
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad.data.zero_()

    def freeze(self, layer):
        self.model[layer].requires_grad_(False)

    def unfreeze(self, layer):
        self.model[layer].requires_grad_(True)

    def edit(self, layer, through):
        weight = self.model[layer].weight
        if through == "assignment":
            weight.data = weight.data * 0.9
        else:
            with torch.no_grad():
                (weight.data if through == "data" else weight).clamp_(-0.3, 0.3)

    def swap_average_in(self, through):
        def put(values):
            for param, value in zip(self.params, values):
                if through == "copy":
                    param.data.copy_(value)
                else:
                    param.data = value

        own = [param.data.clone() if through == "copy" else param.data for param in self.params]
        put([value / 2 for value in own])
        self.optimizer.state_dict()
        with torch.no_grad():
            self.seen.append(self._loss(0, 0, True))
        put(own)

    def reload(self):
        hvd.barrier()  # as in `run`
        saved = copy.deepcopy(self.optimizer.state_dict())
        self.make_optimizer()
        self.optimizer.load_state_dict(saved)

    def set_rate(self, rate):
        self.optimizer.param_groups[0]["lr"] = rate


class OneRank(OneProcess):
    def __init__(self, setup):
        super().__init__(setup)
        self.ranks = [RANK]

    def make_optimizer(self):
        name, is_fused, passes, strategy = self.setup
        given = None if passes in (0, GUESSED) else passes
        if is_fused:
            options = {"strategy": strategy, "backward_passes_per_step": given}
            self.optimizer = getattr(hvd.optim, name)(self.params, **SETTINGS[name], **options)
        else:
            super().make_optimizer()
            self.optimizer = hvd.DistributedOptimizer(
                self.optimizer, backward_passes_per_step=given, groups=len(LAYERS)
            )

    def clip_by_method(self, limit):
        self.seen.append(self.optimizer.clip_grad_norm_(limit))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_matches_one_process(seed, monkeypatch):
    setup, statements = random_program(seed)
    monkeypatch.setattr("halay.torch._overlap.is_worthwhile", lambda _: setup.overlapped_pass > 0)
    # pytest shows this if the test fails.
    print(f"TEST_SEEDS={seed}:{seed + 1} on {SIZE} ranks", setup, *statements, sep="\n")
    close(OneRank(setup).run(statements), OneProcess(setup).run(statements), 5e-5)
