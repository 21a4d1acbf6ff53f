"""Times TensorFlow and JAX beside halay.numpy, and Keras beside MultiWorkerMirroredStrategy."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path

from harness import HERE, Fields, run, target, workload_path

LAUNCHER = [Path(sys.executable).with_name("halayrun"), "--no-tag-output", "-np", 2, sys.executable]
AVERAGES = {
    "numpy": "`halay.numpy`",
    "numpy_in_place": "`halay.numpy`, in place",
    "tensorflow": "`halay.tensorflow`, eagerly",
    "tensorflow_graph": "`halay.tensorflow`, in `tf.function`",
    "jax": "`halay.jax`, eagerly",
    "jax_jit": "`halay.jax`, under `jit`",
}
# Each model is a stack of square dense layers: how many, how wide, and the steps to time.
MODELS = [(4, 64, 1000), (100, 128, 50), (24, 1024, 10)]
# The strategy is timed with each of these values of bytes_per_pack, and its best time counts.
PACK_BYTES = 0, 1 << 22


def free_port() -> int:
    with socket.create_server(("localhost", 0)) as server:
        return int(server.getsockname()[1])


def time_keras(*sizes: int) -> Fields:
    command = [*LAUNCHER, HERE / "keras_rank.py", *sizes]
    mirrored = min(
        run(*command, "--pack", pack, "--ports", free_port(), free_port())["mirrored"]
        for pack in PACK_BYTES
    )
    return run(*command) | {"mirrored": mirrored}


def main() -> None:
    os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="2")
    times = run(*LAUNCHER, HERE / "averaging_rank.py", workload_path("bert-base"))
    print("| averaging bert-base's gradients | time | ratio |\n|---|---|---|")
    for name, title in AVERAGES.items():
        print(f"| {title} | {times[name]:.0f} ms | {times[name] / times['numpy']:.2f}x |")
    print(target("At most 1.5x", max(times.values()) <= 1.5 * times["numpy"]))

    print("\n| layers | Halay, `fit` | Halay, tape | mirrored | ratio |\n|---|---|---|---|---|")
    ratios = []
    for layers, width, steps in MODELS:
        times = time_keras(layers, width, steps)
        ratios.append(times["mirrored"] / times["fit"])
        cells = " | ".join(f"{times[name]:.2f} ms" for name in ("fit", "tape", "mirrored"))
        print(f"| {layers} of width {width} | {cells} | {ratios[-1]:.2f}x |")
    print(target("Ahead of MultiWorkerMirroredStrategy", min(ratios) > 1))


if __name__ == "__main__":
    main()
