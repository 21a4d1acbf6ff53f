"""The weighted mean of metrics over the ranks."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import SupportsFloat

from halay._core import world
from halay._core.library import c, check, create, encode


def average_metrics(
    metrics: Mapping[str, SupportsFloat], weight: SupportsFloat | Mapping[str, SupportsFloat] = 1
) -> dict[str, float]:
    """Collective. Returns each metric's mean over the ranks, which must all give the same names.

    Each value is this rank's mean over `weight` samples; a dict gives a weight for each metric. A
    value of weight 0 is ignored, even if it is NaN.
    """
    logs, mean, means = create(c.halay_logs_create), ctypes.c_double(), {}
    try:
        for name, value in metrics.items():
            own = weight[name] if isinstance(weight, Mapping) else weight
            check(c.halay_logs_add(logs, encode(name), _number(value), _number(own)))
        check(c.halay_logs_average(world.context_to_communicate().handle, logs))
        for name in metrics:
            check(c.halay_logs_get(logs, encode(name), ctypes.byref(mean)))
            means[name] = mean.value
    finally:
        c.halay_logs_destroy(logs)
    return means


def _number(value: SupportsFloat) -> float:
    """PyTorch warns when float() is given a loss that requires a gradient."""
    return float(value.item() if hasattr(value, "item") else value)
