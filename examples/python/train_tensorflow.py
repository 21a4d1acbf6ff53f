"""A GradientTape loop, as under Horovod: halayrun -np 2 python train_tensorflow.py"""

import keras
import numpy as np
import tensorflow as tf

import halay.tensorflow as hvd

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

# Each rank has its own points, labelled by whether they lie within a ring.
points = np.random.default_rng(hvd.rank()).uniform(-2, 2, (2048, 2)).astype("float32")
labels = (abs(np.linalg.norm(points, axis=1) - 1.3) < 0.5).astype(int)
batches = tf.data.Dataset.from_tensor_slices((points, labels)).batch(32).repeat(5)

layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu"), keras.layers.Dense(2)]
model = keras.Sequential([keras.Input((2,)), *layers])
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras.optimizers.AdamW(0.01)
optimizer.build(model.trainable_variables)
hvd.broadcast_variables([*model.variables, *optimizer.variables], root_rank=0)


def step(inputs: tf.Tensor, targets: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        loss = cross_entropy(targets, model(inputs, training=True))
    grads = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply(grads)


compiled_step = tf.function(step)
for inputs, targets in batches:
    compiled_step(inputs, targets)

accuracy = hvd.allreduce(np.mean(np.argmax(model(points), 1) == labels))
if hvd.rank() == 0:
    print(f"accuracy={accuracy:.4f}")
