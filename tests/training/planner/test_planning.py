"""`tfdist.plan`, against real buffers, the compiler and real runs."""

import random
import time
from collections import Counter
from contextlib import nullcontext

import jax
import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from benchmarks import planned_models
from benchmarks.compiler_figure import compiled_activations
from tests.support import DEVICES, ON_TENSORFLOW, mlp, quick_mlp, regression, two_output_model
from tfdist.hardware.catalogue import Device
from tfdist.hardware.description import Builds
from tfdist.model.unallocated import is_lazy
from tfdist.survival import DeepHit, DeepHitLoss
from tfdist.training.planner import compiling, planning, timing
from tfdist.training.planner.query import Query

P100 = "kaggle-p100"


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_WINDOW_SECONDS", 0.005)


def real_bytes(variables):
    return sum(variable.numpy().nbytes for variable in variables)


def bytes_by_device(variables):
    found = Counter()
    for variable in variables:
        if ON_TENSORFLOW and not is_lazy(variable):  # the mesh has a copy on each device
            found.update(dict.fromkeys(jax.local_devices(), variable.numpy().nbytes))
        else:
            held = variable.stored.array if is_lazy(variable) else variable.value
            found.update({shard.device: shard.data.nbytes for shard in held.addressable_shards})
    return found


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """It has no config."""

    def __call__(self, step):
        return 0.1 * 0.5 ** keras.ops.cast(step, "float32")


@pytest.mark.parametrize(
    ("policy", "optimizer"),
    [
        ("float32", lambda: keras.optimizers.SGD(Halving())),
        ("float32", lambda: keras.optimizers.Adafactor()),
        ("float32", lambda: keras.optimizers.Adam(use_ema=True, gradient_accumulation_steps=2)),
        ("mixed_float16", lambda: keras.optimizers.AdamW(amsgrad=True)),
        ("bfloat16", lambda: keras.optimizers.RMSprop()),
    ],
)
def test_weight_and_optimizer_bytes_are_those_of_the_real_variables(policy, optimizer):
    keras.config.set_dtype_policy(policy)
    frozen = layers.Dense(7, trainable=False)
    model = mlp(layers.BatchNormalization(), frozen, optimizer=optimizer())
    plan = tfdist.plan(model, P100)
    assert not model.optimizer.built and plan.precision == policy
    model.optimizer.build(model.trainable_weights)
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    slots = {id(each): each for each in [*model.optimizer.variables, *inner.variables]}
    expected = map(real_bytes, [model.weights, model.trainable_weights, slots.values()])
    assert plan.memory[:3] == tuple(expected) and plan.bytes_per_device == sum(plan.memory)


def uneven_model(depth=6):
    """1 MB of weights for six layers, whose sizes no device count divides."""
    with tfdist.lazy():
        hidden = [layers.Dense(203 + 6 * (index % 2)) for index in range(depth)]
        model = keras.Sequential([keras.Input((203,)), *hidden])
        model.compile("adam", "mse")
    return model


def test_a_split_model_lies_on_the_devices_as_planned(monkeypatch):
    monkeypatch.setenv("TFDIST_DEVICE_MEMORY", "2.5MB")
    model = uneven_model()
    plan = tfdist.plan(model, batch_size=8)
    assert plan.strategy == "sharded" and plan.fits and plan.measured, plan
    assert all(is_lazy(layer.kernel) and layer.kernel.stored is None for layer in model.layers)
    ran = tfdist.fit(model, np.ones((8, 203)), np.ones((8, 209)), 8, verbose=0).plan
    assert (ran.strategy, ran.micro_batch_size) == (plan.strategy, plan.micro_batch_size)
    weights, slots = map(bytes_by_device, (model.weights, model.optimizer.variables))
    assert (plan.memory.weights, plan.memory.optimizer) in [(weights[d], slots[d]) for d in weights]


def test_what_the_plan_says_does_not_fit_is_refused_before_it_is_allocated(monkeypatch):
    monkeypatch.setenv("TFDIST_DEVICE_MEMORY", "600kB")
    model = uneven_model(depth=2 * DEVICES)  # a device's part of the variables alone is 1 MB
    plan = tfdist.plan(model, price_per_hour=1)
    assert (plan.fits, plan.seconds, plan.cost) == (False, None, None)
    assert "devices with" in str(plan)
    with pytest.raises(tfdist.TfdistError, match=r"would fit.*devices with.*model-too-large"):
        tfdist.fit(model, np.ones((32, 203)), np.ones((32, 209)), verbose=0)
    large = [v for v in (*model.weights, *model.optimizer.variables) if len(v.shape) == 2]
    assert large and all(map(is_lazy, large))


@pytest.mark.parametrize(("name", "rows"), [("mlp", 2048), ("cnn", 64), ("transformer", 32)])
def test_activations_are_within_a_quarter_of_the_compilers_figure(name, rows):
    with nullcontext() if ON_TENSORFLOW else tfdist.lazy():  # JAX would compile each initializer
        model = getattr(planned_models, name)(**{"blocks": 1} if name == "transformer" else {})
    model.compile("sgd", model.loss, jit_compile=True)  # Adam would only compile for longer
    planned = tfdist.plan(model, "kaggle-cpu", batch_size=rows).memory.activations
    compiled = compiled_activations(model, *planned_models.data_for(model, rows))
    assert planned == pytest.approx(compiled, rel=0.25)


def test_a_recurrent_layer_works_once_for_each_position():
    def planned(length):
        model = keras.Sequential([keras.Input((None, 8)), layers.LSTM(16)])
        model.compile("sgd", "mse")
        return tfdist.plan(model, P100, input_shape=(length, 8)).memory.activations

    assert planned(400) == pytest.approx(4 * planned(100), rel=0.05)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="JAX's trace has the reserve space's own size")
def test_cudnn_keeps_its_gates_for_each_position():
    import tensorflow as tf

    class Cudnn(layers.Layer):
        def build(self, shape):
            self.flat = self.add_weight((4 * 16 * (8 + 16 + 2),))

        def call(self, x):
            state = tf.zeros((1, tf.shape(x)[0], 16))
            arguments = {"input_h": state, "input_c": state, "params": self.flat.value}
            return tf.raw_ops.CudnnRNN(input=tf.transpose(x, (1, 0, 2)), **arguments)[0][-1]

    model = keras.Sequential([keras.Input((100, 8)), Cudnn()])
    model.compile("sgd", "mse")
    # The outputs, their gradients, four gates and the cell's state.
    least = 32 * 100 * 16 * 4 * 7
    assert least < tfdist.plan(model, "kaggle-cpu").memory.activations < 1.5 * least


def test_the_compiler_cannot_be_asked_for_without_its_plugin(monkeypatch):
    monkeypatch.setattr(compiling, "find_builds", lambda _: Builds())
    with pytest.raises(tfdist.TfdistError, match=r"jax\[cuda12\]"):
        planning.plan_machines(mlp(), Query.checked(P100, 32, None, 1, None, compiler=True))
    with pytest.raises(tfdist.TfdistError, match="compiler is 'yes'"):
        Query.checked(P100, 32, None, 1, None, compiler="yes")


def test_training_goes_as_if_no_plan_had_been_made():
    def trained(planned):
        middle = layers.Dropout(0.3, seed=1), layers.BatchNormalization()
        # By the made-up targets, "accuracy" would become another metric than by the real ones.
        model = quick_mlp(*middle, optimizer="adam", outputs=2, metrics=["accuracy"])
        if planned:
            python_seed = random.getstate()
            assert tfdist.plan(model, rows=40, batch_size=8).measured
            assert random.getstate() == python_seed
        x, y = regression()
        history = model.fit(x, (y > 0).astype("float32"), 8, verbose=0, shuffle=False).history
        return history, [v.numpy().tolist() for v in (*model.variables, *model.optimizer.variables)]

    assert trained(True) == trained(False)


def test_an_interrupted_plan_leaves_a_trained_model_as_it_was(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def state():
        variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        return [variable.numpy().tolist() for variable in variables]

    model = quick_mlp(optimizer=keras.optimizers.SGD(momentum=0.9))
    model.fit(*regression(32), verbose=0)
    before = state()
    monkeypatch.setattr(timing._Clock, "advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tfdist.plan(model)
    assert state() == before


def test_the_clock_keeps_compiling_and_warming_up_out_of_a_steps_time(monkeypatch):
    clock = timing._Clock(_began=0)
    # The time, the steps done, and whether that run of steps compiled.
    for now, done, compiled in [(3, 1, True), (4, 3, False), (6, 4, True), (7, 14, False)]:
        monkeypatch.setattr(time, "perf_counter", lambda now=now: now)
        clock.advance(done, {}, compiled)
    assert (clock.compiling, clock.compiling_steps, clock.windows) == (5, 2, [0.5, 0.1])


@pytest.mark.parametrize(
    ("flops", "measured", "note"), [(3e3, True, "of the 4000 rows"), (1, False, "too long")]
)
def test_a_slow_step_is_timed_on_fewer_rows_or_estimated(monkeypatch, flops, measured, note):
    slow = Device(kind="CPU", memory=0, tflops_float32=flops / 1e12, memory_gb_per_s=1)
    monkeypatch.setattr(planning, "probe_device", lambda *_: slow)
    plan = tfdist.plan(quick_mlp(), batch_size=4000)
    assert plan.measured == measured and note in plan.notes[0] and plan.seconds.low > 0


def test_several_machines_come_side_by_side_each_with_its_price():
    names = ["kaggle-cpu", "kaggle-t4x2", P100, "kaggle-tpu-v3-8"]
    prices = {"kaggle-t4x2": 2, "Kaggle-P100": 0}
    plans = tfdist.plan(two_output_model(), names, rows=1000, epochs=2, price_per_hour=prices)
    choices = [(plan.strategy, plan.replicas) for plan in plans]
    assert choices == [("single", 1), ("single", 1), ("single", 1), ("tpu", 8)]
    assert "too small to gain" in plans[1].reason
    assert plans[3].backend == keras.backend.backend() and plans[3].bridged == ON_TENSORFLOW
    assert all(plan.xla for plan in plans[1:])
    assert (plans[0].cost, plans[2].cost) == (None, (0, 0))
    assert plans[1].cost == pytest.approx([2 * seconds / 3600 for seconds in plans[1].seconds])
    heading, _, machines, *_ = str(plans).splitlines()
    assert heading == "64 steps of 32 rows" and machines.split() == ["Machine", *names]
    assert str(plans).count("an estimate") == 8  # of memory, and of time


def test_a_step_with_enough_work_is_planned_on_both_gpus():
    with tfdist.lazy():
        model = mlp(layers.Dense(1024), layers.Dense(1024))
    plan = tfdist.plan(model, "kaggle-t4x2", batch_size=8192)
    assert (plan.strategy, plan.replicas) == ("mirrored", 2) and plan.split_share > 0.9


def test_targets_are_made_up_for_each_kind_of_loss():
    survival = DeepHit(3, 10)
    survival.compile("adam", DeepHitLoss())
    inputs = {
        "ids": keras.Input((None,), dtype="int32", name="ids"),
        "age": keras.Input((1,), name="age"),
    }
    words = layers.Embedding(9, 4)(inputs["ids"])
    mixed = keras.Model(inputs, {"tags": layers.Dense(5)(words), "risk": inputs["age"] * 2})
    mixed.compile("adam", {"tags": "sparse_categorical_crossentropy", "risk": "mse"})
    for model, shape in [(survival, (6,)), (mixed, (20,)), (mixed, {"ids": [20]})]:
        plan = tfdist.plan(model, P100, input_shape=shape)
        assert plan.seconds and not plan.notes, plan


def test_a_step_that_cannot_be_traced_leaves_its_figures_unknown():
    model = mlp(run_eagerly=True)
    plan = tfdist.plan(model, "kaggle-t4x2")
    assert (plan.strategy, plan.seconds, plan.largest_batch) == ("single", None, None)
    assert plan.memory.weights == real_bytes(model.weights) and "runs eagerly" in plan.notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hardware": "T5"}, 'no machine "T5"'),
        ({"hardware": 2}, "hardware is 2"),
        ({"hardware": []}, "names no machine"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"rows": 1e6}, "rows is 1000000.0"),
        ({"epochs": 10**400}, "at most"),
        ({"price_per_hour": float("nan")}, "price_per_hour is nan"),
        ({"price_per_hour": {"4xV100": 1}}, "not being planned"),
        ({"input_shape": None}, r"leaves a size open.*input_shape=\(128, 5\)"),
        ({"input_shape": (None, 9, 5)}, "without the batch's axis"),
        ({"input_shape": (9, 6)}, r"takes rows of shape \(None, 5\)"),
        ({"input_shape": {"x": (9, 5)}}, "the model's inputs are"),
        ({"model": keras.Sequential()}, "before `tfdist.plan`"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    model = keras.Sequential([keras.Input((None, 5)), layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(tfdist.TfdistError, match=message):
        tfdist.plan(**{"model": model, "hardware": P100, "input_shape": (9, 5), **arguments})


def test_rows_that_only_a_layers_own_code_rejects_are_refused():
    class Positions(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return x + np.ones((9, 5), "float32")

    model = keras.Sequential([keras.Input((None, 5)), Positions(), layers.Dense(1)])
    model.compile("sgd", "mse")
    assert tfdist.plan(model, P100, input_shape=(9, 5)).seconds
    with pytest.raises(tfdist.TfdistError, match=r"cannot take rows of shape \(10, 5\)"):
        tfdist.plan(model, P100, input_shape=(10, 5))


def test_timing_this_machine_leaves_a_recurrent_layers_state_alone():
    recurrent = layers.SimpleRNN(2, stateful=True)
    model = keras.Sequential([keras.Input((3, 2), batch_size=4), recurrent])
    model.compile("sgd", "mse")
    assert tfdist.plan(model, batch_size=4).measured
    assert not keras.ops.convert_to_numpy(recurrent.states[0]).any()
