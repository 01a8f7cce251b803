"""Comparing each strategy that runs here with stock Keras, for the same result and for speed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np

import tfdist
from tfdist.cli._verify_models import MODELS, make_data
from tfdist.errors import Finding, InputError, TfdistError
from tfdist.hardware.description import Hardware
from tfdist.planning.job_checks import check_job
from tfdist.planning.report import Report
from tfdist.planning.strategy import choose_strategy, spans_ranks

_STRATEGIES = (
    "single",
    "mirrored",
    "tpu",
    "horovod",
    "multi_worker",
    "mesh",
    "sharded",
    "pipeline",
)
# The models are compared after the first epoch, which compiles. The others are timed.
_STEPS, _EPOCHS = 20, 3
_BOUND = 1e-5
# TensorFlow cannot make a TPU multiply in more than bfloat16, which has 8 bits.
_BFLOAT16_BOUND = 2e-2
_FIX = "Train with another strategy for now, and report this with the output of this command."


class _Size(NamedTuple):
    batch: int
    width: int


# An accelerator's speed shows only with enough work in a step.
_ON_CPUS, _ON_ACCELERATORS = _Size(batch=32, width=16), _Size(batch=1024, width=256)


def verify(
    hardware: Hardware, only: Sequence[str] | None = None
) -> tuple[dict[str, Any], list[Finding]]:
    """Return the figures of each run, and a finding for each run that failed."""
    strategies = _chosen(hardware, only)
    size = _ON_ACCELERATORS if hardware.reached in ("GPU", "TPU") else _ON_CPUS
    in_bfloat16 = (hardware.backend, hardware.reached) == ("tensorflow", "TPU")
    bound = _BFLOAT16_BOUND if in_bfloat16 else _BOUND
    runs, findings = [], []
    with _full_precision(hardware):
        stock = {name: _train(keras.Model.fit, name, size, hardware) for name in MODELS}
        for strategy in strategies:
            fit = functools.partial(tfdist.fit, strategy=strategy)
            for name, expected in stock.items():
                distance = speed = None
                try:
                    record = _train(fit, name, size, hardware)
                except Exception as error:  # a driver may raise anything; go on with the other runs
                    result, cause = "failed", f"raised {type(error).__name__}: {error}".rstrip(".")
                else:
                    distance, speed = record.distance_to(expected), record.rows_per_second
                    result = "same" if distance <= bound else "differs"
                    cause = f"ended {distance:.1e} from Keras on one device; {bound:.0e} is allowed"
                runs.append(
                    {
                        "strategy": strategy,
                        "model": name,
                        "result": result,
                        "distance": distance,
                        "rows_per_second": speed,
                        "keras_rows_per_second": expected.rows_per_second,
                    }
                )
                if result != "same":
                    cause = f'With strategy="{strategy}", the model with {name} {cause}.'
                    findings.append(Finding("verify-failed", "error", cause, _FIX))
    return {"bound": bound, "steps": _STEPS, "batch_size": size.batch, "runs": runs}, findings


def runnable_strategies(hardware: Hardware) -> list[str]:
    """Return the strategies that can train one model here; under a launcher, on all its ranks."""

    def runs(strategy: str) -> bool:
        try:
            choose_strategy(hardware, strategy)
        except TfdistError:
            return False
        is_joint = hardware.processes == 1 or spans_ranks(strategy)
        return is_joint and Report(tuple(check_job(hardware, strategy))).ok

    return list(filter(runs, _STRATEGIES))


def _chosen(hardware: Hardware, only: Sequence[str] | None) -> Sequence[str]:
    runnable = runnable_strategies(hardware)
    if only is not None and not (only and set(only) <= set(runnable)):
        raise InputError(
            f'--strategies is "{",".join(only)}". Name some of those that run here: '
            f"{', '.join(runnable)}."
        )
    return only or runnable


class _Record(keras.callbacks.Callback):
    """A callback that records the first epoch's loss and weights, and the best epoch's speed."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.rows_per_second = rows, 0.0
        self._values: list[Any] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._began = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])  # waits for the device
        speed = self._rows / (time.perf_counter() - self._began)
        self.rows_per_second = max(self.rows_per_second, speed)
        if epoch == 0:
            self._values = [loss, *map(np.array, self.model.get_weights())]

    def distance_to(self, other: _Record) -> float:
        pairs = zip(self._values, other._values, strict=True)
        gaps = np.concatenate([np.abs(np.subtract(*pair)).ravel() for pair in pairs])
        return float(np.nan_to_num(gaps, nan=np.inf).clip(max=1e30).max())


def _train(fit: Callable[..., Any], name: str, size: _Size, hardware: Hardware) -> _Record:
    takes, build = MODELS[name]
    keras.utils.set_random_seed(0)
    model = build(size.width)
    model.compile(
        keras.optimizers.SGD(0.01, momentum=0.9, global_clipnorm=1.0),
        None if name == "own train_step" else "mse",
        jit_compile="auto" if hardware.xla_linked else False,
    )
    x, y = make_data((_STEPS - 1) * size.batch + 13)  # the last batch is small, and uneven
    record = _Record(len(y))
    arguments = {"batch_size": size.batch, "epochs": _EPOCHS, "shuffle": False, "verbose": 0}
    fit(model, x[takes], y, callbacks=[record], **arguments)
    return record


@contextmanager
def _full_precision(hardware: Hardware) -> Iterator[None]:
    if hardware.backend == "jax":
        import jax

        with jax.default_matmul_precision("highest"):
            yield
    else:
        import tensorflow as tf

        was_on = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_on)
