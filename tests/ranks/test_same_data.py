"""By default every rank passes the same data, model and arguments, and that is verified."""

import keras
import numpy as np
import pytest

import tfdist
from tests.parity.oracle import Batches
from tests.support import ON_TENSORFLOW, assert_same_weights, mlp, quick_mlp, regression

X, Y = regression(37)
QUIET = {"batch_size": 8, "verbose": 0}
LAST = tfdist.size() - 1
ODD = tfdist.rank() == LAST


def batches(x=X, y=Y):
    return [(x[start : start + 8], y[start : start + 8]) for start in range(0, len(x), 8)]


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"x": X[::-1]}, f"checksum of x is .* on rank {LAST}.*Seed whatever shuffles"),
        ({"x": X[:30], "y": Y[:30]}, f"rows is 30 on rank {LAST}, but 37.*sharded_input=True"),
        ({"validation_data": (X, Y + 1)}, f"checksum of validation y is .* on rank {LAST}"),
        ({"validation_data": None}, f"validation_data is None on rank {LAST}"),
        ({"epochs": 3}, f"epochs is 3 on rank {LAST}, but 1 on rank 0"),
        ({"batch_size": 4}, f"batch_size is 4 on rank {LAST}"),
        ({"seed": 1}, f"seed is 1 on rank {LAST}"),
        ({"model": lambda: mlp(keras.layers.Dense(3))}, f"layers is 3 on rank {LAST}"),
        ({"model": lambda: mlp(loss="mae")}, f"loss is mean_absolute_error on rank {LAST}"),
        ({"model": lambda: mlp(optimizer="adam")}, f"optimizer is Adam on rank {LAST}"),
    ],
)
def test_a_rank_that_differs_stops_all_and_is_named(strategy, theirs, message):
    arguments = {"model": mlp, "x": X, "y": Y, "validation_data": (X, Y), **QUIET}
    arguments |= theirs if ODD else {}
    model = arguments.pop("model")()
    before = model.get_weights()
    with pytest.raises(tfdist.TfdistError, match=message):
        tfdist.fit(model, strategy=strategy, **arguments)
    np.testing.assert_equal(model.get_weights(), before)


def adapted(layer):
    layer.adapt(np.arange(20).reshape(4, 5) + ODD)
    model = keras.Sequential([keras.Input((5,)), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def decaying():
    return keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 5 + ODD))


BY_RANK = {
    "delta of loss 0": lambda: mlp(loss=keras.losses.Huber(1.0 + ODD)),
    "loss_weights": lambda: mlp(loss_weights=[1.0 + ODD]),
    "decay_steps of the schedule": lambda: mlp(optimizer=decaying()),
    "l2 of the kernel_regularizer": lambda: mlp(
        keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2(1.0 + ODD))
    ),
    "adapted statistics": lambda: adapted(keras.layers.Normalization()),
}
if ON_TENSORFLOW:
    BY_RANK["vocabulary"] = lambda: adapted(keras.layers.IntegerLookup())


@pytest.mark.parametrize("fact", BY_RANK)
def test_a_setting_that_came_from_a_ranks_own_rows_is_refused(strategy, fact):
    with pytest.raises(tfdist.TfdistError, match=f"{fact}.* on rank {LAST}"):
        tfdist.fit(BY_RANK[fact](), X, Y, strategy=strategy, sharded_input=True, **QUIET)


@pytest.mark.parametrize("fault", [lambda all: [*all[:3], all[0], all[4]], lambda all: all[:4]])
def test_a_stream_is_compared_all_along(strategy, fault):
    stream = iter(fault(batches()) if ODD else batches())
    with pytest.raises(tfdist.TfdistError, match=f"disagree on the data.* on rank {LAST}"):
        tfdist.fit(quick_mlp(), stream, verbose=0, strategy=strategy)


def test_bad_input_on_one_rank_stops_the_others_with_its_message(strategy):
    with pytest.raises(tfdist.TfdistError, match="y has 5 rows, but x has 37") as raised:
        tfdist.fit(mlp(), X, Y[:5] if ODD else Y, strategy=strategy, **QUIET)
    assert ODD or f"rank {LAST} has failed" in str(raised.value)


def test_ranks_in_different_functions_are_told_so(strategy):
    with pytest.raises(tfdist.TfdistError, match=r"must make the same calls|function is evaluate"):
        (tfdist.evaluate if ODD else tfdist.fit)(mlp(), X, Y, strategy=strategy, **QUIET)


def test_the_chiefs_weights_optimizer_and_shuffle_seed_count(strategy):
    def trained_a_little():
        model = quick_mlp(optimizer="adam")
        model.fit(X, Y, shuffle=False, **QUIET)
        return model

    expected, model = trained_a_little(), trained_a_little()
    keras.utils.set_random_seed(0)
    with pytest.warns(tfdist.TfdistWarning, match="trains a model of its own"):
        tfdist.fit(expected, X, Y, epochs=2, strategy="single", **QUIET)
    for variable in [*model.weights, *model.optimizer.variables]:
        variable.assign(variable + tfdist.rank())
    keras.utils.set_random_seed(tfdist.rank())
    tfdist.fit(model, X, Y, epochs=2, strategy=strategy, **QUIET)
    assert_same_weights(model, expected)
    assert model.optimizer.iterations.numpy() == 15


@pytest.mark.parametrize("make", [lambda: Batches(batches()), lambda: iter(batches() * 3)])
def test_streams_with_steps_per_epoch_train_as_on_one_device(strategy, make):
    stock, ours = quick_mlp(), quick_mlp()
    arguments = {"steps_per_epoch": 5, "epochs": 3, "shuffle": False, "verbose": 0}
    stock.fit(X, Y, 8, epochs=3, shuffle=False, verbose=0)
    tfdist.fit(ours, make(), strategy=strategy, **arguments)
    assert_same_weights(ours, stock)


def test_a_model_that_runs_eagerly_is_still_one_model(strategy):
    def build():
        return quick_mlp(keras.layers.Lambda(lambda h: h - keras.ops.mean(h, axis=0)))

    stock, ours = build(), build()
    stock.fit(X, Y, shuffle=False, **QUIET)
    ours.run_eagerly = True
    with pytest.warns(tfdist.TfdistWarning, match="whole on each rank"):
        tfdist.fit(ours, X, Y, shuffle=False, strategy=strategy, **QUIET)
    assert_same_weights(ours, stock)


def test_rows_may_mix_and_python_code_gives_all_ranks_the_chiefs_result(strategy):
    def build(factor):
        def mix(x):
            if ON_TENSORFLOW:
                import tensorflow as tf

                x *= tf.reshape(tf.numpy_function(lambda: np.float32(factor), [], "float32"), [])
            return keras.ops.cumsum(x, axis=0) / 8

        return quick_mlp(keras.layers.Lambda(mix, (8,)), keras.layers.BatchNormalization())

    stock, ours = build(1), build(1 - 2 * tfdist.rank())
    stock.fit(X, Y, shuffle=False, **QUIET)
    tfdist.fit(ours, X, Y, shuffle=False, strategy=strategy, **QUIET)
    assert_same_weights(ours, stock)


def test_float16_compression_rounds_the_gradients_and_no_more(strategy):
    exact, compressed = quick_mlp(), quick_mlp()
    arguments = {"shuffle": False, "strategy": strategy, **QUIET}
    tfdist.fit(exact, X, Y, **arguments)
    if not ON_TENSORFLOW:
        with pytest.warns(tfdist.TfdistWarning, match="compression has no effect"):
            tfdist.fit(compressed, X, Y, compression="float16", **arguments)
        return
    tfdist.fit(compressed, X, Y, compression="float16", **arguments)
    assert 1e-7 < np.abs(exact.get_weights()[0] - compressed.get_weights()[0]).max() < 1e-4


if ON_TENSORFLOW:
    import tensorflow as tf

    def test_an_unseeded_dataset_shuffle_is_caught(strategy):
        keras.utils.set_random_seed(tfdist.rank())
        dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(37).batch(8)
        with pytest.raises(tfdist.TfdistError, match=r"first batch is .* on rank 1.*Seed"):
            tfdist.fit(mlp(), dataset, verbose=0, strategy=strategy)

    def test_a_dataset_is_read_once_across_the_job(strategy):
        read = []

        def rows():
            for row in zip(X, Y, strict=True):
                read.append(row)
                yield row

        specs = tf.TensorSpec([5]), tf.TensorSpec([1])
        dataset = tf.data.Dataset.from_generator(rows, output_signature=specs).batch(4)
        stock, ours = quick_mlp(), quick_mlp()
        stock.fit(X, Y, 4, epochs=3, shuffle=False, verbose=0)
        tfdist.fit(ours, dataset, epochs=3, verbose=0, strategy=strategy)
        assert_same_weights(ours, stock)
        # The others read the first batch, to compare it, and tf.data may run a little ahead.
        assert len(read) == 3 * 37 if tfdist.is_chief() else len(read) <= 37
        found = tfdist.predict(ours, dataset, verbose=0, strategy=strategy)
        np.testing.assert_allclose(found, stock.predict(X, verbose=0), atol=1e-5)

    def test_a_loss_that_reads_the_inputs_gets_all_of_them_from_a_dataset(strategy):
        from tests.parity.models import Autoencoder, compiled

        def build():
            keras.utils.set_random_seed(0)
            return compiled(Autoencoder(), "sgd")

        stock, ours = build(), build()
        keras.utils.set_random_seed(0)
        stock.fit(X, shuffle=False, **QUIET)
        keras.utils.set_random_seed(0)
        dataset = tf.data.Dataset.from_tensor_slices(X).batch(8)
        tfdist.fit(ours, dataset, verbose=0, strategy=strategy)
        assert_same_weights(ours, stock)
