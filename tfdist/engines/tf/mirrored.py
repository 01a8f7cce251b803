"""Replicas on the devices of one process, run by a `tf.distribute.Strategy`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from tfdist.errors import HardwareError, InputError
from tfdist.hardware.description import Hardware
from tfdist.hardware.devices import short_name
from tfdist.planning.plan import Plan
from tfdist.planning.strategy import choose_strategy

Result = TypeVar("Result")

_LOCAL_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.OneDeviceStrategy,
    tf.distribute.experimental.CentralStorageStrategy,
)


class Replicas:
    """All that a split step needs from the hardware. For use inside a `tf.function`."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.count: int = strategy.num_replicas_in_sync

    def run(self, function: Callable[[int], Result]) -> list[Result]:
        """`function(replica)` on each replica's device."""
        results: dict[int, Result] = {}

        def keep() -> None:  # returning them would rebuild nests and drop tensors' attributes
            results[_replica()] = function(_replica())

        self.strategy.run(keep)
        return [results[replica] for replica in range(self.count)]

    def sum(self, function: Callable[[int], tf.Tensor], device: str) -> tf.Tensor:
        """The sum on `device` of each replica's `function(replica)`."""
        parts = self.strategy.run(lambda: function(_replica()))
        with tf.device(device):
            return self.strategy.reduce("SUM", parts, axis=None)

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        """Inside `run`: every replica's value, stacked. Plain graph edges, so differentiable."""
        values = tf.distribute.get_replica_context().merge_call(
            lambda strategy, values: strategy.experimental_local_results(values), args=(value,)
        )
        return tf.stack(values)


def choose_replicas(
    model: keras.Model, hardware: Hardware, requested: Any
) -> tuple[Plan, Replicas | None]:
    with outside_any_scope():
        own = model.distribute_strategy
    if tf.distribute.has_strategy() and tf.distribute.get_strategy() is not own:
        raise InputError(
            "This call is in a strategy's scope, but the model was not built in that scope. Move "
            "the call outside the `with strategy.scope():` block, and pass `strategy=strategy`."
        )
    if isinstance(requested, tf.distribute.Strategy):
        return _adopt(requested, hardware, f"a {type(requested).__name__} was passed")
    if not isinstance(requested, str):
        raise InputError(
            f'strategy is {requested!r}. Pass a name such as "auto", or a tf.distribute.Strategy.'
        )
    if requested in ("auto", "mirrored") and is_from_scope(model):
        return _adopt(own, hardware, f"the model is in the scope of a {type(own).__name__}")
    plan = choose_strategy(hardware, requested)
    return plan, Replicas(_mirrored(plan.devices)) if plan.replicas > 1 else None


def is_from_scope(model: keras.Model) -> bool:
    return not _is_default(model.distribute_strategy)


def refuse_mixed_scopes(model: keras.Model) -> None:
    variables = [*model.trainable_weights, *getattr(model.optimizer, "variables", [])[:1]]
    if len({isinstance(v.value, tf.distribute.DistributedValues) for v in variables}) > 1:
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


def _adopt(
    strategy: tf.distribute.Strategy, hardware: Hardware, reason: str
) -> tuple[Plan, Replicas | None]:
    if _is_default(strategy):
        return choose_strategy(hardware, "single"), None
    if not isinstance(strategy, _LOCAL_STRATEGIES):
        raise HardwareError(
            f"This release of tfdist cannot run a {type(strategy).__name__}. Build the model in "
            'no scope, and pass strategy="auto" or a tf.distribute.MirroredStrategy.'
        )
    devices = tuple(map(short_name, strategy.extended.worker_devices))
    present = {short_name(device.name) for device in tf.config.list_logical_devices()}
    if missing := [device for device in devices if device not in present]:
        raise HardwareError(
            f"The strategy uses {', '.join(missing)}, but TensorFlow has only "
            f'{", ".join(sorted(present))}. Name devices that exist, or use strategy="auto".'
        )
    one_device = isinstance(strategy, tf.distribute.OneDeviceStrategy)
    plan = Plan(
        strategy="single" if one_device else "mirrored",
        backend=hardware.backend,
        replicas=len(devices),
        devices=devices,
        reason=reason,
    )
    return plan, None if devices == (hardware.first_device,) else Replicas(strategy)


def _is_default(strategy: tf.distribute.Strategy) -> bool:
    with outside_any_scope():
        return strategy is tf.distribute.get_strategy()


@functools.cache
def _mirrored(devices: tuple[str, ...]) -> tf.distribute.MirroredStrategy:
    # Only the device that holds the optimizer needs the summed gradient.
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def _replica() -> int:
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
