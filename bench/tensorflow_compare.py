"""Times TensorFlow and JAX beside halay.numpy, and Keras beside MultiWorkerMirroredStrategy."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from harness import HERE, run, target, workload_path

LAUNCHER = [Path(sys.executable).with_name("halayrun"), "--no-tag-output", "-np", 2, sys.executable]
AVERAGES = {
    "numpy": "`halay.numpy`",
    "numpy_in_place": "`halay.numpy`, in place",
    "tensorflow": "`halay.tensorflow`, eagerly",
    "tensorflow_graph": "`halay.tensorflow`, in `tf.function`",
    "jax": "`halay.jax`, eagerly",
    "jax_donated": "`halay.jax`, under `jit`, donated",
    "jax_jit": "`halay.jax`, under `jit`, not donated",
}
# Each model is a stack of square dense layers: how many, how wide, and the steps to time.
MODELS = [(4, 64, 300), (100, 128, 20), (24, 1024, 4)]
# The strategy is timed with each of these values of bytes_per_pack, and its best run counts.
PACK_BYTES = 0, 1 << 22


def main() -> None:
    os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="2")
    times = run(*LAUNCHER, HERE / "averaging_rank.py", workload_path("bert-base"))
    print("| averaging bert-base's gradients | time | ratio | target |\n|---|---|---|---|")
    for name, title in AVERAGES.items():
        ratio = times[name] / times["numpy"]
        verdict = "" if "numpy" in name else target("1.5x", ratio <= 1.5)
        print(f"| {title} | {times[name]:.0f} ms | {ratio:.2f}x | {verdict} |")

    print("\n| layers | mirrored | Halay, the same loop | Halay, `fit` |\n|---|---|---|---|")
    for layers, width, steps in MODELS:
        command = [*LAUNCHER, HERE / "keras_rank.py", layers, width, steps]
        runs = [run(*command, size) for size in PACK_BYTES]
        times = min(runs, key=lambda one: one["mirrored"] / one["tape"])
        cells = [
            f"{times[name]:.2f} ms, " + target("ahead", times[name] < times["mirrored"])
            for name in ("tape", "fit")
        ]
        print(f"| {layers} of width {width} | {times['mirrored']:.2f} ms |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
