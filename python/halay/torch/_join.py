"""hvd.join for PyTorch."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from halay._core import handles, world
from halay.torch._hooks import registry


def join(device: int = -1) -> int:
    """Contributes zeros to collectives until all ranks have joined. Returns the last to join.

    A rank with no GPU yet binds to `device`, or else to PyTorch's current GPU if CUDA has started.
    """
    context = world.context_to_communicate()
    if device >= 0 or torch.cuda.is_initialized():
        context.bind_gpu(device if device >= 0 else torch.cuda.current_device())
    optimizers = [one.optimizer() for one in registry[:] if one.context is context]
    with ExitStack() as stack:
        for optimizer in filter(None, optimizers):
            stack.enter_context(optimizer._while_joined())
        return handles.join()
