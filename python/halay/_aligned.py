"""NumPy's collectives, with outputs that TensorFlow and XLA can use without a copy."""

from __future__ import annotations

import math

import numpy as np

from halay._core.collectives import Collectives
from halay.numpy import Array, NumpyAdapter

_ALIGNMENT_BYTES = 64


class _AlignedAdapter(NumpyAdapter):
    def empty(self, buffer: Array, shape: tuple[int, ...], stream: int | None = None) -> Array:
        memory = np.empty(math.prod(shape) * buffer.itemsize + _ALIGNMENT_BYTES, np.uint8)
        return np.ndarray(shape, buffer.dtype, memory, -memory.ctypes.data % _ALIGNMENT_BYTES)


aligned_collectives = Collectives(_AlignedAdapter())
