"""Horovod's reduction ops, with Horovod's values."""

Average, Sum, Adasum, Min, Max, Product = range(6)
# The halay_reduction value of each op.
_CODES = {Sum: 0, Average: 1, Min: 2, Max: 3, Product: 4}


def reduction_code(op: int) -> int:
    if op in _CODES:
        return _CODES[op]
    if op == Adasum:
        raise NotImplementedError("Halay has no Adasum; use hvd.Average with a warm-up, or LAMB")
    raise ValueError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r}")
