"""Choosing and loading Keras's backend."""

from __future__ import annotations

import importlib.util
import os
import sys

from tfdist.errors import HardwareError


def load_backend(requested: str | None = None) -> str:
    """Import Keras, on `requested` if given, and return the name of its backend."""
    if requested is not None:
        _require_supported(requested)
    if importlib.util.find_spec("tensorflow") is None:
        raise HardwareError(
            "TensorFlow is not installed, and tfdist trains on Keras's TensorFlow backend. "
            "Run `pip install tensorflow`."
        )
    if "keras" not in sys.modules:
        if requested is not None:
            os.environ["KERAS_BACKEND"] = requested
        _require_supported(os.environ.get("KERAS_BACKEND") or "tensorflow")

    import keras

    backend: str = keras.backend.backend()
    _require_supported(backend)
    return backend


def _require_supported(backend: str) -> None:
    if backend != "tensorflow":
        raise HardwareError(
            f'This release of tfdist does not run on the "{backend}" backend. Call '
            '`tfdist.setup(backend="tensorflow")` before `import keras`, in a new process.'
        )
