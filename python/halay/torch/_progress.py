"""What the samplers and the optimizers of a process know of each other's progress."""

from __future__ import annotations

from typing import NamedTuple


class Batch(NamedTuple):
    """The batch that a sampler has most recently given to a training loop."""

    # This tells the batch from its neighbours, so that ranks can compare. 0 means unknown.
    number: int = 0
    is_from_unequal_shares: bool = False  # Some batch of its sampler does not divide evenly.


batch = Batch()
# This grows whenever one of Halay's optimizers takes or skips a step. Only its changes matter.
steps = 0
