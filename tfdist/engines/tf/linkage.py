"""Support for TensorFlow builds that do not link XLA for the host, such as the TPU build."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tfdist.errors import CheckError, Finding
from tfdist.hardware.description import Hardware
from tfdist.model.internals import all_layers
from tfdist.model.watching import calls_watched, name_of
from tfdist.planning.step_checks import forced_xla


def jit_findings(model: keras.Model, hardware: Hardware) -> list[Finding]:
    if hardware.xla_linked or not model.jit_compile:
        return []
    where = "on the TPU" if hardware.reached == "TPU" else "without XLA"
    cause = (
        f"The model has jit_compile on, but this build of TensorFlow does not link XLA for "
        f"{hardware.first_device}. tfdist runs it {where}, and turns jit_compile off, so that the "
        "model's own methods work too."
    )
    fix = "To silence this, pass `jit_compile=False` to `model.compile`."
    return [Finding("jit-compile-off", "warning", cause, fix)]


def turn_jit_off(model: keras.Model) -> None:
    model.jit_compile = False
    # Keras has kept whatever it traced for a call that failed.
    model.train_function = model.test_function = model.predict_function = None


@contextmanager
def naming_who_forces_xla(model: keras.Model, hardware: Hardware) -> Iterator[None]:
    """Turn an eager step's XLA linkage error into a CheckError that names the layer.

    An eager step has no graph to check beforehand.
    """
    culprits = []

    def around(layer: keras.Layer, call: Callable[[], Any], _: Any) -> Any:
        try:
            return call()
        except Exception:
            culprits.append(name_of(layer))
            raise

    try:
        with calls_watched([] if hardware.xla_linked else all_layers(model), around):
            yield
    except tf.errors.OpError as error:
        if hardware.xla_linked or "check target linkage" not in error.message:
            raise
        culprit = culprits[0] if culprits else "the loss or a metric"
        raise CheckError(forced_xla(culprit, hardware)) from None
