"""The checks of a model and its data, with errors and warnings turned into findings."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfdist.cluster.team import Team
from tfdist.data.batch import Batch
from tfdist.errors import Finding, TfdistError, TfdistWarning, findings_of
from tfdist.model.inputs import symbolic
from tfdist.model.reading import reading_for
from tfdist.training import arguments
from tfdist.training.arguments import Arguments
from tfdist.training.call import Call
from tfdist.training.fitting import prepare_fit


def check_call(given: Arguments) -> list[Finding]:
    """Run `fit`'s checks without training, and return the findings. Each rank checks alone."""
    findings: list[Finding] = []
    python_seed = random.getstate()
    with warnings.catch_warnings(record=True) as caught, ExitStack() as at_end:
        warnings.simplefilter("always")
        try:
            arguments.check_model(given.model, "fit")
            if isinstance(given.validation_data, Iterator):
                given = replace(given, validation_data=None)
                findings.append(_unread("validation_data"))
            if given.x is None or isinstance(given.x, Iterator):
                findings += [] if given.x is None else [_unread("x")]
                findings += _check_model_alone(given, at_end)
            else:
                prepare_fit(Call("fit", given, Team(), at_end), given)
        except TfdistError as error:
            findings += findings_of(error)
        finally:
            random.setstate(python_seed)  # a later `fit` must shuffle as it would have
    ours = [each.message for each in caught if isinstance(each.message, TfdistWarning)]
    return findings + [finding for warning in ours for finding in findings_of(warning)]


def _check_model_alone(given: Arguments, at_end: ExitStack) -> list[Finding]:
    model = given.model
    call = Call("predict", given, Team(), at_end)
    inputs = symbolic(model, "input")
    tensors = keras.tree.flatten(inputs)
    if inputs is None or any(None in tensor.shape[1:] or tensor.sparse for tensor in tensors):
        cause = "The model's layers were not checked, because it declares no dense input shapes."
        return [Finding("not-checked", "info", cause, "Pass a few rows: `check(model, x, y)`.")]
    reading = reading_for(model, "predict")
    example = Batch(keras.tree.map_structure(_made_up, inputs))
    call.runner("predict", call.open(example, reading), reading)
    return []


def _made_up(tensor: Any) -> np.ndarray:
    shape = (tensor.shape[0] or 8, *tensor.shape[1:])
    return np.full(shape, "") if tensor.dtype == "string" else np.zeros(shape, tensor.dtype)


def _unread(name: str) -> Finding:
    cause = f"{name} was not checked, because reading a generator would use up a batch."
    return Finding("not-checked", "info", cause, "Pass one of its batches, as arrays.")
