"""KerasHub's GPT-2, of any size or with pretrained weights, compiled for training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import keras_hub


def build(
    num_layers: int,
    hidden_dim: int,
    num_heads: int,
    vocabulary_size: int = 50257,
    optimizer: str = "adamw",
    learning_rate: float = 1e-4,
    dtype: str = "float32",
    recompute: bool = False,
) -> keras.Model:
    """The `model` of configs/gpt/*.yaml, which give the keywords."""
    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=vocabulary_size,
        num_layers=num_layers,
        num_heads=num_heads,
        hidden_dim=hidden_dim,
        intermediate_dim=4 * hidden_dim,
        dropout=0.0,
        dtype=dtype,
    )
    # Plain YAML takes 1e-4 for text.
    return language_model(backbone, optimizer, float(learning_rate), recompute)


def pretrained(preset: str, learning_rate: float, dropout: float, recompute: bool) -> keras.Model:
    backbone = keras_hub.models.GPT2Backbone.from_preset(preset, dropout=dropout)
    return language_model(backbone, "adamw", learning_rate, recompute)


def language_model(
    backbone: keras.Model, optimizer: str, learning_rate: float, recompute: bool
) -> keras.Model:
    if recompute:
        for block in backbone.transformer_layers:
            block.call = recomputed(block.call)
    model = keras_hub.models.GPT2CausalLM(backbone)
    settings = {"learning_rate": learning_rate, "global_clipnorm": 1.0}
    model.compile(
        optimizer=keras.optimizers.get({"class_name": optimizer, "config": settings}),
        # A mean over the real tokens, so that the amount of padding does not change the loss.
        loss=keras.losses.SparseCategoricalCrossentropy(
            from_logits=True, reduction="mean_with_sample_weight"
        ),
    )
    return model


def recomputed(call: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps only its input for the backward pass. `keras.RematScope` fails on `training=True`."""
    return lambda x, **settings: keras.remat(lambda x: call(x, **settings))(x)
