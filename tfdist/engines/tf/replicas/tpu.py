"""Replicas that are a TPU's cores, under a TPUStrategy.

A core's program is traced once, outside the strategy, against the model's own variables. It is
then called on each core with that core's copies in place of the variables that it captured.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist.engines.tf import tpu_system
from tfdist.engines.tf.replicas.copies import Copies
from tfdist.engines.tf.replicas.launching import Launch

_STATIC_SHAPES = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)


class TpuReplicas:
    apart = True

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self.count = strategy, strategy.num_replicas_in_sync
        self.copies = Copies([strategy])

    def launch(self, launch: Launch) -> Sequence[tf.Tensor]:
        strategy, data = self._strategy, [launch.data(core) for core in range(self.count)]

        def step(core: tf.Tensor, *arrays: tf.Tensor) -> Sequence[tf.Tensor]:
            known = dict(zip(data[0], arrays, strict=True)) | launch.captures(lambda each: each)
            replica = launch.position(core), None, known
            return launch.program.build([replica], _Link(core, self.count))

        specs = [tf.TensorSpec([], tf.int32), *map(tf.TensorSpec.from_tensor, data[0].values())]
        program = tpu_system.compile_for_core(step, specs)
        stand_ins = {id(each.handle): self.copies.at(each, 0) for each in launch.program.variables}

        def on_core(arrays: list[Any]) -> Any:
            captures = [
                stand_ins[id(tensor)].handle if id(tensor) in stand_ins else tensor
                for tensor in program.captured_inputs
            ]
            core = tf.distribute.get_replica_context().replica_id_in_sync_group
            results = program.inference_fn.call_with_captures((core, *arrays), {}, captures)
            return [result for result in tf.nest.flatten(results) if result is not None]

        sent = strategy.experimental_distribute_values_from_function(
            lambda context: list(data[context.replica_id_in_sync_group].values())
        )
        results = strategy.run(on_core, args=(sent,), options=_STATIC_SHAPES)
        return strategy.experimental_local_results(results)[0]

    def exchange_seconds(self, values: int) -> None:
        return None


class _Link:
    def __init__(self, core: tf.Tensor, cores: int) -> None:
        self._core, self._cores = core, cores

    def sum(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tpu_system.all_sum(buffers[0], self._cores)]

    def concat(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Gather by summing buffers padded with zeros, in the 32-bit values that a TPU can sum."""
        (buffer,) = buffers
        words = (
            tf.bitcast(buffer, tf.int32) if buffer.dtype.size == 8 else tf.cast(buffer, tf.float32)
        )
        is_own = tf.reshape(tf.range(self._cores) == self._core, [-1] + [1] * words.shape.rank)
        (joined,) = self.sum([tf.where(is_own, words[None], tf.zeros([], words.dtype))])
        restore = tf.bitcast if buffer.dtype.size == 8 else tf.cast
        return [tf.reshape(restore(joined, buffer.dtype), [-1])]
