"""The TensorFlow backend of lazy variables, and moving any variable to another device."""

from __future__ import annotations

import uuid
import weakref
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable, UninitializedVariable

from tfdist.errors import InputError
from tfdist.model.unallocated import Unallocated, fill, is_lazy


class _StandIn(UninitializedVariable):
    owner: Any

    def _read_variable_op(self, *arguments: Any, **keywords: Any) -> Any:
        if tf.executing_eagerly():
            return tf.convert_to_tensor(self.owner().compute())
        return super()._read_variable_op(*arguments, **keywords)


def stand_in(variable: Unallocated) -> Any:
    if tf.distribute.has_strategy():
        raise InputError(
            "`tfdist.lazy()` is inside a strategy's scope, which would copy the whole model to "
            "each device. Build the model in no scope; tfdist needs none."
        )
    made = getattr(variable, "_value", None)
    if made is None:
        with tf.init_scope():
            made = _StandIn(
                trainable=variable.trainable,
                shape=variable.shape,
                dtype=tf.as_dtype(variable._dtype),
                name=variable.name,
                aggregation=variable._map_aggregation(variable.aggregation),
            )
        made._unique_id = f"{variable.name}_{uuid.uuid4()}"
    empty(made)
    made.__class__, made.owner = _StandIn, weakref.ref(variable)
    return made


def empty(variable: tf.Variable) -> None:
    """Free a variable's memory. A trace that reads it then fails or gets NaN, not an old value."""
    with tf.init_scope(), tf.device(variable.device):
        tf.raw_ops.DestroyResourceOp(resource=variable.handle, ignore_lookup_error=True)
        # A resource cannot be left without a value, and one with no elements would sum to zero.
        shape = [int(variable.dtype.is_floating)] * (variable.shape.rank + 1)
        nothing = tf.cast(tf.fill(shape, float("nan")), variable.dtype)
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=nothing)


def is_traced(value: Any) -> bool:
    return tf.is_symbolic_tensor(value)


def peek(variable: Unallocated) -> Any:
    return variable.stand_in


def tf_variable_of(variable: keras.Variable) -> tf.Variable:
    """Return the `tf.Variable` behind a Keras variable. A lazy variable's has no memory."""
    return variable.stand_in if is_lazy(variable) else variable._value


def allocate(variable: keras.Variable, device: str | None = None) -> None:
    """Allocate a variable on this device, keeping its value.

    A lazy one keeps its handle if it can, since a user's own `tf.function` may have captured that.
    """
    old = tf_variable_of(variable)
    with tf.init_scope(), tf.device(device):
        value = variable.compute() if is_lazy(variable) else old.read_value()
        if is_lazy(variable) and (device is None or old.device.endswith(f"device:{device}")):
            value = tf.convert_to_tensor(value, old.dtype)
            tf.raw_ops.AssignVariableOp(resource=old.handle, value=value)
            old.__class__ = ResourceVariable
            del old.owner
            fill(variable, old)
            return
        new = tf.Variable(
            value,
            dtype=old.dtype,
            trainable=old.trainable,
            name=variable.name,
            aggregation=old.aggregation,
        )
    new._unique_id = old._unique_id  # by which Keras's optimizers know a weight
    fill(variable, new)
