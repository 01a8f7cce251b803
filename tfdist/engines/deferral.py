"""Deciding whether a first trace's new variables wait for the plan before they get memory."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import keras

from tfdist.hardware.description import Hardware
from tfdist.model.footprint import variable_bytes
from tfdist.model.internals import all_layers
from tfdist.model.lazy import lazy
from tfdist.model.state import state_of
from tfdist.model.unallocated import is_lazy
from tfdist.planning.plan import POOLED, Topology

# A weight, its gradient, and up to six slots: AMSGrad with EMA and accumulation has five.
_MOST_COPIES = 8


def deferring_if_large(
    model: keras.Model, hardware: Hardware, topology: Topology
) -> AbstractContextManager[None]:
    """Return `lazy()` for a model that may have to be split or refused, or else a no-op context."""
    room = hardware.device_memory
    size_is_open = not all(layer.built for layer in all_layers(model))
    is_large = room is not None and _MOST_COPIES * variable_bytes(model.weights) > room
    has_lazy = any(map(is_lazy, state_of(model, "train").values()))
    defers = size_is_open or is_large or has_lazy or topology.strategy in POOLED
    return lazy() if defers else nullcontext()
