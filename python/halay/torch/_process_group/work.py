"""Presents named collectives as torch.distributed's Work objects."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.futures import Future

from halay._core import handles
from halay.torch._callers import is_called_by_autograd_engine


def _dense_parts(tensors: list[Tensor]) -> list[Tensor]:
    pairs = ([one._indices(), one._values()] if one.is_sparse else [one] for one in tensors)
    return [part for pair in pairs for part in pair if part.numel()]


def _on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[Any]:
    # torch.cuda.stream(None) would start CUDA.
    return torch.cuda.stream(stream) if stream else nullcontext()


class WorkQueue:
    """A group's unfinished operations. As with NCCL, they appear to run in the order of the calls.

    The library may run them in any order, and some outputs are written only when they finish. So a
    wait also finishes the earlier operations, and one that shares memory with them starts after.
    """

    def __init__(self) -> None:
        self.pending: list[Work] = []
        # These were finished for a later operation. In older releases of PyTorch, C++ does not keep
        # a Work's Python object alive, and would wait for ever without it.
        self.finished_early: deque[Work] = deque(maxlen=8)
        self._stream: torch.cuda.Stream | None = None

    def start(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        submit: Callable[[], int],
        write_outputs: Callable[[Any], object],
    ) -> Work:
        """`submit` returns a handle, and `write_outputs` later gets that handle's result."""
        tensors = _dense_parts([*inputs, *outputs])
        storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        for earlier in self.pending[:]:
            if not storages.isdisjoint(earlier.storages):
                earlier.finish()
                self.finished_early.append(earlier)
        stream = None
        if on_gpu := [tensor for tensor in tensors if tensor.is_cuda]:
            # The group has a stream of its own, so that only a wait holds up the program's stream.
            stream = self._stream = self._stream or torch.cuda.Stream(on_gpu[0].device)
            stream.wait_stream(torch.cuda.current_stream(stream.device))
            for tensor in on_gpu:
                tensor.record_stream(stream)
        with _on_stream(stream), torch.no_grad():
            work = Work(self, submit(), write_outputs, outputs, storages, stream)
        self.pending.append(work)
        return work


class Work(dist.Work):
    def __init__(
        self,
        queue: WorkQueue,
        handle: int,
        write_outputs: Callable[[Any], object],
        outputs: list[Tensor],
        storages: set[int],
        stream: torch.cuda.Stream | None,
    ) -> None:
        super().__init__()
        self._queue, self._handle, self._write_outputs = queue, handle, write_outputs
        self._outputs, self.storages, self._stream = outputs, storages, stream
        # The lock is reentrant, because a signal handler may call a collective during a wait.
        self._lock = threading.RLock()
        self._is_finished = False
        self._error: BaseException | None = None

    def finish(self) -> None:
        """Waits for this operation alone. An error is raised here, since nothing else may wait."""
        with self._lock:
            if self._is_finished:
                return
            self._is_finished = True
            try:
                # Inference mode allows writes to any tensor, even to one made in that mode.
                with _on_stream(self._stream), torch.inference_mode():
                    self._write_outputs(handles.synchronize(self._handle))
            except BaseException as error:
                self._error = error
                raise
            finally:
                self._queue.pending.remove(self)

    def _with_earlier(self) -> list[Work]:
        pending = self._queue.pending[:]
        return pending[: pending.index(self) + 1] if self in pending else []

    def _is_ready(self) -> bool:
        with self._lock:
            return self._is_finished or handles.poll(self._handle)

    def wait(self, timeout: object = None) -> bool:
        for work in self._with_earlier():
            work.finish()
            if work is not self:
                self._queue.finished_early.append(work)
        if self._error:
            raise self._error
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        return True

    def is_completed(self) -> bool:
        return all(work._is_ready() for work in self._with_earlier()) and self.wait()

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        """Waits for the operation, so that the future's callbacks run in the calling thread.

        On another thread, their collectives would come in a different order on each rank. DDP's own
        reducer needs its futures only as the backward pass ends, so there the wait is put off.
        """
        future: Future[Any] = Future(devices=[self._stream.device] if self._stream else None)

        def complete() -> None:
            with _on_stream(self._stream):
                self.wait()
                future.set_result(self._outputs)

        if is_called_by_autograd_engine():
            Variable._execution_engine.queue_callback(complete)
        else:
            complete()
        return future
