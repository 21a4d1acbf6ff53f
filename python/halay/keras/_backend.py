"""Imports Keras 3, and Halay's modules for the framework that Keras runs on.

`framework_api` is halay.torch, halay.tensorflow or halay.jax.
`backend` is one of the modules _on_torch, _on_tensorflow and _on_jax. Each of them has:

- Reducer, a GradientReducer;
- broadcast_variables(variables, root_rank);
- call_once_built(model, function), which calls function() before the batch that is beginning, at a
  point where the model has its variables;
- bind_gpu(variables, context), which prepares the context for a halay_optimizer;
- intercept_batches(model, function). After it, `fit` calls function(batches, train) in place of the
  model's train_function. Both `function` and train(batches) take a list, and return the logs.
"""

from importlib import import_module

import keras

if int(keras.__version__.split(".")[0]) < 3:
    raise ImportError(f"halay.keras needs Keras 3, but this is Keras {keras.__version__}")
_name = keras.backend.backend()
if _name not in ("torch", "tensorflow", "jax"):
    raise ImportError(f"halay.keras needs KERAS_BACKEND=tensorflow, jax or torch, not {_name}")

framework_api = import_module(f"halay.{_name}")
backend = import_module(f"halay.keras._on_{_name}")

__all__ = ["backend", "framework_api", "keras"]
