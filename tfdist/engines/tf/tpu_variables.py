"""A copy on every core of each variable that a step uses, since the model's own are on the host."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

# By the ids of the strategy and of the original, for as long as that lives. Steps share them.
_copies: dict[tuple[int, int], tf.Variable] = {}


class CoreVariables:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._pairs: dict[int, tuple[tf.Variable, tf.Variable]] = {}
        self._current = False

    def stand_in(self, traced: tf.Variable) -> Any:
        """What the cores use in place of a variable that a trace has captured."""
        original = self._strategy.extended.value_container(traced)
        on_cores = getattr(original, "distribute_strategy", None) is self._strategy
        # One that syncs on read adds up its copies, and here each holds the global value.
        if on_cores and original.synchronization != tf.VariableSynchronization.ON_READ:
            return original
        if id(original) not in self._pairs:
            with tf.init_scope():
                self._pairs[id(original)] = original, self._fresh_copy(original)
        return self._pairs[id(original)][1]

    def push(self) -> None:
        if not self._current:
            for original, copy in self._pairs.values():
                copy.assign(original.read_value())
            self._current = True

    def pull(self, trained: bool) -> None:
        """Bring the originals up to date. They may be changed from now until the next `push`."""
        if self._current:
            for original, copy in self._pairs.values():
                if trained or not original.trainable:
                    original.assign(self._strategy.experimental_local_results(copy)[0].read_value())
            self._current = False

    def _fresh_copy(self, original: tf.Variable) -> tf.Variable:
        key, value = (id(self._strategy), id(original)), original.read_value()
        if key in _copies:
            _copies[key].assign(value)
        else:
            with self._strategy.scope():
                _copies[key] = tf.Variable(value, trainable=False)
            weakref.finalize(original, _copies.pop, key)
        return _copies[key]
