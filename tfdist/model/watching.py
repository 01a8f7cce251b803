"""Intercepting layers' calls, so that a message can name the layer that was running."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

# Given a layer, a function that makes the call, and the call's arguments; returns the result.
Around = Callable[[keras.Layer, Callable[[], Any], Any], Any]


def name_of(layer: keras.Layer) -> str:
    return f'layer "{layer.name}" ({type(layer).__name__})'


@contextmanager
def calls_watched(layers: Sequence[keras.Layer], around: Around) -> Iterator[None]:
    """Temporarily route each layer's `call` through `around`."""
    own_calls = [vars(layer).get("call") for layer in layers]
    for layer in layers:
        vars(layer)["call"] = _watched(layer, layer.call, around)
    try:
        yield
    finally:
        for layer, own in zip(layers, own_calls, strict=True):
            del vars(layer)["call"]
            if own is not None:
                vars(layer)["call"] = own


def _watched(layer: keras.Layer, call: Callable[..., Any], around: Around) -> Callable[..., Any]:
    @functools.wraps(call, updated=())
    def watched(*arguments: Any, **keywords: Any) -> Any:
        return around(layer, lambda: call(*arguments, **keywords), (arguments, keywords))

    return watched
