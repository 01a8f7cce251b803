"""TensorFlow's steps on JAX's mesh: what the parity suite does not already hold them to."""

import gc
import weakref

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from benchmarks.buffers import state_by_device
from tests import rehearsal
from tests.parity.oracle import Case, Engine, assert_parity
from tests.support import DEVICES, assert_same_weights, mlp, regression
from tfdist.engines.mesh.programs import Programs
from tfdist.engines.tf.bridge import internals, trial
from tfdist.engines.tf.bridge.rewrites import philox
from tfdist.model.lazy_tf import tf_variable_of
from tfdist.model.unallocated import is_lazy

X, Y = regression(37)
QUIET = {"batch_size": 8, "verbose": 0, "shuffle": False}
MESH = Engine("mesh", DEVICES, always_xla=True)


class Applies(layers.Layer):
    def __init__(self, function, **arguments):
        super().__init__(**arguments)
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


class Recomputed(layers.Layer):
    def build(self, shape):
        self.dense = layers.Dense(shape[-1], "gelu")
        self.dense.build(shape)

    def call(self, x):
        return keras.remat(self.dense)(x)


def positive_rows_only(y, predictions):
    """A partial likelihood, as Cox models are often written."""
    scores = tf.boolean_mask(predictions[:, 0], y[:, 0] > 0)
    return -tf.reduce_sum(scores - tf.math.log(tf.cumsum(tf.exp(scores)))) / 8


def with_functions_that_stablehlo_lacks(x):
    return tf.math.erf(x) + tf.asinh(x) + tf.sinh(x) * tf.cosh(x) + tf.asin(x / 2) + tf.acos(x / 2)


def in_float64():
    keras.config.set_dtype_policy("float64")
    return mlp()


@pytest.fixture
def compiled(monkeypatch):
    """The executables that the mesh has run."""
    found, find = {}, Programs.find

    def record(*arguments):
        program = find(*arguments)
        return found.setdefault(id(program), program)

    monkeypatch.setattr(Programs, "find", record)
    return found.values()


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(Recomputed(), Applies(with_functions_that_stablehlo_lacks)),
        lambda: mlp(loss=positive_rows_only),
        lambda: mlp(
            layers.Dropout(0.3), layers.Dense(7), layers.GaussianNoise(1), jit_compile=True
        ),
        in_float64,
    ],
    ids=["remat and rare functions", "a size from the data", "random layers", "float64"],
)
def test_trains_the_model_that_one_device_would(build):
    assert_parity(Case(build, regression(34), {"epochs": 2}, by_position=True), MESH)


@pytest.mark.parametrize("shape", [(3, 8), (5, 3, 7)])
def test_the_partitioned_generator_draws_what_xlas_own_does(shape):
    with internals.with_64_bits():
        state = np.array([0x0123456789ABCDEF, 2**64 - 3, 7], "uint64")  # the counter carries
        own = tf.function(
            lambda: tf.raw_ops.StatelessRandomUniformFullIntV2(
                shape=shape, key=state[:1], counter=state[1:], alg=1, dtype=tf.uint32
            ),
            jit_compile=True,
        )
        after, bits = jax.jit(philox, static_argnums=1)(state, shape)
    np.testing.assert_array_equal(bits, own())
    assert after.tolist() == [state[0], -(-np.prod(shape) // 4) - 3, 8]


def test_tf_random_draws_anew_for_each_row_and_step_and_follows_the_seeds():
    def noise(x):
        twins = [tf.random.uniform(tf.shape(x), seed=7) for _ in range(2)]
        return tf.concat([tf.random.normal(tf.shape(x)), twins[0], twins[1]], 1)

    def draws(seed):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((5,)), layers.Lambda(noise, (15,))])
        return [tfdist.predict(model, X[:24], 12, verbose=0, strategy="mesh") for _ in range(2)]

    first, second = draws(1)
    assert len(np.unique(np.concatenate([first, second])[:, :10])) == 48 * 10
    assert 0.8 < first[:, :5].std() < 1.2
    np.testing.assert_array_equal(first[:, 5:10], first[:, 10:])
    np.testing.assert_array_equal(draws(1)[0], first)
    assert not np.isin(draws(2)[0], first).any()


def test_the_host_runs_the_layers_that_only_prepare_text():
    words = np.random.default_rng(0).choice(["red", "green", "blue", "odd"], (20, 3))
    text = np.array([" ".join(row[: 1 + index % 3]) for index, row in enumerate(words)])

    def build():
        vectorize = layers.TextVectorization(vocabulary=["red", "green", "blue"], name="words")
        stack = [layers.Embedding(5, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
        model = keras.Sequential(
            [keras.Input((), dtype="string"), vectorize, *stack, layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        return model

    plan = assert_parity(Case(build, (text, Y[:20]), {"epochs": 2}), MESH)
    assert 'the host runs layer "words" (TextVectorization)' in plan.reason


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: tf.ensure_shape(tf.py_function(tf.sin, [x], x.dtype), x.shape), "EagerPyFunc"),
        (
            lambda x: x + tf.reduce_sum(tf.ones([tf.cast(x[0, 0] * 3 + 4, "int32") // 2])),
            "constant",
        ),
    ],
    ids=["no kernel", "no static shape"],
)
def test_what_xla_cannot_compile_is_named_by_layer_before_training(function, cause):
    model = mlp(Applies(function, name="culprit"))
    before = model.get_weights()
    with pytest.raises(tfdist.TfdistError, match=rf'"culprit".*{cause}.*\[mesh-uncompilable\]'):
        tfdist.fit(model, X, Y, strategy="mesh", **QUIET)
    np.testing.assert_equal(model.get_weights(), before)


def test_python_code_is_not_run_on_the_host_where_it_would_see_stale_weights():
    python = Applies(lambda x: tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), x.shape))
    model = keras.Sequential([keras.Input((5,)), python, layers.Dense(1)])
    with pytest.raises(tfdist.TfdistError, match=r"PyFunc.*mesh-uncompilable"):
        tfdist.predict(model, X, verbose=0, strategy="mesh")


def test_ids_are_counted_on_the_host_and_a_loss_may_call_a_lazy_model():
    def build():
        with tfdist.lazy():
            teacher = keras.Sequential([keras.Input((1,)), layers.Dense(1200)])
        count = layers.IntegerLookup(vocabulary=[3, 5, 9], output_mode="multi_hot")
        model = keras.Sequential([keras.Input((2,), dtype="int64"), count, layers.Dense(1)])
        model.compile("sgd", lambda y, found: tf.reduce_mean((teacher(y) - found) ** 2, axis=1))
        return model

    ids = np.random.default_rng(0).integers(0, 10, (16, 2))
    assert_parity(Case(build, (ids, Y[:16]), {"epochs": 1}), MESH._replace(strategy="sharded"))


def test_auto_takes_the_mesh_for_a_step_that_replicas_would_run_whole():
    def gram():
        whole = Applies(
            lambda x: x @ tf.linalg.inv(tf.matmul(x, x, True) + tf.eye(64)), name="whiten"
        )
        return mlp(layers.Dense(64), whole)

    plan = assert_parity(Case(gram, regression(16), {"epochs": 1}), Engine("auto", DEVICES))
    assert (plan.strategy, plan.split_share) == ("mesh", 1)
    assert "replicas would split only" in plan.reason


def test_with_tensorflow_cpu_a_tpu_is_reached_through_jax(monkeypatch):
    rehearsal.jax_tpu(monkeypatch)
    plan = assert_parity(Case(mlp, regression(16), {"epochs": 1}), Engine("auto", DEVICES))
    assert (plan.strategy, plan.backend, plan.devices[0]) == ("tpu", "tensorflow", "TPU:0")


def test_a_second_call_compiles_nothing_and_the_model_can_be_freed(compiled):
    model = mlp()
    for _ in range(2):
        tfdist.fit(model, X[:32], Y[:32], strategy="mesh", **QUIET)
    assert len(compiled) == 1
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_lazy_model_is_never_whole_and_a_callbacks_tf_function_sees_each_epoch():
    def build():
        keras.utils.set_random_seed(0)
        return mlp(layers.Dense(48 * DEVICES), layers.Dense(48 * DEVICES), optimizer="adam")

    def watching(model, seen):
        first = tf.function(lambda: tf.reduce_sum(model.weights[0]))
        return [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(first()))]

    stock, expected, found = build(), [], []
    with tfdist.lazy():
        ours = build()
    stock.fit(X[:32], Y[:32], epochs=3, callbacks=watching(stock, expected), **QUIET)
    arguments = {"epochs": 3, "callbacks": watching(ours, found), **QUIET}
    tfdist.fit(ours, X[:32], Y[:32], strategy="sharded", **arguments)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert all(map(is_lazy, ours.weights[2:7]))
    assert np.isnan(
        tf.reduce_sum(
            tf.raw_ops.ReadVariableOp(
                resource=tf_variable_of(ours.weights[2]).handle, dtype="float32"
            )
        )
    )
    total = sum(v.numpy().nbytes for v in [*ours.weights, *ours.optimizer.variables])
    assert max(state_by_device(ours).values()) < 1.05 * total / DEVICES
    assert_same_weights(ours, stock)


def test_versions_that_do_not_work_together_are_a_finding_with_a_fix(monkeypatch):
    def changed(_):
        raise TypeError("it takes another argument now")

    monkeypatch.setattr(internals, "hlo_to_stablehlo", changed)
    monkeypatch.setattr(trial, "_failure", trial._failure.__wrapped__)
    with pytest.raises(tfdist.TfdistError, match=r"another argument.*pip install.*bridge-broken"):
        tfdist.fit(mlp(), X, Y, strategy="mesh", **QUIET)


class StepsInATfFunction(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = keras.Sequential([layers.Dense(300), layers.Dense(1)])
        self.compile(keras.optimizers.SGD(0.001, 0.9))

    @tf.function
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.stack(data[0]) - data[1]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def test_a_users_tf_function_keeps_its_variables_as_they_gain_and_lose_memory():
    def trained(fit):
        keras.utils.set_random_seed(0)
        model = StepsInATfFunction()
        for strategy in ("single", "sharded", "single"):
            fit(model, strategy)
        return model

    ours = trained(lambda model, name: tfdist.fit(model, X[:16], Y[:16], strategy=name, **QUIET))
    assert_same_weights(ours, trained(lambda model, _: model.fit(X[:16], Y[:16], **QUIET)))
