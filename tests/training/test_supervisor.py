"""From a real model to its plan: what fits, and what follows when a step cannot run."""

import warnings
from contextlib import ExitStack
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from tests.support import (
    ON_TENSORFLOW,
    assert_same_weights,
    mlp,
    quick_mlp,
    regression,
    two_output_model,
    two_targets,
)
from tfdist.cluster.team import Team
from tfdist.data.batch import Batch
from tfdist.engines import deferral
from tfdist.errors import CheckError, OutOfMemory
from tfdist.model.lazy import lazy
from tfdist.model.reading import reading_for
from tfdist.model.unallocated import is_lazy
from tfdist.planning.plan import POOLED
from tfdist.training import call as calls
from tfdist.training import inspection
from tfdist.training.arguments import Arguments

X, Y = regression()
QUIET = {"batch_size": 20, "shuffle": False, "verbose": 0}
# 4.4 MB of weights, and 17.7 MB with their gradients and Adam's state.
WIDE = Batch(np.zeros((60, 192), "float32"), np.zeros((60, 192), "float32"))


def wide_model():
    with lazy():
        model = keras.Sequential([keras.Input((192,)), *(layers.Dense(192) for _ in range(30))])
        model.compile("adam", "mse")
    return model


def supervised(model, example, memory, strategy="auto", micro_batch_size="auto"):
    """The supervisor of a training step on all of the example's rows, which has not run."""
    given = Arguments(model=model, verbose=0, strategy=strategy, micro_batch_size=micro_batch_size)
    hardware = calls.hardware_for(strategy)
    hardware = replace(hardware, device_memory=memory or hardware.device_memory)
    with ExitStack() as at_end, pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "hardware_for", lambda _: hardware)
        call = calls.Call("fit", given, Team(), at_end)
        reading = reading_for(model, "train", None, example.rows)
        return call.runner("train", call.open(example, reading), reading).supervisor


def sized(*arguments, **keywords):
    return supervised(*arguments, **keywords).plan


def test_a_small_model_on_one_device_is_neither_profiled_nor_analysed_nor_lazy(monkeypatch):
    monkeypatch.setattr(inspection, "profile_step", lambda *_: pytest.fail("profiled"))
    monkeypatch.setattr(deferral, "lazy", lambda: pytest.fail("deferred"))
    found = supervised(mlp(layers.Dense(512), optimizer="adam"), Batch(X, Y), None, "single")
    assert found.facts.split is None
    assert (found.plan.micro_batch_size, found.plan.split_share) == (None, 0)
    assert sized(mlp(), Batch(X, Y), None, micro_batch_size=3).micro_batch_size == 3


def test_a_model_too_large_for_one_device_is_split_alike_each_time():
    plan = sized(wide_model(), WIDE, 12_000_000)
    assert plan.strategy in POOLED and "does not fit on one" in plan.reason
    assert {plan} == {sized(wide_model(), WIDE, 12_000_000)}


def test_a_model_that_fits_nowhere_is_refused_with_what_would_fit():
    model = wide_model()
    with pytest.raises(CheckError, match=r"weights 4.45 MB.*Adafactor.*model-too-large"):
        sized(model, WIDE, 12_000_000, "single")
    assert all(is_lazy(layer.kernel) for layer in model.layers)


def test_the_optimizer_of_a_model_that_is_refused_gets_no_memory():
    model = mlp(layers.Dense(512), layers.Dense(512), optimizer="adam")
    with pytest.raises(CheckError, match="model-too-large"):
        sized(model, Batch(X, Y), 2_000_000, "single")
    slots = [each for each in model.optimizer.variables if tuple(each.shape) == (512, 512)]
    assert slots and all(map(is_lazy, slots))


def test_a_large_batch_gets_micro_batches_and_too_large_ones_a_warning():
    model, batch = mlp(layers.Dense(512, "relu")), Batch(*regression(4000))
    assert 200 < sized(model, batch, 4_000_000, "single").micro_batch_size < 2000
    with pytest.warns(tfdist.TfdistWarning, match="micro-batch-too-large"):
        assert sized(model, batch, 4_000_000, "single", 3000).micro_batch_size == 3000


def test_a_model_that_cannot_be_traced_is_let_through_and_the_plan_says_so():
    class FixedRows(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return keras.ops.reshape(x, (40, 8))

    plan = sized(mlp(FixedRows()), Batch(*regression()), 20_000, "single")
    assert plan.micro_batch_size is None and "activations are not estimated" in plan.reason


def test_the_estimate_leaves_training_as_it_was():
    x, y = two_targets()
    plain, estimated = two_output_model(), two_output_model()
    assert sized(estimated, Batch(x, tuple(y.values())), 4000, "single").micro_batch_size
    found, expected = (m.fit(x, y, verbose=0, shuffle=False).history for m in (estimated, plain))
    assert found == expected and len(found) == 3


def test_a_batch_too_large_for_batch_normalization_is_named_with_the_argument_to_pass():
    model = mlp(layers.Dense(512, "relu"), layers.BatchNormalization())
    batch = Batch(*regression(4000))
    with pytest.warns(tfdist.TfdistWarning, match=r"would fit.*micro_batch_size.*BatchNormal"):
        assert sized(model, batch, 4_000_000, "single").micro_batch_size is None
    with pytest.warns(tfdist.TfdistWarning, match="statistics from micro-batches"):
        assert sized(model, batch, 4_000_000, "single", 100).micro_batch_size == 100


@pytest.mark.skipif(not ON_TENSORFLOW, reason="JAX has no pipeline")
def test_a_pipeline_with_batch_normalization_trains_the_model_of_one_device():
    ours, stock = (quick_mlp(layers.BatchNormalization(), layers.Dense(8)) for _ in range(2))
    stock.set_weights(ours.get_weights())
    with warnings.catch_warnings(action="error", category=tfdist.TfdistWarning):
        plan = tfdist.fit(ours, X, Y, strategy="pipeline", **QUIET).plan
    assert plan.micro_batch_size is None and "needs the whole batch" in plan.reason
    stock.fit(X, Y, **QUIET)
    assert_same_weights(ours, stock)


def with_room_for(rows):
    def attempt(step):
        if (step.plan.micro_batch_size or len(X)) > rows:
            raise OutOfMemory(unharmed=True)
        return step.plan

    return attempt


def test_running_out_of_memory_brings_a_new_plan_on_the_same_devices():
    supervisor = supervised(mlp(), Batch(X, Y), None, "single")
    first = supervisor.plan
    with pytest.warns(tfdist.TfdistWarning, match="no room for a train step on (40|20) rows"):
        plan = supervisor.run(with_room_for(10), len(X))
    assert plan == supervisor.plan and plan.topology == first.topology
    assert plan.micro_batch_size == 10 and "ran out of memory" in plan.reason


def test_running_out_of_memory_never_changes_batch_statistics():
    supervisor = supervised(mlp(layers.BatchNormalization()), Batch(X, Y), None, "single")
    with pytest.raises(OutOfMemory, match=r"micro_batch_size=20 if BatchNormalization"):
        supervisor.run(with_room_for(10), len(X))
