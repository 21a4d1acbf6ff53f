"""One rank that averages a workload's gradients from NumPy, TensorFlow and JAX in turn."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import tensorflow as tf
from harness import medians
from torch_common import median_ms, read_shapes

import halay.jax
import halay.numpy as hvd
import halay.tensorflow

ROUNDS, STEPS = 3, 5


def max_over_ranks(value: float) -> float:
    return float(hvd.allreduce(np.array(value), name="time", op=hvd.Max))


def main() -> None:
    hvd.init()
    arrays = [np.full(shape, hvd.rank(), np.float32) for shape in read_shapes(Path(sys.argv[1]))]
    tensors, leaves = list(map(tf.constant, arrays)), list(map(jax.numpy.array, arrays))
    in_graph = tf.function(halay.tensorflow.grouped_allreduce)
    update = halay.jax.average_gradients().update
    jitted, donating = jax.jit(update), jax.jit(update, donate_argnums=0)

    def average_donated() -> None:
        leaves[:], _ = jax.block_until_ready(donating(leaves, ()))

    works: dict[str, Callable[[], object]] = {
        "numpy": lambda: hvd.grouped_allreduce(arrays),
        "numpy_in_place": lambda: hvd.grouped_allreduce_(arrays),
        "tensorflow": lambda: halay.tensorflow.grouped_allreduce(tensors),
        "tensorflow_graph": lambda: in_graph(tensors),
        "jax": lambda: jax.block_until_ready(update(leaves, ())),
        "jax_jit": lambda: jax.block_until_ready(jitted(leaves, ())),
        "jax_donated": average_donated,
    }
    rounds = [
        {
            name: median_ms(work, STEPS, "cpu", hvd.barrier, max_over_ranks)
            for name, work in works.items()
        }
        for _ in range(ROUNDS)
    ]
    if hvd.rank() == 0:
        print(*(f"{name}={time:.3f}" for name, time in medians(rounds).items()))


if __name__ == "__main__":
    main()
