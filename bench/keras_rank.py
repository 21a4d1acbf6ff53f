"""One rank that times Keras's steps under Halay and under MultiWorkerMirroredStrategy, in turn.

Keras 3's `fit` fails under that strategy, so the strategy runs only the leaner loop with a tape.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from harness import medians

import halay.tensorflow as hvd

BATCH, ROUNDS = 32, 7


def make_strategy(bytes_per_pack: int) -> Any:
    with socket.create_server(("localhost", 0)) as server:
        addresses = hvd.allgather_object(f"localhost:{server.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack)
    return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def make_model(layers: int, width: int) -> Any:
    keras.utils.set_random_seed(0)
    dense = [keras.layers.Dense(width, "tanh") for _ in range(layers)]
    return keras.Sequential([keras.Input((width,)), *dense])


def fit_timer(model: Any, rows: tf.Tensor, steps: int) -> Callable[[], float]:
    """Returns a function that times an epoch, without the start and the end of `fit`."""
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
    data, marks = tf.data.Dataset.from_tensors((rows, rows)).repeat(), []
    mark = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(time.perf_counter()))

    def seconds() -> float:
        model.fit(data, epochs=2, steps_per_epoch=steps, callbacks=[mark], shuffle=False, verbose=0)
        return marks[-1] - marks[-2]

    return seconds


def loop_timer(model: Any, rows: tf.Tensor, steps: int, strategy: Any) -> Callable[[], float]:
    """With no strategy, Halay's tape averages. Under one, Keras's optimizer sums the gradients."""
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(rows) - rows))
        wrapped = tape if strategy else hvd.DistributedGradientTape(tape)
        optimizer.apply(wrapped.gradient(loss, model.trainable_variables))

    compiled = tf.function((lambda: strategy.run(step)) if strategy else step)

    def seconds() -> float:
        compiled()
        start = time.perf_counter()
        for _ in range(steps):
            compiled()
        return time.perf_counter() - start

    return seconds


def main() -> None:
    layers, width, steps, bytes_per_pack = map(int, sys.argv[1:])
    hvd.init()
    strategy = make_strategy(bytes_per_pack)
    rows = tf.random.normal((BATCH, width), seed=hvd.rank())
    timers = {
        "fit": fit_timer(make_model(layers, width), rows, steps),
        "tape": loop_timer(make_model(layers, width), rows, steps, None),
    }
    with strategy.scope():
        timers["mirrored"] = loop_timer(make_model(layers, width), rows, steps, strategy)
    times = medians(
        [{name: 1e3 * one() / steps for name, one in timers.items()} for _ in range(ROUNDS)]
    )
    if hvd.rank() == 0:
        print(*(f"{name}={value:.3f}" for name, value in times.items()))


if __name__ == "__main__":
    main()
