"""A jitted loop with optax's LAMB: halayrun -np 2 python train_jax.py"""

from typing import Any

import jax
import numpy as np
import optax

import halay.jax as hvd

hvd.init()
jax.config.update("jax_cuda_visible_devices", str(hvd.local_rank()))

# Each rank has its own points, labelled by whether they lie within a ring.
generator = np.random.default_rng(hvd.rank())
points = generator.uniform(-2, 2, (2048, 2))
labels = (abs(np.linalg.norm(points, axis=1) - 1.3) < 0.5).astype(int)

shapes = (2, 64), (64, 64), (64, 2)
params = [
    (generator.normal(0, rows**-0.5, (rows, width)), np.zeros(width)) for rows, width in shapes
]
params = hvd.broadcast_parameters(params, root_rank=0)
optimizer = optax.chain(hvd.average_gradients(), optax.lamb(0.02))
state = optimizer.init(params)


def logits(params: Any, inputs: Any) -> Any:
    for weight, bias in params[:-1]:
        inputs = jax.nn.relu(inputs @ weight + bias)
    weight, bias = params[-1]
    return inputs @ weight + bias


def loss(params: Any, inputs: Any, targets: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, inputs), targets).mean()


def step(params: Any, state: Any, inputs: Any, targets: Any) -> Any:
    updates, state = optimizer.update(jax.grad(loss)(params, inputs, targets), state, params)
    return optax.apply_updates(params, updates), state


compiled_step = jax.jit(step)
for _ in range(5):
    for inputs, targets in zip(np.split(points, 64), np.split(labels, 64)):
        params, state = compiled_step(params, state, inputs, targets)

accuracy = hvd.allreduce((logits(params, points).argmax(1) == labels).mean())
if hvd.rank() == 0:
    print(f"accuracy={accuracy:.4f}")
