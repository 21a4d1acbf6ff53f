"""Before ranks use their gradients, each tells the others what it is about to do.

A rank that reads a gradient needs every rank's local gradient, and the others learn of that here.
"""

from __future__ import annotations

import struct
from array import array
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

import torch

from halay._core import handles, world
from halay._core.operations import reduce_options
from halay._core.process_sets import ProcessSet
from halay._core.reductions import Sum
from halay.torch._autograd import collectives

# What a rank does. Each is worded to complete "rank 1 is ...", for error messages.
ACTIONS = (
    JOINED := "in hvd.join()",
    READ := "reading a gradient",
    TEST_FOR_NONE := "testing whether a gradient is None",
    READ_OLD := "reading a gradient from before step() or zero_grad()",
    WAIT := "waiting for a collective",
    STEP := "in step() or synchronize()",
    REPLACE := "averaging gradients that it has assigned",
    OTHER_CALL := "in another collective call of an optimizer, such as state_dict()",
)
# A rank with one of these actions needs the others, whatever they are doing.
REQUESTS = READ, TEST_FOR_NONE, READ_OLD
EXCHANGE_NAME = "step() or a read of the gradients"
_SUM = reduce_options(handles.ALLREDUCE, Sum, in_place=True)
# An intent travels as three int64. The first has fields with these numbers of values, and the
# others are the sample weight and the batch.
_WIRE_FORMAT = struct.Struct("qdq")
_FIELD_RANGES = 1 << 3, 1 << 23, 1 << 13, 1 << 24


class Flag:
    """The bits of Intent.flags."""

    IS_UNREDUCED = 1
    HAS_READ = 2
    HAS_READ_ALL = 4  # See Gradients.has_read_all.
    MAY_DIFFER = 8  # The reduced gradients may no longer be equal to the other ranks'.
    LACKS_OPTIMIZER = 16
    IS_IN_PASS = 32
    SKIPS_BATCH = 64
    HAS_UNWEIGHTED_PASS = 128
    LACKS_SAMPLE_WEIGHT = 256  # That pass was on a sampler's unequal shares.
    # The rest are for a fused step.
    HAS_MISSING_OR_NEW_GRADIENTS = 512
    HAS_CHANGED_READY_GRADIENTS = 1024
    HAS_OVERFLOWED = 2048
    HAS_STARTED_ALLREDUCES = 4096


class Intent(NamedTuple):
    action: str
    optimizer: int = 0  # its number, in order of creation
    flags: int = 0
    # For READ and TEST_FOR_NONE, this counts the backward passes since that optimizer's last step.
    # For READ_OLD it identifies the parameter, and for STEP the loss scale; 0 means unknown.
    detail: int = 0
    sample_weight: float = 0.0
    batch: int = 0  # see _progress.Batch.number


def _encode(intent: Intent) -> int:
    code = 0
    for value, limit in zip([ACTIONS.index(intent.action), *intent[1:4]], _FIELD_RANGES):
        code = code * limit + value % limit
    return code


@lru_cache(maxsize=256)
def _decode(code: int, sample_weight: float, batch: int) -> Intent:
    values: list[int] = []
    for limit in reversed(_FIELD_RANGES):
        code, value = divmod(code, limit)
        values.insert(0, value)
    action, optimizer, flags, detail = values
    return Intent(ACTIONS[action], optimizer, flags, detail, sample_weight, batch)


def sum_integers(values: list[int], name: str, process_set: ProcessSet) -> list[int]:
    """A rank in hvd.join() takes part in sums, with zeros, but in no other reduction."""
    if len(process_set.members()) == 1 or not values:
        return values
    sums = array("q", values)
    tensor = torch.frombuffer(sums, dtype=torch.int64)
    handles.synchronize(collectives.start(_SUM, tensor, name, process_set))
    return sums.tolist()


def exchange(own: Intent, process_set: ProcessSet) -> list[Intent]:
    """Returns each member's intent. This is an allgather, made of a sum so that ranks may join."""
    ranks = process_set.members()
    words, at = [0] * (3 * len(ranks)), 3 * ranks.index(world.rank())
    words[at : at + 3] = array("q", _WIRE_FORMAT.pack(_encode(own), own.sample_weight, own.batch))
    words = sum_integers(words, EXCHANGE_NAME, process_set)
    return [_decode(*fields) for fields in _WIRE_FORMAT.iter_unpack(array("q", words))]


def all_flags(intents: list[Intent]) -> int:
    return reduce(or_, (intent.flags for intent in intents))


def describe_difference(own: Intent, intents: list[Intent], process_set: ProcessSet) -> str:
    """Names a rank that does something else, or returns "" if all that have not joined agree."""
    for rank, other in zip(process_set.members(), intents):
        if other.action != JOINED and other[:2] != own[:2]:
            which = " of another optimizer" if other.action == own.action else ""
            return f"rank {world.rank()} is {own.action}, but rank {rank} is {other.action}{which}"
        if own.action == other.action == READ_OLD and own.detail != other.detail:
            return f"rank {world.rank()} is {own.action}, but rank {rank} that of another parameter"
    return ""
