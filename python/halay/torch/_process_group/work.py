"""Presents named collectives as torch.distributed's Work objects, which complete in order."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from halay._core import handles, world

_THREAD_NAME = "halay future"


class WorkQueue:
    """A group's unfinished operations. As with NCCL, waiting for one waits for all before it."""

    def __init__(self) -> None:
        self.pending: deque[Work] = deque()
        self.lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    def start(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        submit: Callable[[], int],
        write_outputs: Callable[[Any], object],
    ) -> Work:
        """`submit` returns a handle, and `write_outputs` later gets that handle's result."""
        on_gpu = [tensor for tensor in [*inputs, *outputs] if tensor.is_cuda]
        stream = None
        if on_gpu:
            # The group has a stream of its own, so that only a wait holds up the program's stream.
            stream = self._stream = self._stream or torch.cuda.Stream(on_gpu[0].device)
            stream.wait_stream(torch.cuda.current_stream(stream.device))
            for tensor in on_gpu:
                for dense in (
                    [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]
                ):
                    dense.record_stream(stream)
        with _on_stream(stream), torch.no_grad():
            work = Work(self, submit(), write_outputs, outputs, stream)
        self.pending.append(work)
        return work


class Work(dist.Work):
    def __init__(
        self,
        queue: WorkQueue,
        handle: int,
        write_outputs: Callable[[Any], object],
        outputs: list[Tensor],
        stream: torch.cuda.Stream | None,
    ) -> None:
        super().__init__()
        self._queue, self._handle, self._write_outputs = queue, handle, write_outputs
        self._outputs, self._stream = outputs, stream
        self._is_done = False
        self._error: BaseException | None = None
        self._future: Future[list[Tensor]] | None = None

    def _finish(self) -> None:
        try:
            # Inference mode allows writes to any tensor, even to one that was made in that mode.
            with _on_stream(self._stream), torch.inference_mode():
                self._write_outputs(handles.synchronize(self._handle))
        except BaseException as error:
            self._error = error
            raise
        finally:
            self._is_done = True

    def wait(self, timeout: object = None) -> bool:
        while not self._is_done:
            with self._queue.lock:
                if not self._is_done:
                    self._queue.pending.popleft()._finish()
        if self._error:
            raise self._error
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        return True

    def is_completed(self) -> bool:
        pending = self._queue.pending
        if self._queue.lock.acquire(blocking=False):
            try:
                while not self._is_done and handles.poll(pending[0]._handle):
                    pending.popleft()._finish()
            finally:
                self._queue.lock.release()
        return self._is_done and self.wait()

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        """DDP waits for this future in C++, so another thread has to complete it."""
        if self._future is None:
            future: Future[Any] = Future(devices=[self._stream.device] if self._stream else None)
            # C++ would take set_exception's error for a result, but it sees a callback's as one.
            self._future = future.then(Future.value)
            if world.mpi_threads_supported():
                threading.Thread(None, self._complete, _THREAD_NAME, [future], daemon=True).start()
            else:
                self._complete(future)
        return self._future

    def _complete(self, future: Future[Any]) -> None:
        with _on_stream(self._stream):
            try:
                self.wait()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._outputs)


@contextmanager
def _on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    # The device is set first, or a new thread would create a CUDA context on GPU 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


@atexit.register
def _let_threads_end() -> None:
    """A daemon thread that is still inside PyTorch as Python ends would abort the process."""
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(0.2)
