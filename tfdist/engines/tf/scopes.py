"""Support for a user's own `strategy.scope()`: models built in one, and calls made inside one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from tfdist.errors import InputError
from tfdist.model.internals import as_if_unscoped
from tfdist.model.lazy_tf import tf_variable_of


def is_from_scope(model: keras.Model) -> bool:
    return not is_default(model.distribute_strategy)


def refuse_mixed_scopes(model: keras.Model) -> None:
    variables = [*model.trainable_weights, *getattr(model.optimizer, "variables", [])[:1]]
    if len({isinstance(tf_variable_of(v), tf.distribute.DistributedValues) for v in variables}) > 1:
        raise InputError(
            "Some of the model's weights and its optimizer were made in a strategy's scope, and "
            "some outside it. Build and compile the model in no scope; tfdist needs none."
        )


@contextmanager
def outside_any_scope() -> Iterator[None]:
    """Suspend the caller's `strategy.scope()`, in which Keras divides losses by the replicas."""
    # TensorFlow has no public way out of a scope.
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextmanager
def as_on_one_device(model: keras.Model) -> Iterator[None]:
    """Temporarily make a model from a strategy's scope use only its variables' first copies."""
    with outside_any_scope(), as_if_unscoped(model, tf.distribute.get_strategy()):
        yield


def is_default(strategy: tf.distribute.Strategy) -> bool:
    with outside_any_scope():
        return strategy is tf.distribute.get_strategy()
