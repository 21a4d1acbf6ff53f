"""Starts an optimizer's allreduces during the backward pass, between GPUs or hosts.

The results go to memory of their own. If a further pass or zero_grad changes a gradient, its
bucket's result is dropped and the bucket is reduced again, so a wrong guess costs only time.
"""

from __future__ import annotations

import weakref
from contextlib import suppress

import torch
from torch import Tensor

from halay._core import handles, world
from halay._core.errors import HorovodInternalError
from halay.torch._autograd import collectives
from halay.torch._gradients import Gradients
from halay.torch._intents import sum_integers
from halay.torch._lazy import no_dispatch
from halay.torch._reducer import dense_gradient, store
from halay.torch._tensor_lists import increment_versions, may_have_aliases

# Names do not tell the order of a backward pass, so a bucket may have to wait for its end. Buckets
# are therefore small, and the engine fuses those that are ready together.
_BUCKET_BYTES = 256 << 10
# These are the allreduces of dropped optimizers, which hold memory until they are synchronized.
_abandoned: list[int] = []


class _Bucket:
    def __init__(self, name: str, params: list[Tensor]) -> None:
        self.name, self.params = name, params
        self.awaited: set[int] = set()  # the ids of the parameters that are not ready
        self.streams: set[torch.cuda.Stream] = set()  # on which the gradients were computed
        self.handle: int | None = None
        self.sent: list[tuple[Tensor, Tensor | None, int]] = []  # parameter, gradient, version

    def is_stale(self) -> bool:
        return any(
            param.grad is not grad or (grad is not None and grad._version != version)
            for param, grad, version in self.sent
        )

    def trained(self) -> list[Tensor]:
        return [param for param in self.params if param.requires_grad] or self.params

    def digest(self) -> int:
        """Tells which parameters this rank has sent or would send. Ranks may freeze other ones."""
        chosen = set(map(id, [param for param, *_ in self.sent] or self.trained()))
        return hash(tuple(id(param) in chosen for param in self.params)) % (1 << 40)

    def finish(self, is_valid: bool) -> list[tuple[Tensor, Tensor]]:
        """Returns pairs of a parameter and its result."""
        sent, handle, self.sent, self.handle = self.sent, self.handle, [], None
        self.awaited, self.streams = set(), set()
        if handle is not None and is_valid:
            return [(param, one) for (param, *_), one in zip(sent, handles.synchronize(handle))]
        # The ranks may have sent different groups. Any graver error fails the next operation too.
        with suppress(HorovodInternalError):
            if handle is not None:
                handles.synchronize(handle)
        return []


def _free_abandoned(context: world.Context) -> None:
    """This never waits, because another rank may never start such an allreduce."""
    for handle in _abandoned[:]:
        if handle not in context.pending or handles.poll(handle):
            _abandoned.remove(handle)
            with suppress(HorovodInternalError):
                handles.synchronize(handle)


def _can_swap_memory(grad: Tensor, result: Tensor) -> bool:
    is_plain = grad.is_cpu and not grad.is_sparse and not grad.requires_grad
    return is_plain and grad.stride() == result.stride() and not may_have_aliases(grad)


def _take_result(param: Tensor, result: Tensor) -> None:
    """On a CPU, a gradient whose memory nothing else uses takes the result's, to spare a copy."""
    grad = param.grad
    if grad is not None and _can_swap_memory(grad, result):
        grad.data = result
        increment_versions([grad])
    else:
        store(param, result)


def is_worthwhile(context: world.Context) -> bool:
    """Within one host's CPUs, an early allreduce would only take the backward pass's cores."""
    return context.gpu >= 0 or world.size() > world.local_size()


class EarlyAllreduces:
    def __init__(self, gradients: Gradients, groups: int | list[list[Tensor]] | None) -> None:
        self.gradients, self.groups = gradients, groups
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[int, _Bucket] = {}
        self._edit_count = -1
        weakref.finalize(gradients.optimizer(), self._abandon).atexit = False
        _free_abandoned(gradients.context)

    def _abandon(self) -> None:
        _abandoned.extend(one.handle for one in self._buckets if one.handle is not None)

    def has_started(self) -> bool:
        return any(one.handle is not None for one in self._buckets)

    def prepare(self) -> bool:
        """Returns whether gradients may travel during a pass. No bucket may be in flight."""
        gradients = self.gradients
        # A program's own compressor may keep state, so it must see each gradient only once.
        if (
            gradients.reducer.compressor
            or not gradients.has_peers
            or not is_worthwhile(gradients.context)
        ):
            return False
        gradients.finish_overlap = self.finish
        if self._edit_count != gradients.edit_count:
            self._make_buckets()
        return True

    def _make_buckets(self) -> None:
        gradients = self.gradients
        self._edit_count = gradients.edit_count
        self._buckets = [
            _Bucket(f"{gradients.name_of(params[0])} of optimizer {gradients.number}", params)
            for params in self._split(gradients.params)
            if params
        ]
        self._bucket_of = {id(param): one for one in self._buckets for param in one.params}

    def _split(self, params: list[Tensor]) -> list[list[Tensor]]:
        groups = self.groups
        if isinstance(groups, int):
            cuts = [len(params) * i // groups for i in range(groups + 1)]
            return [params[start:end] for start, end in zip(cuts, cuts[1:])]
        chosen = {id(param): index for index, group in enumerate(groups or []) for param in group}
        buckets: dict[object, list[Tensor]] = {}
        small_bytes = 0
        for param in params:
            size = param.numel() * param.element_size()
            if id(param) in chosen:
                key = "group", chosen[id(param)]
            elif size >= _BUCKET_BYTES:
                key = "alone", id(param)
            else:
                small_bytes += size
                key = "small", small_bytes // _BUCKET_BYTES
            buckets.setdefault(key, []).append(param)
        return list(buckets.values())

    def on_ready(self, param: Tensor) -> None:
        bucket = self._bucket_of.get(id(param))
        if bucket is None or bucket.handle is not None:
            return
        bucket.awaited = bucket.awaited or {id(one) for one in bucket.params if one.requires_grad}
        bucket.awaited.discard(id(param))
        if param.is_cuda:
            bucket.streams.add(torch.cuda.current_stream(param.device))
        if bucket.awaited:
            return
        # A sparse gradient is gathered later. After zero_grad, the others may be missing again.
        grads = [one.grad for one in bucket.params if one.requires_grad]
        with no_dispatch():
            if all(grad is not None and not grad.is_sparse for grad in grads):
                self._start(bucket)

    def _start(self, bucket: _Bucket) -> None:
        reducer = self.gradients.reducer
        for stream in bucket.streams if len(bucket.streams) > 1 else ():
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        params = bucket.trained()
        grads = [param.grad for param in params]
        bucket.sent = [(p, g, 0 if g is None else g._version) for p, g in zip(params, grads)]
        bucket.handle = collectives.start_group(
            reducer.options._replace(in_place=False, is_speculative=True),
            list(map(dense_gradient, params)),
            bucket.name,
            reducer.process_set,
        )

    def finish(self, drops_results: bool) -> set[int]:
        """Collective. Ends the buckets that any rank has started; see Gradients.finish_overlap."""
        buckets = self._buckets
        flags = [int(one.handle is not None) for one in buckets]
        flags += [int(one.is_stale()) for one in buckets]
        digests = [one.digest() for one in buckets]
        name = f"which buckets of optimizer {self.gradients.number} have started"
        counts = sum_integers(flags + digests, name, self.gradients.process_set)
        for bucket, starters in zip(buckets, counts):
            if starters and bucket.handle is None:
                self._start(bucket)
        done, count = set(), len(buckets)
        ranks = len(self.gradients.process_set.members())
        for i, bucket in enumerate(buckets):
            is_valid = not counts[count + i] and counts[2 * count + i] == ranks * digests[i]
            for param, result in bucket.finish(is_valid and not drops_results):
                _take_result(param, result)
                done.add(id(param))
        return done

    def end_join(self) -> None:
        """In hvd.join(), every started bucket has run, and other ranks may have made new ones."""
        for bucket in self._buckets:
            bucket.finish(False)
        self.gradients.refresh_params()
        self.prepare()
