"""hvd.ReproducibleLoader, which gives a PyTorch run the same bits on any number of ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from halay._core import world
from halay._core.reductions import Average
from halay.torch._batch_norm import SyncBatchNorm
from halay.torch._checksum import checksum
from halay.torch._data_loader import DataLoader, _PrefetchSampler, seed_generators
from halay.torch._gradients import Gradients
from halay.torch._hooks import registry
from halay.torch._intents import Flag
from halay.torch._lazy import no_dispatch
from halay.torch._micro_batch_sum import MicroBatchSum
from halay.torch._sampler import Sampler

# Each use of the generators has a seed of its own.
_LOADING, _BEFORE_BATCH, _MICRO_BATCH, _AFTER_BATCH = range(4)


def _seed(*numbers: int) -> None:
    seed_generators(seed := hash(numbers) % (1 << 32))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class _MicroBatchSampler(_PrefetchSampler):
    def __iter__(self) -> Iterator[Any]:
        sampler, epoch, size = self.sampler, self.sampler.epoch, self.sampler.micro_batch_size
        for share in sampler._shares():
            parts = (share[at : at + size] for at in range(0, len(share), size))
            yield [(hash((sampler.seed, epoch, part[0], _LOADING)), part) for part in parts]


class _MicroBatchDataset:
    """Loads and collates each micro-batch by itself, so that its padding and its random
    augmentation do not depend on the rest of the rank's share."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, request: tuple[int, list[int]]) -> tuple[int, Any]:
        seed, indices = request
        seed_generators(seed % (1 << 32))
        get_all = getattr(self._dataset, "__getitems__", None)
        samples = get_all(indices) if get_all else [self._dataset[i] for i in indices]
        return len(indices), self._collate(samples)


class ReproducibleLoader(DataLoader):
    """Yields each batch as an iterator over this rank's micro-batches.

    Call backward() on each micro-batch's mean loss. Once that inner loop has ended, which is
    collective, the gradients are the mean over the global batch, with the same bits on any number
    of ranks. The loader seeds Python's, NumPy's and PyTorch's generators, and sets PyTorch's number
    of threads to `threads`. The other options are DataLoader's.
    """

    _prefetch_sampler = _MicroBatchSampler

    def __init__(
        self, dataset: Any, sampler: Sampler, model: nn.Module, *, threads: int = 1, **options: Any
    ) -> None:
        if not getattr(sampler, "micro_batch_size", 0):
            raise ValueError("hvd.ReproducibleLoader needs an hvd.Sampler with a micro_batch_size")
        collate = options.pop("collate_fn", None) or torch.utils.data.default_collate
        super().__init__(_MicroBatchDataset(dataset, collate), sampler, collate_fn=list, **options)
        self._model, self._threads = model, threads
        sampler._steps_at_start = -1  # The optimizer is Halay's, even before its first step.
        # A rank's cores depend on the ranks that share its host, and sums depend on the threads.
        torch.set_num_threads(threads)
        if threads > 1 or any(param.is_cuda for param in model.parameters()):
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False
            torch.use_deterministic_algorithms(True)

    def _deliver(self, batch: Any, count: int) -> Iterator[Any]:
        key = self._sampler.seed, self._sampler.epoch, self._sampler._position
        _seed(*key, _BEFORE_BATCH)
        return self._run_micro_batches(batch, self._sampler._first_micro_batch(), key)

    def _run_micro_batches(
        self, batch: list[tuple[int, Any]], first: int, key: tuple[int, ...]
    ) -> Iterator[Any]:
        optimizers = self._find_optimizers()
        self._check_modules()
        params = {id(p): p for one in optimizers for p in one.params if p.requires_grad}
        total, buffers = MicroBatchSum(list(params.values())), self._buffer_checksums()
        with ExitStack() as stack:
            for one in optimizers:
                one.begin_micro_batches()
                stack.enter_context(one.last_pass.no_sync())
            for index, (count, micro_batch) in enumerate(batch, first):
                _seed(*key, _MICRO_BATCH, index)
                yield micro_batch
                passes = [one.sample_weight for one in optimizers]
                is_mean = any(one.flags & Flag.HAS_UNWEIGHTED_PASS for one in passes)
                weight = count if is_mean else max(one.total for one in passes)
                with no_dispatch(), torch.no_grad():
                    total.take_gradients(index, count if is_mean else 1, weight)
                for one in optimizers:
                    one.before_zero_grad(set_to_none=True)
        for name, before in buffers.items():
            if not checksum(self._model.get_buffer(name)).equal(before):
                raise ValueError(
                    f"the buffer {name!r} changed in a micro-batch, so it would depend on the "
                    "number of ranks; freeze it, or update it outside the loop over micro-batches"
                )
        with torch.no_grad():
            total.set_gradients()
        for one in optimizers:
            one.end_micro_batches()
        if torch.is_grad_enabled() and all(param.grad is None for param in params.values()):
            raise RuntimeError(
                "no micro-batch of this batch had a backward pass; call backward() on each one "
                "before you take the next, and do not put them into a list"
            )
        _seed(*key, _AFTER_BATCH)

    def _find_optimizers(self) -> list[Gradients]:
        own = set(map(id, self._model.parameters()))
        for one in registry[:]:
            one.refresh_params()
        found = [one for one in registry[:] if own & set(map(id, one.owned))]
        if not found:
            raise ValueError(
                "hvd.ReproducibleLoader's model needs one of hvd.optim, or hvd.DistributedOptimizer"
            )
        for reducer in (one.reducer for one in found):
            if (
                reducer.op != Average
                or reducer.options.compression
                or reducer.compressor
                or len(reducer.process_set.members()) != world.size()
            ):
                raise ValueError(
                    "hvd.ReproducibleLoader averages over all ranks with no rounding, so give the "
                    "optimizer no op, compression or process_set"
                )
        return found

    def _check_modules(self) -> None:
        if torch.get_num_threads() != self._threads:
            raise ValueError(
                f"PyTorch now has {torch.get_num_threads()} threads, and results depend on that "
                "number; give it to hvd.ReproducibleLoader as `threads`"
            )
        for name, module in self._model.named_modules():
            if not isinstance(module, _NormBase) or not module.training:
                continue
            if isinstance(module, (SyncBatchNorm, nn.SyncBatchNorm)) or module.track_running_stats:
                raise ValueError(
                    f"the statistics of {name!r}, a {type(module).__name__}, would depend on the "
                    "number of ranks; use GroupNorm, or a layer that is not synchronized and has "
                    "track_running_stats=False, or call eval() on it"
                )

    def _buffer_checksums(self) -> dict[str, torch.Tensor]:
        """A buffer that is not in the state_dict is taken to be a cache."""
        saved = self._model.state_dict(keep_vars=True).values()
        ids = set(map(id, saved))
        return {name: checksum(one) for name, one in self._model.named_buffers() if id(one) in ids}
