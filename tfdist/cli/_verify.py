"""A short parity check on the hardware that is there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

import tfdist
from tfdist.errors import Finding
from tfdist.hardware.description import Hardware

_BATCH_SIZE, _ROWS, _EPOCHS = 32, 141, 4  # five batches, of which the last is uneven
_BOUND = 1e-5
# TensorFlow cannot make a TPU multiply in more than bfloat16, which has 8 bits.
_BFLOAT16_BOUND = 2e-2


def verify(hardware: Hardware) -> tuple[dict[str, Any], list[Finding]]:
    x = np.random.default_rng(0).normal(size=(_ROWS, 6)).astype("float32")
    y = [x[:, :1] * x[:, 1:2], (x[:, 2:3] > 0).astype("float32")]
    arguments: dict[str, Any] = {"batch_size": _BATCH_SIZE, "epochs": _EPOCHS, "shuffle": False}
    stock, ours = _model(hardware), _model(hardware)
    with _full_precision(hardware):
        expected = stock.fit(x, y, verbose=0, **arguments).history["loss"]
        history = tfdist.fit(ours, x, y, verbose=0, **arguments)
    pairs = zip(
        [expected, *stock.get_weights()],
        [history.history["loss"], *ours.get_weights()],
        strict=True,
    )
    gaps = np.concatenate([np.abs(np.subtract(*pair)).ravel() for pair in pairs])
    distance = float(np.nan_to_num(gaps, nan=np.inf).clip(max=1e30).max())
    in_bfloat16 = (hardware.backend, hardware.reached) == ("tensorflow", "TPU")
    bound = _BFLOAT16_BOUND if in_bfloat16 else _BOUND
    steps = int(ours.optimizer.iterations.numpy())
    result = {"distance": distance, "bound": bound, "steps": steps, "plan": str(history.plan)}
    cause = f"A small model ended {distance:.1e} from Keras on one device; {bound:.0e} is allowed."
    fix = 'Train with strategy="single" for now, and report this with the output of this command.'
    return result, [] if distance <= bound else [Finding("verify-failed", "error", cause, fix)]


def _model(hardware: Hardware) -> keras.Model:
    """It has what data parallelism gets wrong: batch statistics, clipping and two outputs."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6,))
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(16, "tanh")(inputs))
    model = keras.Model(inputs, [keras.layers.Dense(1, kind)(hidden) for kind in (None, "sigmoid")])
    model.compile(
        keras.optimizers.SGD(0.05, momentum=0.9, global_clipnorm=1.0),
        ["mse", "binary_crossentropy"],
        jit_compile="auto" if hardware.xla_linked else False,
    )
    return model


@contextmanager
def _full_precision(hardware: Hardware) -> Iterator[None]:
    if hardware.backend == "jax":
        import jax

        with jax.default_matmul_precision("highest"):
            yield
    else:
        import tensorflow as tf

        was_on = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_on)
