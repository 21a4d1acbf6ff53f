"""A DataLoader that a run can stop and resume in mid-epoch, with the same results."""

from __future__ import annotations

import copy
import multiprocessing
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from halay._core import world
from halay.torch._sampler import Sampler

_STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1


class _PrefetchSampler:
    """The batch sampler that PyTorch reads ahead in."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[_Share]:
        epoch = self.sampler.epoch
        # Sample 0 stands in for an empty share, and gives the batch of length 0 its structure.
        for share in (share or [0] for share in self.sampler._shares()):
            yield _Share(share, hash((self.sampler.seed, epoch, share[0])) % (1 << 32))


class DataLoader(torch.utils.data.DataLoader[Any]):
    """PyTorch's DataLoader for an hvd.Sampler, with the same further options.

    It tells the sampler which batch the loop has taken, however far the workers have read ahead. A
    rank whose share is empty gets a batch of length 0.
    """

    _prefetch_sampler = _PrefetchSampler

    def __init__(self, dataset: Any, batch_sampler: Sampler | None = None, **options: Any) -> None:
        if not isinstance(batch_sampler, Sampler):
            raise TypeError(
                "hvd.DataLoader needs batch_sampler=hvd.Sampler(dataset, global_batch_size)"
            )
        if len(dataset) != batch_sampler._length:
            raise ValueError(
                f"the data set has {len(dataset)} samples, but the sampler {batch_sampler._length}"
            )
        if not options.get("in_order", True):
            raise ValueError(
                "hvd.DataLoader needs in_order, to know which batches the loop has had"
            )
        # Each loop draws a seed. Drawing from the global generator would change a resumed run.
        seed = hash((batch_sampler.seed, world.rank()))
        options["generator"] = options.get("generator") or torch.Generator().manual_seed(seed)
        options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
        self._sampler = batch_sampler
        super().__init__(dataset, batch_sampler=self._prefetch_sampler(batch_sampler), **options)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._sampler._begin_loop()
        context = self.multiprocessing_context or multiprocessing
        # A forked worker inherits this mask, so it is safe before _start_worker too.
        forks = self.num_workers > 0 and context.get_start_method() == "fork"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS if forks else [])
        try:
            batches = super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return (self._deliver(one, count) for one, count in self._sampler._follow(batches))

    def _deliver(self, batch: Any, count: int) -> Any:
        return batch if count else _emptied(batch)


class _Share(list[int]):
    """Unpickling this seeds a worker, so its random numbers do not depend on earlier batches."""

    def __init__(self, indices: list[int], seed: int) -> None:
        super().__init__(indices)
        self.seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.seed)


def seed_generators(seed: int) -> None:
    """Seeds the host's global generators."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _seed_worker(indices: list[int], seed: int) -> list[int]:
    if torch.utils.data.get_worker_info():
        seed_generators(seed)
    return indices


def _start_worker(user_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """A scheduler sends SIGTERM to every process, and a worker's death would prevent the save."""

    def exit_on_signal_from_parent() -> None:
        parent = multiprocessing.parent_process()
        while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    threading.Thread(target=exit_on_signal_from_parent, daemon=True).start()
    if user_init_fn:
        user_init_fn(worker)


def _emptied(batch: Any) -> Any:
    """Turns a batch of one sample into a batch of none. An unknown type of object becomes None."""
    if isinstance(batch, Tensor) or hasattr(batch, "__array_interface__"):
        return batch[:0] if batch.ndim else batch * 0
    if isinstance(batch, MutableMapping):
        emptied = copy.copy(batch)
        emptied.update({key: _emptied(value) for key, value in batch.items()})
        return emptied
    if isinstance(batch, (list, tuple)):
        # A list of one item is a list of samples, unless that item is a batched tensor.
        has_fields = len(batch) != 1 or getattr(batch[0], "shape", ())[:1] == (1,)
        return getattr(type(batch), "_make", type(batch))(
            map(_emptied, batch if has_fields else [])
        )
    return type(batch)() if isinstance(batch, (int, float)) else None
