"""Tracing a step on shapes alone, to learn what it needs in memory and arithmetic."""

from __future__ import annotations

import gc
import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import keras

from tfdist.data.batch import Batch
from tfdist.engines import reuse
from tfdist.model.calls import Mode, has_own_step
from tfdist.model.forward import PureModel, new_spare_seed
from tfdist.model.lazy import lazy
from tfdist.model.refusal import model_errors
from tfdist.model.unallocated import is_lazy
from tfdist.planning.dataflow import Profile, profile
from tfdist.planning.reasons import Reason, Why

# Primes. A size that one of them divides has the rows as a factor, so one trace serves any batch.
_ROWS = (1009, 1013, 1019, 1021, 1031, 1033)
_PACKAGES = {"tensorflow": "tf", "jax": "jax"}


def profile_step(model: keras.Model, mode: Mode, example: Batch) -> Profile | Reason:
    """Return the step's profile, or the reason that there is none. The model must be built."""
    if has_own_step(model, mode):
        return Why.OWN_STEP(mode)
    if model.run_eagerly:
        return Why.RUNS_EAGERLY()
    key = "profile", example.layout
    found: Profile | Reason | None = reuse.recall(model, mode, key)
    if found is None:
        with _without_collecting():
            found = _trace(model, mode, example)
        reuse.keep(model, mode, key, found)
    return found


def _trace(model: keras.Model, mode: Mode, example: Batch) -> Profile | Reason:
    shapes = [v.shape for v in model.weights] + [array.shape[1:] for array in example.arrays()]
    sizes = math.prod({size for shape in shapes for size in shape if size})
    rows = next((rows for rows in _ROWS if sizes % rows), _ROWS[0])
    module = f"tfdist.engines.{_PACKAGES[keras.backend.backend()]}.dataflow"
    tracer, pure = importlib.import_module(module), PureModel(model, new_spare_seed())
    strategy = getattr(model, "distribute_strategy", None)
    deferring = lazy() if any(map(is_lazy, pure.variables)) else nullcontext()
    # As the last scope ends it gives values to what the trace has made, such as a loss's trackers.
    with deferring, strategy.scope() if strategy else nullcontext(), keras.StatelessScope():
        try:
            flow = tracer.trace_dataflow(pure, mode, example, rows)
        except model_errors() as error:  # as with a batch size that is written into the model
            return Why.UNTRACEABLE(type(error).__name__)
    return profile(flow)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause garbage collection, which spends a fifth of a trace on objects that stay alive."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
