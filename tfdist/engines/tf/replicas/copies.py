"""Each replica's copy of the variables that a step uses."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from tfdist.engines.interrupts import uninterrupted
from tfdist.engines.tf.programs import trace
from tfdist.engines.tf.scopes import outside_any_scope
from tfdist.hardware.launcher import current_job
from tfdist.hardware.tf_devices import short_name

# By the original's id and the copy's place, for as long as the original lives. Steps share them.
_copies: dict[tuple[int, Hashable], tf.Variable] = {}
_last_pusher: int | None = None
# Below this, sending a variable costs less than finding out whether it has changed.
_LARGE_VALUES = 1 << 14


class Copies:
    """Copies of a step's variables at several places, and their syncing with the model's own.

    A place is a device's name, or a strategy that keeps a copy on each of its own devices.

    A variable that is already at a place is not copied. The model is updated from the first place.
    """

    def __init__(self, places: Sequence[Any]) -> None:
        self._places = places
        self._stand_ins: dict[int, tuple[tf.Variable, list[tf.Variable]]] = {}
        self._written: set[int] = set()
        self._transfers: dict[str, Any] = {}
        self._are_current = False
        self._held: list[tf.Tensor] | None = None

    def add(self, variables: Iterable[tf.Variable], written: Iterable[tf.Variable]) -> None:
        global _last_pusher
        if not self._stand_ins:  # all the copies are about to be given their values
            self._are_current, _last_pusher = True, id(self)
        with tf.init_scope():
            for variable in variables:
                if id(variable) not in self._stand_ins:
                    stand_ins = [_stand_in(variable, place) for place in self._places]
                    self._stand_ins[id(variable)] = variable, stand_ins
                    self._transfers.clear()
                    self._held = None
        if not self._written.issuperset(ids := set(map(id, written))):
            self._written |= ids
            self._transfers.clear()

    def at(self, variable: tf.Variable, place: int) -> tf.Variable:
        return self._stand_ins[id(variable)][1][place]

    def push(self) -> None:
        """Give the copies the model's values, unless the copies are already as new or newer."""
        global _last_pusher
        if self._are_current:
            return
        # Another step, run by a callback, may have left other values in the copies.
        held, self._held = self._held if _last_pusher == id(self) else None, None
        if held:
            changed = self._traced(self._push_small_and_compare, held)(*held).numpy()
            if changed.any():
                self._send(itertools.compress(self._large(), changed))
        elif self._copied():
            self._traced(self._push_all)()
        self._are_current, _last_pusher = True, id(self)

    def pull_read_only(self) -> None:
        """Bring the model's variables up to date, to be read only."""
        with uninterrupted():
            if self._are_current and self._stale_variables():
                self._traced(self._pull)()

    def pull(self, briefly: bool = False) -> None:
        """Bring the model's variables up to date. They may be changed until the next `push`.

        With `briefly`, that `push` skips the large variables that have not changed.
        """
        with uninterrupted():
            self.pull_read_only()
            # A read shares the variable's memory, and a write then goes to new memory.
            self._held = self._traced(self._read_large)() if briefly and self._are_current else None
            self._are_current = False

    def discard(self) -> None:
        self._are_current, self._held = False, None

    def _traced(self, method: Callable[..., Any], like: Sequence[tf.Tensor] = ()) -> Any:
        if method.__name__ not in self._transfers:
            with outside_any_scope():
                specs = [tf.TensorSpec(each.shape, each.dtype) for each in like]
                self._transfers[method.__name__] = trace(method, specs)
        return self._transfers[method.__name__]

    def _copied(self) -> list[tf.Variable]:
        pairs = self._stand_ins.values()
        return [v for v, stand_ins in pairs if any(each is not _owner(v) for each in stand_ins)]

    def _large(self) -> list[tf.Variable]:
        return [v for v in self._copied() if (v.shape.num_elements() or 0) >= _LARGE_VALUES]

    def _read_large(self) -> list[tf.Tensor]:
        return [_owner(variable).read_value() for variable in self._large()]

    def _push_all(self) -> None:
        self._send(self._copied())

    def _push_small_and_compare(self, *held: tf.Tensor) -> tf.Tensor:
        large = set(map(id, self._large()))
        self._send(variable for variable in self._copied() if id(variable) not in large)
        pairs = zip(held, self._read_large(), strict=True)
        return tf.stack([tf.reduce_any(before != now) for before, now in pairs])

    def _send(self, variables: Iterable[tf.Variable]) -> None:
        with outside_any_scope():
            for variable in variables:
                source = _owner(variable)
                value = source.read_value()
                for copy in self._stand_ins[id(variable)][1]:
                    if copy is not source:
                        copy.assign(value, read_value=False)

    def _stale_variables(self) -> list[tf.Variable]:
        """Return the variables that the step changes only in their copies."""
        return [
            variable
            for variable, (first, *_) in self._stand_ins.values()
            if id(variable) in self._written
            and first is not _owner(variable)
            and _first(_owner(variable)) is variable
        ]

    def _pull(self) -> None:
        for variable in self._stale_variables():
            _assign(_owner(variable), _first(self.at(variable, 0)).read_value())


def _assign(variable: tf.Variable, value: tf.Tensor) -> None:
    if not (_syncs_on_read(variable) and variable.aggregation == tf.VariableAggregation.SUM):
        variable.assign(value)
        return
    # Its own `assign` would give each copy an equal part, and so round a count down.
    is_local = variable.distribute_strategy.num_replicas_in_sync == len(variable.values)
    for index, copy in enumerate(variable.values):
        holds_all = index == 0 and (is_local or current_job().rank == 0)
        copy.assign(value if holds_all else tf.zeros_like(value))


def _syncs_on_read(variable: tf.Variable) -> bool:
    on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    return on_read and isinstance(variable, tf.distribute.DistributedValues)


def _stand_in(variable: tf.Variable, place: Any) -> tf.Variable:
    owner = _owner(variable)
    if isinstance(place, str) and owner is variable and short_name(variable.device) == place:
        return variable
    # One that syncs on read adds up its copies, and here each holds the global value.
    if getattr(owner, "distribute_strategy", None) is place and not _syncs_on_read(owner):
        return owner
    key = id(variable), place if isinstance(place, str) else id(place)
    with outside_any_scope():
        value = owner.read_value()
        if key in _copies:
            _copies[key].assign(value)
        else:
            _copies[key] = _new_variable(value, owner.shape, place)
            weakref.finalize(variable, _copies.pop, key)
    return _copies[key]


def _new_variable(value: tf.Tensor, shape: tf.TensorShape, place: Any) -> tf.Variable:
    if isinstance(place, str):
        with tf.device(place):  # in a caller's scope, `tf.Variable` would make a distributed one
            return ResourceVariable(value, trainable=False, shape=shape)
    with place.scope():
        return tf.Variable(value, trainable=False, shape=shape)


def _owner(variable: tf.Variable) -> tf.Variable:
    """Return the distributed variable that this one is a component of, or else itself."""
    container = getattr(variable.handle, "_distributed_container", None)
    container = container or getattr(variable, "_distributed_container", None)
    return variable if container is None or container() is None else container()


def _first(variable: tf.Variable) -> tf.Variable:
    return getattr(variable, "values", [variable])[0]
