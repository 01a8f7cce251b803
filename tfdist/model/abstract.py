"""The forward pass and the loss, on values that may be abstract. No variable is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from tfdist.data.batch import Batch
from tfdist.model.calls import Mode, call_model, compute_loss
from tfdist.model.forward import PureModel


def outputs_and_loss(
    pure: PureModel, mode: Mode, values: Sequence[Any], batch: Batch
) -> tuple[list[Any], Any]:
    """Return the flat outputs and the loss (None in "predict"), with `values` as the variables."""
    with pure.scope(values):
        outputs = call_model(pure.model, batch.x, mode == "train")
        loss = None
        if mode != "predict":
            loss = compute_loss(pure.model, batch, outputs, mode == "train")
    return [each for each in keras.tree.flatten(outputs) if each is not None], loss


def positions(pure: PureModel, variables: Sequence[keras.Variable]) -> list[int]:
    position = {id(variable): index for index, variable in enumerate(pure.variables)}
    return [position[id(variable)] for variable in variables]
