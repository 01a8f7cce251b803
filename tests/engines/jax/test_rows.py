"""The proof that micro-batches add up to the batch. Its oracle is the arithmetic itself."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax
from keras import layers, ops

import tfdist
from tests.parity.mixing import MIXING, AddLoss, Apply, WithState, centre_gradient, clip_gradient
from tests.parity.models import compiled
from tests.parity.oracle import ROUNDING
from tests.support import assert_same_weights, mlp, regression
from tfdist.data.batch import Batch
from tfdist.engines.jax.rows import prove_split_rules
from tfdist.model.forward import PureModel, new_spare_seed

# As many rows as positions and features, so that no shape gives the row axis away.
SIDE = 6
X = np.random.default_rng(0).normal(size=(SIDE,) * 3).astype("float32")
MATRIX = np.random.default_rng(1).normal(size=(SIDE, SIDE)).astype("float32")
QUIET = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}


def around(layer):
    model = keras.Sequential([layers.Dense(SIDE, "tanh"), layer])
    model.build(X.shape)
    return model


def prove(model, x=X, sizes=()):
    return prove_split_rules(PureModel(model, new_spare_seed()), Batch(x), True, sizes)


def adds_up(function):
    """Whether two parts of a batch give the values and gradients of the whole."""

    @jax.jit
    def passes(x, upstream):
        result, backward = jax.vjp(function, x)
        return jnp.hstack([each.reshape(len(x), -1) for each in (result, *backward(upstream))])

    upstream = np.random.default_rng(2).normal(size=X.shape).astype("float32")
    parts = [passes(X[part], upstream[part]) for part in (slice(2), slice(2, None))]
    return np.allclose(np.concatenate(parts), passes(X, upstream), atol=1e-4)


def on_axis(function):
    """From a function that mixes along the first axis, one that mixes along a given axis."""
    return lambda x, axis: jnp.swapaxes(function(jnp.swapaxes(x, 0, axis)), 0, axis)


def reducing(function):
    return lambda x, axis: x + function(x, axis=axis, keepdims=True)


def pooling(start, operation):
    def pool(x, axis):
        window = [3 if each == axis else 1 for each in range(3)]
        return lax.reduce_window(x, start, operation, window, [1] * 3, "SAME")

    return pool


def scattering(method):
    def scatter(x):
        updates = x[1] + x[0]
        return getattr(x.at[0], method)(updates, unique_indices=True)

    return on_axis(scatter)


def convolve(x):
    return lax.conv_general_dilated(
        x, np.stack([MATRIX] * 3), [1], "SAME", dimension_numbers=("WNC", "WIO", "WNC")
    )


def shift(x, axis):
    return lax.pad(x, 0.0, [(1, -1, 0) if each == axis else (0, 0, 0) for each in range(3)])


def branch(x):
    return lax.cond(jnp.sum(MATRIX) > 0, lambda: x - x.mean(0), lambda: x - x.max(0))


def reverse_thrice(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1][::-1]), (0, x))[1]


@jax.custom_jvp
def centre_tangent(x):
    return x


centre_tangent.defjvp(lambda x, tangent: (x[0], tangent[0] - tangent[0].mean(0)))


def centre_cotangent(x):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, upstream: (upstream - upstream.mean(0),))
    return identity(x)


# Each mixes the entries along the axis that it is given, and no others.
ALONG_AN_AXIS = {
    **{f.__name__: reducing(f) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod)},
    **{f.__name__: reducing(f) for f in (jnp.argmax, jnp.argmin)},
    "all": reducing(lambda x, **axis: jnp.all(x > -1, **axis)),
    "any": reducing(lambda x, **axis: jnp.any(x > 1, **axis)),
    **{f.__name__: f for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)},
    "sort": jnp.sort,
    "top_k": on_axis(lambda x: x * lax.top_k(x.T, 1)[0].T),
    "rev": jnp.flip,
    "concatenate": lambda x, axis: jnp.roll(x, 1, axis),
    "split": on_axis(lambda x: x + jnp.split(x, [1])[0]),
    "slice": on_axis(lambda x: x + x[:1]),
    "stack": on_axis(lambda x: jnp.stack(jnp.unstack(x)[::-1])),
    "tile": on_axis(lambda x: jnp.tile(x, (2, 1, 1)).reshape(len(x), 2, *x.shape[1:])[:, 0]),
    "reshape": on_axis(lambda x: x.reshape(x.shape[::-1]).T),
    "pad": shift,
    "dynamic_slice": lambda x, axis: x + lax.dynamic_slice_in_dim(x, jnp.int32(1), 1, axis),
    "dynamic_update_slice": on_axis(
        lambda x: lax.dynamic_update_slice_in_dim(
            x, jnp.ones_like(x, shape=(1, *x.shape[1:])), 0, 0
        )
    ),
    "iota": lambda x, axis: x * lax.broadcasted_iota("float32", x.shape, axis),
    "gather": lambda x, axis: x + jnp.take(x, np.array([1]), axis),
    "batched gather": lambda x, axis: jnp.take_along_axis(x, (x > 0).astype("int32"), axis),
    **{f"scatter {name}": scattering(name) for name in ("set", "add", "max", "min", "mul")},
    "scatter of a constant": on_axis(lambda x: x.at[np.array([0])].set(1.0)),
    "window sum": pooling(0.0, lax.add),
    "window max": pooling(-np.inf, lax.max),
    "window min": pooling(np.inf, lax.min),
    "fft": lambda x, axis: jnp.fft.fft(x, axis=axis).real,
    "dot_general": on_axis(lambda x: jnp.einsum("abc,dbc,dbe->abe", x, x, x, optimize=False)),
    "convolution": on_axis(convolve),
    "scan": on_axis(lambda x: lax.scan(lambda c, row: (c + row, c), 0 * x[0], x)[1]),
    "cond": on_axis(branch),
    "while": on_axis(lambda x: x * reverse_thrice(lax.stop_gradient(x))),
    "jit": on_axis(jax.jit(lambda x: x - x.mean(0))),
    "remat": on_axis(jax.checkpoint(lambda x: x - x.mean(0))),
    "custom_jvp": on_axis(centre_tangent),
    "custom_vjp": on_axis(centre_cotangent),
    "the length as a value": lambda x, axis: x * x.shape[axis],
    "a constant made of the length": on_axis(lambda x: (x.T * np.arange(len(x))).T),
    "a branch on the length": lambda x, axis: jnp.sin(x) if x.shape[axis] > 4 else jnp.cos(x),
    "a parameter made of the length": lambda x, axis: x ** x.shape[axis],
}


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
@pytest.mark.parametrize("axis", [0, 1])
def test_an_op_is_proven_unless_it_works_along_the_rows(name, axis):
    def function(x):
        return ALONG_AN_AXIS[name](x, axis)

    obstacle = prove(around(Apply(function, name="tried"))).obstacle
    assert adds_up(function) == (axis != 0)
    assert obstacle is None if axis else obstacle.owner == 'layer "tried" (Apply)'


def count_rows_above_zero(x):
    return x * lax.while_loop(lambda n: n < jnp.sum(x > 0), lambda n: n + 1.0, 0.0)


def pool_in_a_later_turn(x):
    """The mean reaches the output only on the third turn of the loop."""
    zero = jnp.zeros(())
    carry, _ = lax.scan(lambda c, _: ((x.mean(), c[0], c[1]), None), (zero,) * 3, length=3)
    return x + carry[2]


MIXING_ROWS = {
    "two row axes": lambda x: jnp.einsum("ab,bcd->acd", jnp.tanh(x[:, 0] @ x[:, 0].T), x),
    "a reshape that deals the rows out": lambda x: x.reshape(SIDE, len(x), SIDE).swapaxes(0, 1),
    "a concatenation along the rows": lambda x: jnp.vstack([x, -x]).reshape(len(x), 2, -1),
    "a scatter by row numbers from the data": lambda x: x.at[(x[:, 0, 0] > 0).astype(int)].add(x),
    "a cond on all rows": lambda x: lax.cond(x[..., 0].sum() > 0, jnp.sin, jnp.cos, x),
    "a while on all rows": lambda x: x + count_rows_above_zero(lax.stop_gradient(x)),
    "a scan that pools late": pool_in_a_later_turn,
    "noise from a fixed key": lambda x: x + keras.random.normal(x.shape, seed=1),
    "a primitive with no rule": lambda x: jax.pure_callback(
        lambda x: x[::-1], jax.ShapeDtypeStruct(x.shape, x.dtype), lax.stop_gradient(x)
    ),
    "a table that is tiled down the rows": lambda x: (
        x * jnp.tile(MATRIX[0, :2], len(x)).reshape(2, -1)[0, :, None, None]
    ),
    "a gradient that is centred": centre_gradient,
    "a gradient that is clipped": clip_gradient,
}


@pytest.mark.parametrize("name", MIXING_ROWS)
def test_other_ways_to_mix_rows_are_not_proven(name):
    obstacle = prove(around(Apply(MIXING_ROWS[name], name="tried"))).obstacle
    assert obstacle.owner == 'layer "tried" (Apply)'


TERMS = {
    "a mean": (lambda x: jnp.mean(x**2), "mean"),
    "a sum": (lambda x: jnp.sum(x**2), "sum"),
    "one value a row": (lambda x: jnp.mean(x**2, (1, 2)), "sum"),
    "one value a row, over the rows": (lambda x: jnp.mean(x**2, (1, 2)) / len(x), "mean"),
    "a mean times the rows": (lambda x: jnp.mean(x**2) * len(x), "sum"),
    "a Keras loss": (lambda x: keras.losses.MeanSquaredError()(0 * x, x), "mean"),
    "a mean and a constant": (lambda x: 1 + MATRIX @ jnp.mean(x, 0).T[::-1] / 3, "mean"),
    "a sum by a product": (lambda x: x[:, 0].T @ x[:, 1], "sum"),
    "a sum by a scatter": (lambda x: jnp.zeros(2).at[(x > 0).astype("int32")].add(x**2), "sum"),
    "a sum in a scan": (lambda x: lax.scan(lambda c, r: (c + r.sum(), c), 0.0, x.T)[0], "sum"),
    "a sum and a constant": (lambda x: jnp.sum(x) + 1, None),
    "a sum and a mean": (lambda x: jnp.sum(x) + jnp.mean(x**2), None),
    "a sum padded with ones": (lambda x: jnp.pad(x.sum(0), 1, constant_values=1), None),
    "a sum times the rows": (lambda x: jnp.sum(x) * len(x), None),
    "a sum over the rows less one": (lambda x: jnp.sum(x) / (len(x) - 1), None),
    "a function of a mean": (lambda x: jnp.exp(jnp.mean(x)), None),
    "a product of means": (lambda x: jnp.mean(x) * jnp.mean(x**2), None),
    "one over a mean": (lambda x: 1 / jnp.mean(x**2), None),
    "a rounded sum": (lambda x: jnp.sum(x**2).astype("int32").astype("float32"), None),
    "a choice by a mean": (lambda x: jnp.where(jnp.mean(x) > 0, 1.0, 2.0), None),
    "a max": (jnp.max, None),
    "a variance": (jnp.var, None),
}


@pytest.mark.parametrize("name", TERMS)
def test_a_loss_term_is_a_mean_or_a_sum_or_not_proven(name):
    term, merge = TERMS[name]
    rules = prove(around(AddLoss(term, name="tried")))
    whole, first, second = (float(jnp.sum(term(x))) for x in (X, X[:2], X[2:]))
    merged = {"sum": first + second, "mean": (first + 2 * second) / 3}
    assert [key for key in merged if np.isclose(merged[key], whole, 1e-5)] == [merge] * bool(merge)
    if merge:
        assert (rules.obstacle, *rules.losses.values()) == (None, merge)
    else:
        assert rules.obstacle.owner == 'layer "tried" (AddLoss)'


class Update(WithState):
    def __init__(self, update, reads=False):
        super().__init__()
        self.update, self.reads = update, reads

    def call(self, x):
        self.state.assign(self.update(self.state.value, x))
        return x * self.state if self.reads else x


@pytest.mark.parametrize(
    ("update", "reads", "merge"),
    [
        (lambda state, x: state + jnp.sum(x > 0), False, "sum"),
        (lambda state, x: state + len(x), False, "sum"),
        (lambda state, x: 0.9 * state + 0.1 * jnp.mean(x), False, "mean"),
        (lambda state, x: state + 1, True, "mean"),
        (lambda state, x: state + jnp.sum(x), True, None),
        (lambda state, x: state + jnp.mean(x), True, None),
        (lambda state, x: 0.9 * state + jnp.sum(x), False, None),
        (lambda state, x: 0.9 * (state + jnp.sum(x)), False, None),
        (lambda state, x: jnp.sum(x) - state, False, None),
        (lambda state, x: jnp.sum(x), False, None),
        (lambda state, x: jnp.maximum(state, jnp.max(x)), False, None),
    ],
)
def test_an_update_is_a_mean_or_adds_a_sum_or_is_not_proven(update, reads, merge):
    rules = prove(around(Update(update, reads)))
    assert list(rules.updates.values()) == [merge] if merge else rules.obstacle


def test_a_weights_gradient_may_not_be_clipped_before_all_rows_have_added_to_it():
    class Clipped(WithState):
        def build(self, shape):
            self.scale = self.add_weight((SIDE,))

        def call(self, x):
            return x * clip_gradient(self.scale.value)

    assert prove(around(Clipped(name="tried"))).obstacle.owner == 'layer "tried" (Clipped)'


def test_the_obstacle_names_the_layer_and_the_primitive():
    obstacle = prove(around(Apply(lambda x: lax.cumsum(x, 0), name="ranks"))).obstacle
    assert str(obstacle) == 'cumsum in layer "ranks" (Apply)'
    fixed = prove(around(Apply(lambda x: x.reshape(SIDE, SIDE, SIDE), name="fixed"))).obstacle
    assert str(fixed) == 'TypeError on 3 rows in layer "fixed" (Apply)'


class LargestTerm(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(y - y_pred)) + ops.max(self.losses[0]) - 0.1 * self.losses[1]


def test_the_users_compute_loss_sees_each_rows_term_and_the_terms_in_order():
    def build(term):
        keras.utils.set_random_seed(0)
        terms = AddLoss(term), AddLoss(ops.mean)
        return compiled(LargestTerm([keras.Input((5,)), layers.Dense(1), *terms]), "sgd")

    ours, stock, data = build(ops.tanh), build(ops.tanh), regression(43)
    plan = tfdist.fit(ours, *data, strategy="single", micro_batch_size=5, **QUIET).plan
    stock.fit(*data, **QUIET)
    assert plan.micro_batch_size == 5
    assert_same_weights(ours, stock)
    assert "add_loss" in prove(build(lambda x: ops.mean(x, 0)), data[0]).obstacle.op


def test_a_state_for_each_row_and_an_input_without_rows_keep_the_batch_whole():
    assert prove(around(layers.LSTM(2, stateful=True))).obstacle
    model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(1)])
    assert "an input" in prove(model, [X, MATRIX[:2]]).obstacle.op


def transformer(x):
    x = layers.Embedding(9, 8, mask_zero=True)(x)
    x = x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    x = layers.GroupQueryAttention(4, 2, 1)(x, x)
    return layers.Dense(9, "softmax")(layers.LayerNormalization()(layers.Dense(8, "gelu")(x)))


def recurrent(x):
    x = layers.Embedding(9, 4, mask_zero=True)(x)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True, recurrent_dropout=0.1))(x)
    x = layers.TimeDistributed(layers.Dense(3))(layers.GRU(4, return_sequences=True)(x))
    return layers.GlobalAveragePooling1D()(x), layers.SimpleRNN(3)(x)


class ClassToken(layers.Layer):
    def build(self, shape):
        self.token = self.add_weight((1, 1, shape[-1]))

    def call(self, x):
        tokens = ops.concatenate([ops.tile(self.token, (len(x), 1, 1)), x], axis=1)
        return ops.reshape(ops.tanh(ops.reshape(tokens, (-1, x.shape[-1]))), tokens.shape)[:, 0]

    def compute_output_shape(self, shape):
        return shape[0], shape[-1]


def vision_transformer(x):
    patches = layers.Lambda(lambda x: ops.image.extract_patches(x, 4), (2, 2, 32))(x)
    return ClassToken()(layers.Dense(8)(layers.Reshape((4, 32))(patches)))


def convolutional(x):
    x = layers.RandomTranslation(0.1, 0.1)(layers.RandomFlip()(x))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", groups=2)(x))
    x = layers.SeparableConv2D(4, 3, padding="same")(layers.MaxPooling2D()(layers.ReLU()(x)))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.AveragePooling2D(2)(x))
    x = layers.GroupNormalization(2)(layers.Conv2DTranspose(4, 3, 2)(layers.UpSampling2D()(x)))
    return layers.GlobalMaxPooling2D()(layers.SpatialDropout2D(0.1)(x)), layers.Flatten()(x)


def regularized(x):
    x = layers.Dense(8, "selu", kernel_regularizer="l2", activity_regularizer="l1")(x)
    x = layers.GaussianNoise(0.1)(layers.Dropout(0.2)(layers.PReLU()(x)))
    return layers.SpectralNormalization(layers.Dense(1, "sigmoid"))(x)


@pytest.mark.parametrize(
    ("network", "shape", "dtype", "policy"),
    [
        (transformer, (5,), "int32", "float32"),
        (transformer, (5,), "int32", "mixed_float16"),
        (recurrent, (5,), "int32", "float32"),
        (convolutional, (8, 8, 2), "float32", "float32"),
        (vision_transformer, (8, 8, 2), "float32", "float32"),
        (regularized, (5,), "float32", "float32"),
    ],
)
def test_ordinary_models_are_proven_down_to_one_row(network, shape, dtype, policy):
    keras.config.set_dtype_policy(policy)
    inputs = keras.Input(shape, dtype=dtype)
    model = keras.Model(inputs, network(inputs))
    assert prove(model, np.zeros((16, *shape), dtype), sizes=[1]).obstacle is None


@pytest.mark.parametrize("name", MIXING)
def test_models_that_mix_rows_end_as_stock_keras_ends_them(name):
    case, plans = MIXING[name], []

    def fit(model, **arguments):
        history = tfdist.fit(model, **arguments, strategy="single", micro_batch_size=4)
        plans.append(history.plan)
        return history

    for key, value in case.run(fit).items():
        np.testing.assert_allclose(value, case.expected[key], 0, ROUNDING, err_msg=key)
    assert plans[0].micro_batch_size == (4 if "position" in name else None)


def test_proven_terms_and_updates_are_exact_in_micro_batches():
    def build():
        terms = [TERMS[name][0] for name in ("a sum", "a Keras loss")]
        counter = Update(lambda state, x: state + jnp.sum(x > 0))
        return mlp(*(AddLoss(lambda x, term=term: 0.01 * term(x)) for term in terms), counter)

    ours, stock, data = build(), build(), regression(43)
    plan = tfdist.fit(ours, *data, strategy="single", micro_batch_size=5, **QUIET).plan
    stock.fit(*data, **QUIET)
    assert plan.micro_batch_size == 5
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("rows", [1, 11])
def test_a_branch_on_the_size_of_a_later_batch_or_micro_batch_is_refused(rows):
    model = mlp(Apply(lambda x: jnp.sin(x) if x.shape[0] == rows else x, name="tried"))
    with pytest.raises(tfdist.TfdistError, match=r'"tried".*micro_batch_size'):
        tfdist.fit(model, *regression(43), strategy="single", micro_batch_size=2, **QUIET)
