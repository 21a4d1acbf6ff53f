"""One rank that times a Keras step on TensorFlow, with Halay or MultiWorkerMirroredStrategy."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

RANK, BATCH = int(os.environ["HALAY_RANK"]), 32


def step_ms(train: Callable[[int], object], steps: int) -> float:
    """`train` takes a number of steps. Its first call also traces them, and is left out."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        train(steps)
        times.append(1e3 * (time.perf_counter() - start) / steps)
    return statistics.median(times[1:])


def loop_ms(step: Callable[[], object], steps: int) -> float:
    compiled = tf.function(step)
    return step_ms(lambda count: [compiled() for _ in range(count)], steps)


def make_model(layers: int, width: int) -> Any:
    keras.utils.set_random_seed(0)
    dense = [keras.layers.Dense(width, "tanh") for _ in range(layers)]
    return keras.Sequential([keras.Input((width,)), *dense])


def make_step(model: Any, rows: tf.Tensor, wrap_tape: Callable[[Any], Any]) -> Callable[[], None]:
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(rows) - rows))
        optimizer.apply(wrap_tape(tape).gradient(loss, model.trainable_variables))

    return step


def time_halay(layers: int, width: int, steps: int) -> dict[str, float]:
    import halay.tensorflow as hvd

    hvd.init()
    model, rows = make_model(layers, width), tf.random.normal((BATCH, width), seed=RANK)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
    data = tf.data.Dataset.from_tensors((rows, rows)).repeat()
    return {
        "fit": step_ms(lambda count: model.fit(data, steps_per_epoch=count, verbose=0), steps),
        "tape": loop_ms(make_step(model, rows, hvd.DistributedGradientTape), steps),
    }


def time_mirrored(layers: int, width: int, steps: int, ports: list[int], pack: int) -> float:
    """Keras's optimizer sums the gradients itself under a strategy."""
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    task = {"type": "worker", "index": RANK}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=pack)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    rows = tf.random.normal((BATCH, width), seed=RANK)
    with strategy.scope():
        step = make_step(make_model(layers, width), rows, lambda tape: tape)
    return loop_ms(lambda: strategy.run(step), steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "layers", "width", "steps":
        parser.add_argument(name, type=int)
    parser.add_argument("--ports", type=int, nargs=2, help="time the strategy, on these ports")
    parser.add_argument("--pack", type=int, default=0, help="the strategy's bytes_per_pack")
    arguments = parser.parse_args()
    sizes = arguments.layers, arguments.width, arguments.steps
    if arguments.ports:
        times = {"mirrored": time_mirrored(*sizes, arguments.ports, arguments.pack)}
    else:
        times = time_halay(*sizes)
    if RANK == 0:
        print(*(f"{name}={value:.3f}" for name, value in times.items()))


if __name__ == "__main__":
    main()
