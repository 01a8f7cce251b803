"""Putting back what a failed step has changed, so that it can be run again in another way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tfdist.model import internals
from tfdist.model.state import state_of
from tfdist.model.unallocated import is_lazy

# Up to here a copy of the whole state costs less than keeping the optimizer waiting.
_COPIED_BYTES = 16 << 20


@functools.cache
def _updates_begun() -> tf.Variable:
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.Variable(0, trainable=False, dtype=tf.int64)


class Snapshot:
    """A copy of what the forward pass may change, and of the rest of the state if that is small."""

    def __init__(self, model: keras.Model, trains: bool, others: Sequence[Any]) -> None:
        early = [*model.metrics_variables, *model.non_trainable_variables, *others]
        late = _changed_by_the_optimizer(model) if trains else []
        self._whole = _bytes(late) <= _COPIED_BYTES
        self._begun = None if self._whole else int(_updates_begun().numpy())
        # A read shares the variable's memory until that is written, so frozen weights cost nothing.
        variables = [each for each in early + late * self._whole if not is_lazy(each)]
        self._uncopied = [] if self._whole else [each for each in late if not is_lazy(each)]
        self._fingerprints: list[bytes] | None = None
        self._values = [(each, tf.convert_to_tensor(each)) for each in variables]

    def take_fingerprints(self) -> None:
        """Hash the variables that were not copied, so that `restore` can tell if they changed.

        A step in several XLA programs needs this, since one may be refused after another has run.
        """
        self._fingerprints = list(map(_fingerprint, self._uncopied))

    def restore(self) -> bool:
        """Restore the copied values, and return whether the whole state is as it was."""
        for variable, value in self._values:
            variable.assign(value)
        if self._fingerprints is not None:
            return self._fingerprints == list(map(_fingerprint, self._uncopied))
        return self._whole or self._begun == int(_updates_begun().numpy())


def counting_updates(model: keras.Model) -> Callable[[], Any] | None:
    """Return a builder of the op that must run before a weight changes, or None.

    Only a model that is too large for `Snapshot` to copy needs one.
    """
    if _bytes(_changed_by_the_optimizer(model)) <= _COPIED_BYTES:
        return None
    return lambda: _updates_begun().assign_add(1, read_value=False)


@contextmanager
def updating_last(model: keras.Model) -> Iterator[None]:
    """Make a large model's traced optimizers wait for all gradients before they change a weight."""
    count = counting_updates(model)

    def wait_and(apply: Any, gradients: Any, *arguments: Any, **keywords: Any) -> Any:
        assert count is not None
        tensors = tf.nest.flatten(list(gradients), expand_composites=True)
        with tf.control_dependencies([tensor for tensor in tensors if tensor is not None]):
            begun = count()
        with tf.control_dependencies([begun]):
            return apply(gradients, *arguments, **keywords)

    with internals.each_replaced(
        internals.all_optimizers(model) if count else [], "apply", wait_and
    ):
        yield


def _changed_by_the_optimizer(model: keras.Model) -> list[keras.Variable]:
    early = set(map(id, [*model.metrics_variables, *model.non_trainable_variables]))
    return [each for each in state_of(model, "train").values() if id(each) not in early]


def _fingerprint(variable: keras.Variable) -> bytes:
    return bytes(tf.fingerprint(tf.reshape(variable, [1, -1])).numpy())


def _bytes(variables: Sequence[keras.Variable]) -> int:
    return sum(v.shape.num_elements() * tf.as_dtype(v.dtype).size for v in variables)
