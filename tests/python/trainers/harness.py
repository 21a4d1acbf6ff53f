"""Runs a module's cases with Halay, or with the plain framework in one process.

The arguments are the number of ranks, or "plain"; the folder of another run, whose checkpoints must
load too; and the cases, by default all. Every rank saves each case's results in the working
folder.
"""

import sys
from pathlib import Path

import torch

IS_PLAIN = sys.argv[1] == "plain"
SIZE = 1 if IS_PLAIN else int(sys.argv[1])
OTHER_FOLDER = Path(sys.argv[2])
BATCH = 6 // SIZE  # The global batch is the same on 1, 2 and 3 ranks.


def run_cases(cases):
    for name in sys.argv[3:] or cases:
        results = cases[name](name)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        torch.save(results, f"{name}.{rank}.pt")


def expect_class(optimizer, is_fused):
    if not IS_PLAIN:
        import halay.torch as hvd

        assert isinstance(optimizer, hvd.optim.FusedOptimizer) == is_fused
        assert hasattr(optimizer, "synchronize")
        assert SIZE == 1 or torch.distributed.get_backend() == "halay"


def count_reads():
    """Returns a list that grows whenever the gradients are averaged outside a fused step."""
    reads = []
    if not IS_PLAIN:
        from halay.torch._reducer import Reducer

        run = Reducer.run
        Reducer.run = lambda *arguments: reads.append(run(*arguments))
    return reads
