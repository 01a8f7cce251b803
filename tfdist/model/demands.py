"""What a model and its data need from a device, as far as can be seen without a trace."""

from __future__ import annotations

from collections.abc import Iterable

import keras

from tfdist.data.convert import is_ragged_or_sparse_tensor, is_text
from tfdist.data.source import Source
from tfdist.model.internals import all_layers
from tfdist.model.watching import name_of
from tfdist.planning.step_checks import DeviceRequirements

_TEXT_LAYERS = (keras.layers.StringLookup, keras.layers.TextVectorization, keras.layers.Hashing)


def requirements_without_trace(model: keras.Model, source: Source) -> DeviceRequirements:
    layers, arrays = all_layers(model), list(source.example.named_arrays())
    text = _first(name for name, array in arrays if is_text(array))
    reader = _first(name_of(layer) for layer in layers if isinstance(layer, _TEXT_LAYERS))
    computing = [layer for layer in layers if not isinstance(layer, keras.layers.InputLayer)]
    # The model comes first, and takes on the global policy whatever its layers do.
    in_float16 = (layer for layer in computing[1:] or computing if layer.compute_dtype == "float16")
    return DeviceRequirements(
        text=text and (reader or text),
        ragged=_first(name for name, array in arrays if is_ragged_or_sparse_tensor(array)),
        varying_batches=source.varying,
        float16=_first(map(name_of, in_float16)),
    )


def _first(names: Iterable[str]) -> str | None:
    return next(iter(names), None)
