"""Keras on any back end, with Horovod's callbacks: halayrun -np 2 python train_keras.py"""

import keras
import numpy as np

import halay.keras as hvd

hvd.init()
# On PyTorch, hvd.init() has chosen this rank's GPU already.
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
elif keras.backend.backend() == "jax":
    import jax

    jax.config.update("jax_cuda_visible_devices", str(hvd.local_rank()))

# Each rank has its own points, labelled by whether they lie within a ring.
points = np.random.default_rng(hvd.rank()).uniform(-2, 2, (2048, 2))
labels = abs(np.linalg.norm(points, axis=1) - 1.3) < 0.5

layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu"), keras.layers.Dense(2)]
model = keras.Sequential([keras.Input((2,)), *layers])
lr = 0.005 * hvd.size()
model.compile(
    hvd.DistributedOptimizer(keras.optimizers.AdamW(lr)),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(lr, warmup_epochs=2),
    hvd.callbacks.LearningRateScheduleCallback(lr, multiplier=0.5, start_epoch=2),
]
history = model.fit(points, labels.astype(int), epochs=5, callbacks=callbacks, verbose=0).history
if hvd.rank() == 0:
    print(f"accuracy={history['accuracy'][-1]:.4f}")
