"""How data is read for a particular model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tfdist.data.batch import Batch, named_leaves
from tfdist.data.class_weights import is_per_output, with_class_weights
from tfdist.data.convert import is_text, text_error
from tfdist.data.source import ReadOptions
from tfdist.errors import InputError
from tfdist.model.calls import Mode
from tfdist.model.inputs import declared_inputs, refuse_text_for_numbers, symbolic, unbatched_ranks
from tfdist.model.outputs import Outputs, reads_own_targets


def reading_for(
    model: keras.Model,
    mode: Mode,
    class_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    prefix: str = "",
    **options: Any,
) -> ReadOptions:
    """Return how to read data for this model and mode. `options` go to `ReadOptions`."""
    outputs = Outputs(model, symbolic(model, "output"))
    inputs = declared_inputs(model)
    keras_reads_targets = mode != "predict" and not reads_own_targets(model)

    def prepare(batch: Batch) -> Batch:
        if mode == "predict":
            batch = Batch(batch.x)
        if keras_reads_targets:
            if batch.y is None and model.loss is not None:
                raise InputError(
                    f"The model has a loss, but the {prefix}data has no targets. Pass y, or data "
                    "that yields (x, y); for `tfds.load`, that is as_supervised=True."
                )
            for name, targets in named_leaves("y", batch.y):
                if is_text(targets):
                    raise text_error(targets, prefix + name)
            batch = outputs.nest_like_outputs(batch, prefix)
        refuse_text_for_numbers(inputs, batch.x, prefix)
        if class_weight is None:
            return batch
        by_name = is_per_output(class_weight) and not isinstance(batch.y, Mapping)
        return with_class_weights(
            batch, outputs.by_position(class_weight, "class_weight") if by_name else class_weight
        )

    return ReadOptions(
        batch_size=int(batch_size) if batch_size else None,
        steps=int(steps) if steps and steps > 0 else None,
        prepare=prepare,
        input_ranks=unbatched_ranks(model),
        prefix=prefix,
        **options,
    )
