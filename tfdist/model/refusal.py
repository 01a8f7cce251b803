"""The error to raise when a model fails on its first batch."""

from __future__ import annotations

import keras

from tfdist.data.batch import Batch
from tfdist.errors import InputError, TfdistError
from tfdist.model.inputs import explain_mismatch

# What a model raises at data that does not suit it.
DATA_ERRORS = (ValueError, TypeError, LookupError)


def model_errors(*more: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the exception types that a model raises when it is called wrongly, plus `more`."""
    errors: tuple[type[Exception], ...]
    errors = (*DATA_ERRORS, AssertionError, AttributeError, NotImplementedError, *more)
    if keras.backend.backend() != "tensorflow":
        return errors
    import tensorflow as tf

    return (*errors, tf.errors.OpError)


def refusal(model: keras.Model, example: Batch, prefix: str, error: Exception) -> TfdistError:
    if isinstance(error, TfdistError):
        return error
    shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in example.named_arrays())
    explained = explain_mismatch(model, example, prefix) or InputError(
        f"The model fails on the first batch of the {prefix}data, whose shapes are {shapes}. "
        f"Compare them with the model's inputs, outputs and losses. Keras says: {error}"
    )
    explained.__cause__ = error
    return explained
