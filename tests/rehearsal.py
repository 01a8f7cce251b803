"""Logical CPU devices in the place of hardware that is absent. Each returns a strategy's name."""

import functools
import itertools
from dataclasses import replace

import keras

from tests.support import mirrored
from tfdist.hardware.description import Builds, Tpu

_INSTANCE_KEYS = itertools.count(1)


def jax_mirrored(patch, count):
    import jax

    devices = jax.local_devices()[:count]
    patch.setattr(jax, "local_devices", lambda: devices)
    return "mirrored" if count > 1 else "single"


def jax_tpu(patch):
    from tfdist.hardware import jax_devices

    cores = {n.replace("CPU", "TPU"): d for n, d in jax_devices.devices_by_name().items()}
    patch.setattr(jax_devices, "devices_by_name", lambda: cores)
    if keras.backend.backend() == "tensorflow":  # as tensorflow-cpu, which sees no accelerator
        from tfdist.hardware import tf_devices

        def probe(machine, probe=tf_devices.probe):
            builds = Builds((("jax", "0.7.2"), ("libtpu", "0.0.23")), ("tensorflow-cpu",))
            return probe(replace(machine, tpu=Tpu("v5e", len(cores)), builds=builds))

        patch.setattr(tf_devices, "_configured_cpu_devices", lambda: 0)
        patch.setattr(tf_devices, "probe", probe)
    return "tpu"


def show_tpu_to_tensorflow(patch, cores):
    from tfdist.hardware import tf_devices

    probe, names = tf_devices.probe, tuple(f"TPU:{core}" for core in range(cores))
    held = {"accelerators": names, "mesh_obstacle": "TPU taken"}
    patch.setattr(tf_devices, "probe", lambda machine: replace(probe(machine), **held))


def tensorflow_tpu(patch, cores):
    """The TPU's step, with a CPU collective for its one exchange, and all the rest under XLA."""
    import tensorflow as tf

    from tfdist.engines.tf import steps, strategies, tpu_system
    from tfdist.engines.tf.programs import call_program, trace
    from tfdist.engines.tf.replicas import stages

    def all_sum(value, cores):
        return tf.raw_ops.CollectiveReduceV2(
            input=value,
            group_size=cores,
            group_key=cores,
            instance_key=next(_INSTANCE_KEYS),
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            timeout_seconds=120,
        )

    def clustering():
        # XLA has no collectives between CPU devices, so it compiles the stretches between them.
        # Its code for CPUs can lose the gradient of a Max that it fuses; see docs/same-model.md.
        # Draws stay outside too, so that they can be compared with stock Keras's on a CPU.
        outside = ("CollectiveReduceV2", "Max", "StatelessRandom")
        return tf.xla.experimental.jit_scope(
            lambda n: not (n.op in outside or n.op.startswith(outside[-1]))
        )

    def clustered_stage(stage, *arguments, build=stages.Stage.build):
        with clustering():
            return build(stage, *arguments)

    def call_unfused(*arguments):  # an op that TensorFlow has fused would run outside XLA
        tf.config.optimizer.set_experimental_options({"remapping": False})
        try:
            return call_program(*arguments)
        finally:
            tf.config.optimizer.set_experimental_options({"remapping": True})

    strategy = _stand_in_strategy(cores)
    show_tpu_to_tensorflow(patch, cores)
    patch.setattr(strategies, "_NAMES", {type(strategy): "tpu", **strategies._NAMES})
    patch.setattr(tpu_system, "local_strategy", lambda: strategy)
    patch.setattr(tpu_system, "all_sum", all_sum)
    patch.setattr(tpu_system, "compile_for_core", trace)
    patch.setattr(stages.Stage, "build", clustered_stage)
    patch.setattr(steps, "call_program", call_unfused)
    return "tpu"


@functools.cache
def _stand_in_strategy(cores):
    import tensorflow as tf

    class StandIn(tf.distribute.MirroredStrategy):
        pass

    return StandIn([f"CPU:{core}" for core in range(cores)], tf.distribute.ReductionToOneDevice())


def any_count(patch, count):
    """`count` devices on the backend that is loaded."""
    return jax_mirrored(patch, count) if keras.backend.backend() == "jax" else mirrored(count)
