"""horovod.tensorflow.keras's interface, which is halay.keras with Keras on TensorFlow."""

import sys as _sys

import keras as _keras

from halay.keras import *  # noqa: F403
from halay.keras import callbacks, elastic

if _keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"halay.tensorflow.keras needs Keras on TensorFlow, not on {_keras.backend.backend()}; "
        "set KERAS_BACKEND=tensorflow, or import halay.keras"
    )
_sys.modules.update({f"{__name__}.callbacks": callbacks, f"{__name__}.elastic": elastic})
