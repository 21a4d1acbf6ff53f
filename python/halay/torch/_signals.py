"""Puts off signal handlers that call collectives, until all ranks can run them together."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable
from typing import Any

import torch

from halay._core.reductions import Max
from halay.torch._autograd import collectives


class DeferredHandlers:
    """Until `close`, a signal is only noted. Every rank must give the same signals."""

    def __init__(self, signals: Iterable[int]) -> None:
        self._signals = list(signals)
        self._received: set[int] = set()
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return  # Only that thread may set handlers.
        for number in self._signals:
            if callable(signal.getsignal(number)):
                self._handlers[number] = signal.signal(number, lambda n, _: self._received.add(n))

    def run(self) -> None:
        """Collective. Every rank runs the handler of each signal that any rank has received."""
        own = torch.tensor([number in self._received for number in self._signals], device="cpu")
        everyones = collectives.allreduce(own, name="received signals", op=Max).tolist()
        for number, was_received in zip(self._signals, everyones):
            if was_received and number in self._handlers:
                self._received.discard(number)
                self._handlers[number](number, None)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
