"""hvd.Sampler and hvd.DataLoader."""

import copy
import os
import random
import signal
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from common import LAST, RANK, SIZE, needs_peers, parameter
from torch.utils.data import DataLoader

import halay.torch as hvd

pytest_plugins = ["either_optimizer"]
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
# These are two epochs of 9 samples with seed 1. A saved position depends on this order.
EPOCHS = [[[6, 3, 2, 1], [4, 0, 8, 7], [5]], [[2, 8, 4, 1], [0, 7, 3, 6], [5]]]
Pair = namedtuple("Pair", "left right")


class Noisy:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def loader_of(data, batch_size=4, workers=0, **options):
    sampler = hvd.Sampler(data, batch_size, **options)
    return sampler, hvd.DataLoader(data, sampler, num_workers=workers)


def gathered(batches):
    return [hvd.allgather(batch).tolist() for batch in batches]


def test_the_global_batches_are_those_of_any_number_of_ranks():
    sampler, loader = loader_of(range(9), seed=1)
    epochs = [gathered(loader), gathered(loader)]
    assert epochs == EPOCHS
    assert (len(loader), sampler.epoch) == (3, 2)
    sampler.set_epoch(0)
    assert gathered(loader) == epochs[0]


def test_a_resume_goes_on_after_the_batch_that_the_loop_took_with_the_same_noise():
    _, loader = loader_of(Noisy(), workers=2)
    unbroken = gathered(loader) + gathered(loader)
    sampler, loader = loader_of(Noisy(), workers=1)
    generator = torch.get_rng_state()
    if RANK == LAST:
        next(iter(loader))
    first = gathered(islice(loader, 2))
    assert torch.get_rng_state().equal(generator)
    resumed, loader = loader_of(Noisy(), workers=2)
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(0)
    next(iter(loader))
    assert first + gathered(loader) + gathered(loader) == unbroken
    noise = [value for batch in unbroken for _, *values in batch for value in values]
    assert len(set(noise)) == len(noise)


def test_the_saved_position_leaves_out_batches_that_no_step_has_followed(make):
    sampler, loader = loader_of(range(60), 6)
    optimizer, positions = make([parameter(1)]), []
    for index, _ in enumerate(islice(loader, 5)):
        if index % 2:
            optimizer.step()
        positions.append(sampler.state_dict()["position"])
    assert positions[1:] == [12, 12, 24, 24]


@needs_peers
def test_ranks_that_step_on_different_batches_are_stopped(make):
    optimizer, batches = make([parameter(1)]), iter(loader_of(range(60), 6)[1])
    for _ in range(1 + (RANK == LAST)):
        next(batches)
    with pytest.raises(hvd.HorovodInternalError, match="different batches"):
        optimizer.step()


@pytest.mark.parametrize("make_loader", [DataLoader, hvd.DataLoader])
def test_an_evaluation_has_each_sample_once_and_starts_again_if_cut_short(make_loader):
    loader = make_loader(range(9), batch_sampler=hvd.Sampler(9, 4, shuffle=False))
    list(islice(loader, 2))
    seen = hvd.allgather_object([index for batch in loader for index in batch.tolist()])
    assert sorted(index for own in seen for index in own) == list(range(9))


@needs_peers
def test_an_empty_share_keeps_the_batchs_structure():
    data = [{"text": "a", "pair": Pair(torch.ones(3), 7), "list": [1.0]}]
    (batch,) = loader_of(data)[1]
    count = len(batch["text"])
    assert hvd.allreduce(torch.tensor(count), op=hvd.Sum) == 1
    assert (batch["pair"].left.shape, batch["list"][0].shape) == ((count, 3), (count,))
    (samples,) = hvd.DataLoader([torch.ones(3)], hvd.Sampler(1, 4), collate_fn=list)
    assert len(samples) == count


@needs_peers
@pytest.mark.parametrize("make_loader", [DataLoader, hvd.DataLoader])
def test_unequal_shares_with_no_weights_are_refused_at_the_first_step(make, make_loader):
    data, weight = range(3 * SIZE + 1), parameter(1)
    optimizer = make([weight])
    batches = iter(make_loader(data, batch_sampler=hvd.Sampler(data, 2 * SIZE)))
    next(batches)
    weight.sum().backward()
    with pytest.raises(ValueError, match=r"do not divide evenly.*hvd\.weighted"):
        optimizer.step()


def test_workers_outlive_a_sigterm_from_elsewhere():
    class Signalling(Noisy):
        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGTERM if index % 2 else signal.SIGUSR1)
            return index

    assert len(list(loader_of(Signalling(), workers=1)[1])) == 6


def test_what_would_lose_the_position_is_refused():
    sampler, loader = loader_of(range(12), 6)
    with pytest.raises(
        ValueError, match="saved with 12 samples with seed 1, but has 12 samples with seed 0"
    ):
        sampler.load_state_dict(hvd.Sampler(12, 6, seed=1).state_dict())
    with pytest.raises(ValueError, match="11 samples, but the sampler 12"):
        hvd.DataLoader(range(11), sampler)
    with pytest.raises(RuntimeError, match="moved during a loop"):
        [sampler.set_epoch(5) for _ in loader]
    sampler.load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match=r"resumed in epoch 5.*range\(sampler.epoch"):
        sampler.set_epoch(0)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(sampler)
    next(iter(DataLoader(range(12), batch_sampler=sampler)))
    with pytest.raises(RuntimeError, match=r"use hvd\.DataLoader"):
        sampler.state_dict()
