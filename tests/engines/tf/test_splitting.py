"""Models that mix their rows, keep state or call Python, on several devices."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfdist
from tests.parity.models import compiled
from tests.support import FEATURES, assert_same_weights, mirrored, mlp, quick_mlp, regression

X, Y = regression(40)
QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


class Contrast(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.logsumexp(x @ ops.transpose(x), axis=1)))
        return x


class RunningMaximum(layers.Layer):
    def build(self, shape):
        self.highest = self.add_weight(shape[1:], "zeros", trainable=False, name="highest")

    def call(self, x):
        self.highest.assign(ops.maximum(self.highest, ops.max(x, axis=0)))
        return x


class Recomputed(layers.Wrapper):
    def call(self, x):
        return keras.remat(self.layer)(x)


class Gated(layers.Layer):
    """Mixes rows behind a gate that starts closed."""

    def build(self, shape):
        self.gate = self.add_weight((), "zeros")

    def call(self, x):
        return x + self.gate * ops.mean(x, axis=0)


class CentredInTraining(layers.Layer):
    def call(self, x, training=False):
        return x - ops.mean(x, axis=0) if training else x


class InsideFunction(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape[1:], "ones")

    @tf.function
    def call(self, x):
        return x * self.scale


class Stashing(keras.Sequential):
    def call(self, x):
        self.hidden = self.layers[0](x)
        return self.layers[1](self.hidden)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(y_pred - y)) + ops.mean(ops.square(self.hidden))


def stashing():
    keras.utils.set_random_seed(0)
    model = Stashing([keras.Input((FEATURES,)), layers.Dense(3), layers.Dense(1)])
    model.compile("sgd")
    return model


def untracked_counter():
    calls = tf.Variable(0.0, trainable=False, name="calls")
    return quick_mlp(layers.Lambda(lambda x: x + 0.01 * calls.assign_add(1.0), (8,)))


def recomputed():
    # First and linear: elsewhere the recomputation races Keras's own update of the weights.
    keras.utils.set_random_seed(0)
    stack = [Recomputed(layers.Dense(3, kernel_initializer="ones")), layers.Dense(1)]
    model = keras.Sequential([keras.Input((FEATURES,)), *stack])
    model.compile("sgd", "mse")
    model.supports_jit = False
    return model


def stateful_rnn():
    keras.utils.set_random_seed(0)
    recurrent = layers.SimpleRNN(1, stateful=True)
    model = keras.Sequential(
        [keras.Input((FEATURES,), 8), layers.Reshape((FEATURES, 1)), recurrent]
    )
    model.compile("sgd", "mse")
    model.supports_jit = False
    return model


class Sometimes(layers.Wrapper):
    def call(self, x):
        return ops.cond(ops.all(x < 2), lambda: self.layer(x, training=True), lambda: x)


def applying(function):
    return lambda: quick_mlp(layers.Lambda(function, (8,), name="odd"))


# With what the plan must name as running on the whole batch.
UNUSUAL = {
    "centres the batch": (applying(lambda x: x - ops.mean(x, axis=0)), None),
    "mixes behind a gate": (lambda: quick_mlp(Gated()), None),
    "centres in training": (lambda: quick_mlp(CentredInTraining()), None),
    "stores a tensor for the loss": (stashing, None),
    "reads weights in a tf.function": (lambda: quick_mlp(InsideFunction()), None),
    "has a variable that Keras does not track": (untracked_counter, None),
    "keeps a running maximum": (lambda: quick_mlp(RunningMaximum()), None),
    "has its batch size written in": (applying(lambda x: ops.reshape(x, (8, 8))), None),
    "has a stateful RNN": (stateful_rnn, None),
    "is rematerialized": (recomputed, None),
    "contrasts its rows": (lambda: quick_mlp(Contrast(name="odd")), 'MatMul in layer "odd"'),
    "scans its rows": (applying(lambda x: ops.cumsum(x, 0) / 8), 'Cumsum in layer "odd" (Lambda)'),
    "normalizes inside a cond": (
        lambda: quick_mlp(Sometimes(layers.BatchNormalization(), name="odd")),
        'If in layer "odd"',
    ),
}


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_model_is_split_and_trains_the_same(kind):
    build, unproven = UNUSUAL[kind]
    stock, ours = build(), build()
    stock.fit(X, Y, **QUIET)
    plan = tfdist.fit(ours, X, Y, **QUIET).plan
    assert_same_weights(ours, stock)
    assert plan.replicas == 3 and plan.split_share > 0.6
    assert unproven in str(plan) if unproven else not plan.unproven


def test_the_plan_names_the_optimizer_for_its_own_ops():
    stack = [keras.Input((FEATURES,)), layers.Embedding(2, 4), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential(stack)
    model.compile("rmsprop", "mse")
    plan = tfdist.fit(model, (X > 0).astype("int32"), Y, **QUIET).plan
    assert [each.owner for each in plan.unproven] == ["the optimizer"]


def test_a_model_that_runs_eagerly_stays_on_one_device_and_says_why():
    with pytest.warns(tfdist.TfdistWarning, match="one device, not on 3.*runs eagerly"):
        assert tfdist.fit(quick_mlp(run_eagerly=True), X, Y, **QUIET).plan.replicas == 1


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: ops.sort(x, axis=0),
        lambda x: ops.take(x, [3, 1, 0, 2, 7, 7, 5, 4], axis=0),
        lambda x: ops.matmul(ops.tri(8) / 8, x),
    ],
    ids=["sort", "take", "matmul"],
)
def test_the_layers_around_one_that_mixes_rows_are_still_split(mix):
    wide = [layers.Dense(64, "tanh"), layers.Dense(64)]
    model = quick_mlp(layers.Lambda(mix, (8,)), *wide)
    assert tfdist.fit(model, X, Y, epochs=0, **QUIET).plan.split_share > 0.95


def test_a_first_call_on_one_row_does_not_hide_that_a_model_mixes_its_rows():
    model = UNUSUAL["scans its rows"][0]()
    tfdist.predict(model, X[:1], verbose=0)
    np.testing.assert_allclose(
        tfdist.predict(model, X, verbose=0), model.predict(X, verbose=0), atol=1e-6
    )


@pytest.mark.parametrize("length", [None, 3])
def test_text_is_padded_by_the_whole_batch_and_the_layers_after_it_are_split(length):
    def build():
        keras.utils.set_random_seed(0)
        vectorize = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=length)
        stack = [layers.Embedding(4, 16), layers.Dense(16), layers.GlobalAveragePooling1D()]
        inputs = keras.Input((1,), dtype="string")
        return compiled(
            keras.Sequential([inputs, vectorize, *stack, layers.Dense(1)]), "adam", "mse"
        )

    texts, stock, ours = tf.constant([["a"], ["b b"], ["a"]] * 4 + [["a b a b"]]), build(), build()
    stock.fit(texts, Y[:13], **QUIET)
    assert tfdist.fit(ours, texts, Y[:13], **QUIET).plan.split_share > 0.9
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("micro_batch_size", ["auto", 2])
def test_python_code_runs_once_a_step_on_the_whole_batch(micro_batch_size):
    seen = []

    def note(part):
        seen.append(len(part))
        return np.float32(len(seen))

    def build():
        return applying(lambda x: x / tf.reshape(tf.numpy_function(note, [x], x.dtype), []))()

    stock, ours = build(), build()
    stock.fit(X, Y, **QUIET)
    seen.clear()
    tfdist.fit(ours, X, Y, micro_batch_size=micro_batch_size, **QUIET)
    assert seen == [8] * 5
    assert_same_weights(ours, stock)


def test_python_code_may_set_a_gate_or_sit_in_a_switch_and_a_variable_may_grow():
    class Counting(layers.Layer):
        def build(self, shape):
            self.gate = self.add_weight((), "zeros", trainable=False)
            self.seen = tf.Variable(tf.zeros([0]), trainable=False, shape=[None])
            self.scale = self.add_weight((), "ones", trainable=False)
            self.calls = iter(range(100))

        def call(self, x):
            def count():
                return tf.numpy_function(lambda: np.float32(next(self.calls)), [], "float32")

            def open_gate():
                return self.gate.assign(self.gate + 0.1)

            self.seen.assign(tf.concat([self.seen, x[:, 0]], 0))
            with tf.control_dependencies([tf.py_function(open_gate, [], "float32")]):
                gate = tf.identity(self.gate.value.read_value())
            branch = tf.cast(x[0, 0] > 0, "int32")
            number = tf.switch_case(branch, [lambda: count() * self.scale.value] * 2)
            return x * gate + 0.01 * tf.reshape(number, []) + tf.reduce_mean(self.seen)

        def compute_output_shape(self, shape):
            return shape

    stock, ours = quick_mlp(Counting()), quick_mlp(Counting())
    stock.fit(X, Y, **QUIET)
    tfdist.fit(ours, X, Y, **QUIET)
    assert_same_weights(ours, stock)


def test_all_replicas_get_the_same_draws_from_tf_random():
    def trained(fit):
        model = applying(lambda x: x * tf.random.uniform([8]) + tf.random.normal(tf.shape(x)))()
        fit(model, X, Y, **QUIET)
        return model

    assert_same_weights(
        trained(tfdist.fit), trained(lambda *a, **k: tfdist.fit(*a, **k, strategy=mirrored(2)))
    )


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("micro_batch_size", ["auto", 2])
def test_keras_random_layers_draw_what_they_draw_on_one_device(jit_compile, micro_batch_size):
    def build():
        keras.utils.set_random_seed(0)
        noisy = layers.GaussianNoise(0.3), layers.Dense(7), layers.Dropout(0.5)
        return mlp(*noisy, jit_compile=jit_compile)

    stock, ours = build(), build()
    stock.fit(X, Y, **QUIET)
    assert tfdist.fit(ours, X, Y, micro_batch_size=micro_batch_size, **QUIET).plan.split_share == 1
    assert_same_weights(ours, stock)


def test_inputs_with_different_row_counts_are_split_too():
    class TwoBatches(keras.Sequential):
        def train_step(self, data):
            joined = ops.concatenate(data[0], axis=0)
            return super().train_step((joined, joined[:, :1]))

    def build():
        keras.utils.set_random_seed(0)
        model = TwoBatches([keras.Input((FEATURES,)), layers.Dense(32, "tanh"), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    many, few = (tf.data.Dataset.from_tensor_slices(X[: 4 * n]).batch(n) for n in (8, 3))
    data, stock, ours = tf.data.Dataset.zip(((many, few),)), build(), build()
    stock.fit(data, shuffle=False, verbose=0)
    assert tfdist.fit(ours, data, verbose=0).plan.split_share > 0.9
    assert_same_weights(ours, stock)


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
def test_a_grouped_convolution_is_split_although_keras_wraps_it_in_a_function():
    def build():
        keras.utils.set_random_seed(0)
        return quick_mlp(layers.Reshape((2, 4)), layers.Conv1D(4, 2, groups=2), layers.Flatten())

    stock, ours = build(), build()
    stock.fit(X, Y, **QUIET)
    assert tfdist.fit(ours, X, Y, **QUIET).plan.replicas == 3
    assert_same_weights(ours, stock)
