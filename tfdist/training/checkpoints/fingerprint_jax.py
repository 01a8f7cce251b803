"""Feeding the jaxpr of a JAX training step into an `OpDigest`."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

import jax
import keras
import numpy as np
from jax.extend.core import Literal

from tfdist.data.batch import Batch

if TYPE_CHECKING:
    from tfdist.training.checkpoints.op_digest import OpDigest


def platform() -> str:
    """Return the device's model, by which Keras picks some kernels."""
    return str(jax.local_devices()[0].device_kind)


def hash_step(model: keras.Model, example: Batch, listing: OpDigest) -> None:
    def spec(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(array.shape), jax.dtypes.canonicalize_dtype(array.dtype))

    optimizer = model.optimizer.variables if model.optimizer else []
    groups = model.trainable_variables, model.non_trainable_variables, optimizer
    state = tuple(list(map(spec, group)) for group in (*groups, model.metrics_variables))

    # A new function each time, because JAX remembers the trace of one that it has seen.
    def step(state: Any, batch: Batch) -> Any:
        return model.train_step(state, keras.utils.pack_x_y_sample_weight(*batch))

    listing.note([weight.trainable for weight in model.weights])
    _list_value(jax.make_jaxpr(step)(state, example.map(spec)), listing)


def _list_jaxpr(jaxpr: Any, listing: OpDigest) -> None:
    positions = {variable: at for at, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def sources(variables: Any) -> list[int | None]:
        for literal in (each for each in variables if isinstance(each, Literal)):
            _list_constant(literal.val, listing)
        return [None if isinstance(each, Literal) else positions[each] for each in variables]

    for equation in jaxpr.eqns:
        avals = [variable.aval for variable in equation.outvars]
        types = [(getattr(aval, "shape", ()), str(getattr(aval, "dtype", ""))) for aval in avals]
        listing.op(equation.primitive.name, sources(equation.invars), types)
        for name, value in sorted(equation.params.items()):
            if name != "name":
                _list_value(value, listing)
        for variable in equation.outvars:
            positions[variable] = len(positions)
    listing.note(sources(jaxpr.outvars))


def _list_value(value: Any, listing: OpDigest) -> None:
    if hasattr(value, "eqns"):
        for constant in getattr(value, "consts", ()):
            _list_constant(constant, listing)
        _list_jaxpr(getattr(value, "jaxpr", value), listing)
    elif isinstance(value, tuple | list):
        listing.note(len(value))
        for each in value:
            _list_value(each, listing)
    elif isinstance(value, int | float | str | enum.Enum | np.dtype | np.generic):
        listing.note(value)
    else:  # its text may hold an address in memory
        listing.note(type(value).__name__)


def _list_constant(value: Any, listing: OpDigest) -> None:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    listing.constant(jax.random.key_data(value) if is_key else value)
