"""How a step runs on each kind of hardware."""

from __future__ import annotations

from typing import Any

import keras

from tfdist.engines.base import Engine
from tfdist.hardware.description import Hardware


def create_engine(
    model: keras.Model, hardware: Hardware, strategy: Any, compression: str | None = None
) -> Engine:
    """Return the engine for the hardware's backend. `strategy` is as the user gave it to `fit`."""
    if hardware.backend == "jax":
        from tfdist.engines.jax.engine import JaxEngine

        return JaxEngine(model, hardware, strategy, compression)
    from tfdist.engines.tf.engine import TensorFlowEngine

    return TensorFlowEngine(model, hardware, strategy, compression)
