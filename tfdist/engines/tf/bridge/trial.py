"""Opening the TensorFlow-to-JAX bridge, after testing the unstable interfaces that it uses."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from tfdist.cluster.joining import start_mesh
from tfdist.errors import Finding, warn_or_raise
from tfdist.hardware.description import Hardware
from tfdist.planning.plan import Topology

if TYPE_CHECKING:
    from tfdist.engines.tf.bridge.steps import Bridge

_TESTED = '"tensorflow==2.22.*" "jax==0.10.*"'


def open_bridge(model: keras.Model, hardware: Hardware, topology: Topology) -> Bridge:
    """Start JAX and return the bridge. Raise `CheckError` if the two libraries are incompatible."""
    from tfdist.hardware import jax_devices

    cards, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    join = start_mesh if topology.ranks > 1 else None
    jax_devices.start_beside_tensorflow(hardware, list(map(cards.index, visible)), join)
    warn_or_raise(check_bridge(hardware))
    from tfdist.engines.tf.bridge.steps import Bridge

    return Bridge(model, hardware, topology)


def check_bridge(hardware: Hardware) -> list[Finding]:
    """Test the bridge by lowering a function that uses each unstable interface. This starts JAX."""
    failure = None if hardware.backend != "tensorflow" or hardware.mesh_obstacle else _failure()
    if failure is None:
        return []
    cause = (
        f"TensorFlow {tf.__version__} cannot hand its steps to JAX "
        f"{hardware.builds.version('jax')}, so no mesh can run ({failure})."
    )
    fix = f"Install a pair that works, such as `pip install {_TESTED}`, or upgrade tfdist."
    return [Finding("bridge-broken", "error", cause, fix)]


@functools.cache
def _failure() -> str | None:
    try:
        _lower_sample()
    except Exception as error:  # a changed interface raises anything at all
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def _lower_sample() -> None:
    import jax

    from tfdist.engines.tf.bridge import internals

    with tf.device("CPU:0"):
        total = tf.Variable(0, dtype=tf.int64)

    def mark(op: tf.Operation) -> tf.Tensor | None:
        return internals.custom_call("sample", op.inputs[0], 0) if op.type == "Neg" else None

    def add(start: tf.Tensor) -> tf.Tensor:
        total.assign(start)
        with internals.ops_replaced(mark):
            return total.assign_add(-start)

    program = internals.lower(add, [tf.TensorSpec([], tf.int64)])
    rewrites: dict[str, internals.Rewrite] = {"sample": lambda *_: jax.lax.abs}
    mesh = jax.sharding.AbstractMesh((1,), ("rows",))
    whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    with internals.with_64_bits():
        call = jax.jit(functools.partial(internals.call, program, rewrites))
        traced = call.trace(jax.ShapeDtypeStruct((), np.int64, sharding=whole))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    if "stablehlo.abs" not in text:
        raise ValueError("the lowered program is not the one that was traced")
