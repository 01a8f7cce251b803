"""A model of your own for `tfdist fit --config configs/tfds.yaml`."""

from __future__ import annotations

from typing import Any

import keras


def build(info: Any, units: int = 128, learning_rate: float = 0.001) -> keras.Model:
    """`info` is the data set's `tfds.core.DatasetInfo`; the rest comes from model.arguments."""
    model = keras.Sequential(
        [
            keras.Input(info.features["image"].shape),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(units, activation="relu"),
            keras.layers.Dense(info.features["label"].num_classes),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(learning_rate),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model
