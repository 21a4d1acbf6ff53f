"""Has every rank take part when one of them reads a gradient, or tests one for None."""

from __future__ import annotations

import threading

from halay._core.errors import HorovodInternalError
from halay._core.process_sets import ProcessSet
from halay.torch import _intents
from halay.torch._hooks import registry
from halay.torch._intents import READ, REQUESTS, TEST_FOR_NONE, WAIT, Flag, Intent
from halay.torch._lazy import current_pass


def exchange_and_take_part(own: Intent, process_set: ProcessSet) -> list[Intent]:
    """Collective. If any ranks read or test a gradient, all take part in one such request."""
    intents = _intents.exchange(own, process_set)
    # The rank with the fewest passes goes first, since it may still make gradients.
    requests = [one for action in (TEST_FOR_NONE, READ) for one in intents if one.action == action]
    first = min(requests, key=lambda one: one.detail, default=None)
    if first is None:
        return intents
    if any(one.flags & Flag.IS_IN_PASS for one in intents):
        raise HorovodInternalError(
            "a rank reads a gradient while another waits for it in a collective inside backward(); "
            "read gradients on every rank, or after the last backward pass"
        )
    for one in registry[:]:
        if one.number == first.optimizer and one.process_set is process_set and one.context.is_open:
            one.take_part(first, intents)
            return intents
    exchange_for_read(Flag.LACKS_OPTIMIZER, 0, process_set)
    return intents


def exchange_for_read(flags: int, sample_weight: float, process_set: ProcessSet) -> list[Intent]:
    """Collective. A rank's first intent may describe another optimizer than the one read."""
    intents = _intents.exchange(Intent(WAIT, 0, flags, 0, sample_weight), process_set)
    if _intents.all_flags(intents) & Flag.LACKS_OPTIMIZER:
        raise HorovodInternalError(
            "a rank reads the gradients of an optimizer that another rank does not have; "
            "make and keep each optimizer on every rank"
        )
    return intents


def take_part_while_waiting(process_set: ProcessSet) -> bool:
    """Runs when another rank's intent holds up a collective. Returns whether it was a read."""
    is_in_pass = current_pass() != -1
    if not is_in_pass and threading.current_thread() is not threading.main_thread():
        return False
    intents = exchange_and_take_part(Intent(WAIT, 0, Flag.IS_IN_PASS * is_in_pass), process_set)
    return any(one.action in REQUESTS for one in intents)
