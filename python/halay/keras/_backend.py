"""Imports Keras, and checks that it is Keras 3 with the PyTorch backend."""

_ADVICE = "halay.keras needs Keras 3 on PyTorch: set KERAS_BACKEND=torch before importing keras"

try:
    import keras
except ModuleNotFoundError as error:
    if error.name == "keras":
        raise
    raise ImportError(f"{_ADVICE}; Keras now looks for {error.name}") from error

if int(keras.__version__.split(".")[0]) < 3 or keras.backend.backend() != "torch":
    raise ImportError(f"{_ADVICE}; this is Keras {keras.__version__} on {keras.backend.backend()}")

__all__ = ["keras"]
