"""Horovod's reductions, by its numbers."""

from __future__ import annotations

Average, Sum, Adasum, Min, Max, Product = range(6)
# As halay_reduction has them.
_CODES = {Sum: 0, Average: 1, Min: 2, Max: 3, Product: 4}


def resolve_op(op: int | None, average: bool | None = None) -> int:
    if op is None:
        return Sum if average is not None and not average else Average
    if average is not None:
        raise ValueError("give either op or average, not both")
    return op


def reduction_code(op: int) -> int:
    if op in _CODES:
        return _CODES[op]
    if op == Adasum:
        raise NotImplementedError("Halay has no Adasum; use hvd.Average with a warm-up, or LAMB")
    raise ValueError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r}")
