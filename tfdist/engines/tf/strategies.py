"""Converting a user's `tf.distribute.Strategy`, passed or from a scope, to a `Topology`."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tfdist.engines.tf.scopes import is_default, is_from_scope, outside_any_scope
from tfdist.errors import HardwareError, InputError
from tfdist.hardware.description import Hardware
from tfdist.hardware.tf_devices import short_name
from tfdist.planning.plan import Topology
from tfdist.planning.reasons import Reason, Why
from tfdist.planning.strategy import spans_ranks

_NAMES = {
    tf.distribute.MirroredStrategy: "mirrored",
    tf.distribute.experimental.CentralStorageStrategy: "mirrored",
    tf.distribute.OneDeviceStrategy: "single",
    tf.distribute.TPUStrategy: "tpu",
    tf.distribute.experimental.TPUStrategy: "tpu",
}


def find_strategy(
    model: keras.Model, hardware: Hardware, requested: Any
) -> tuple[str | Topology, tf.distribute.Strategy | None]:
    """Return what `strategy=` and the model's scope ask for, and the user's strategy or None."""
    if isinstance(requested, Topology):
        return requested, None
    with outside_any_scope():
        own = model.distribute_strategy
    if tf.distribute.has_strategy() and tf.distribute.get_strategy() is not own:
        raise InputError(
            "This call is in a strategy's scope, but the model was not built in that scope. Move "
            "the call outside the `with strategy.scope():` block, and pass `strategy=strategy`."
        )
    if isinstance(requested, tf.distribute.Strategy) and spans_ranks(requested):
        requested = "multi_worker"  # its cluster is this process's only one
    if isinstance(requested, tf.distribute.Strategy):
        return _adopt(requested, hardware, Why.STRATEGY_PASSED(type(requested).__name__))
    if not isinstance(requested, str):
        raise InputError(
            f'strategy is {requested!r}. Pass a name such as "auto", or a tf.distribute.Strategy.'
        )
    if requested == "single" and _name(own) == "tpu":
        raise InputError(
            'The model was built in the scope of a TPUStrategy, so strategy="single" cannot run '
            "it. Build it in no scope; tfdist needs none."
        )
    joint = requested == "auto" and hardware.processes > 1
    if requested in ("auto", _name(own)) and is_from_scope(model) and not joint:
        return _adopt(own, hardware, Why.IN_SCOPE(type(own).__name__))
    return requested, None


def _adopt(
    strategy: tf.distribute.Strategy, hardware: Hardware, reason: Reason
) -> tuple[str | Topology, tf.distribute.Strategy | None]:
    if is_default(strategy):
        return "single", None
    name = _name(strategy)
    if name is None:
        raise HardwareError(
            f"This release of tfdist cannot run a {type(strategy).__name__}. Build the model in "
            'no scope, and pass strategy="auto" or a tf.distribute.MirroredStrategy.'
        )
    devices = tuple(map(short_name, strategy.extended.worker_devices))
    present = {short_name(device.name) for device in tf.config.list_logical_devices()}
    present.update(hardware.accelerators)
    if missing := [device for device in devices if device not in present]:
        raise HardwareError(
            f"The strategy uses {', '.join(missing)}, but TensorFlow has only "
            f'{", ".join(sorted(present))}. Name devices that exist, or use strategy="auto".'
        )
    topology = Topology(
        strategy=name,
        backend="tensorflow",
        replicas=len(devices),
        devices=devices,
        strategy_reasons=(reason,),
    )
    return topology, strategy


def _name(strategy: tf.distribute.Strategy) -> str | None:
    return next((name for kind, name in _NAMES.items() if isinstance(strategy, kind)), None)
