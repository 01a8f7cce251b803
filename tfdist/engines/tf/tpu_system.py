"""All the code that touches a real TPU through TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.tpu import tpu_strategy_util

from tfdist.engines.tf.programs import trace
from tfdist.errors import CheckError, Finding


@functools.cache
def local_strategy() -> tf.distribute.TPUStrategy:
    """Start the local TPU and return its strategy. It is cached, so a notebook's cell can rerun."""
    try:
        # Any other resolver asks the cloud's metadata server.
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
        if not tpu_strategy_util.get_initialized_tpu_systems():  # doing it again wipes the memory
            tf.tpu.experimental.initialize_tpu_system(resolver)
        strategy = tf.distribute.TPUStrategy(resolver)
        _run_xla(strategy)
    except tf.errors.OpError as error:
        cause = f"TensorFlow lists a TPU, but cannot run XLA on it ({type(error).__name__})."
        fix = (
            f'Run `pip install --force-reinstall "tensorflow-tpu=={tf.__version__}"`, which '
            "brings the libtpu that matches, and restart."
        )
        raise CheckError(Finding("tpu-not-linked", "error", cause, fix)) from error
    return strategy


def _run_xla(strategy: tf.distribute.Strategy) -> None:
    def probe(one: tf.Tensor) -> Any:
        return strategy.experimental_local_results(strategy.run(tf.add, args=(one, one)))

    trace(probe, [tf.TensorSpec([])])(tf.constant(1.0))[0].numpy()


def all_sum(value: tf.Tensor, cores: int) -> tf.Tensor:
    return tf.raw_ops.CrossReplicaSum(input=value, group_assignment=[list(range(cores))])


def compile_for_core(function: Callable[..., Any], specs: list[Any]) -> Any:
    # Under XLA the devices that ops were given while tracing, the host's, are ignored.
    return trace(function, specs, xla=True)
