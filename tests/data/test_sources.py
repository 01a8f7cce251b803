"""Every kind of data trains the model that the same batches would under `model.fit`."""

import itertools
import threading

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import tensorflow_datasets as tfds
from keras import layers

import tfdist
from tests.support import FEATURES, assert_same_logs, assert_same_weights, quick_mlp, regression
from tfdist.data import feed

X, Y = regression(37)
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 37, 8)]
DATASET = tf.data.Dataset.from_tensor_slices((X, Y))
QUIET = {"shuffle": False, "verbose": 0}


class Batches(keras.utils.PyDataset):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.events = []

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


def refilling_generator():
    buffers = {}
    for x, y in itertools.cycle(BATCHES):
        batch = buffers.setdefault(len(x), (np.empty_like(x), np.empty_like(y)))
        batch[0][:], batch[1][:] = x, y
        yield batch


SOURCES = {
    "float64 arrays": lambda: {"x": X.astype("float64"), "y": Y.astype("float64")},
    "nested lists": lambda: {"x": X.tolist(), "y": Y.tolist()},
    "tensors": lambda: {"x": tf.constant(X), "y": tf.constant(Y)},
    "a frame and a series with an index": lambda: {
        "x": pd.DataFrame(X, index=np.arange(37)[::-1]).astype({0: "Float64", 1: object}),
        "y": pd.Series(Y[:, 0]),
    },
    "a dataset": lambda: {"x": DATASET.batch(8)},
    "a dataset of unknown length": lambda: {"x": DATASET.filter(lambda x, y: True).batch(8)},
    "an endless dataset": lambda: {"x": DATASET.batch(8).repeat(), "steps_per_epoch": 5},
    "a dataset of rows": lambda: {"x": DATASET},
    "a PyDataset": lambda: {"x": Batches()},
    "a PyDataset with threads": lambda: {"x": Batches(workers=3, max_queue_size=2)},
    "a PyDataset with processes": lambda: {"x": Batches(workers=2, use_multiprocessing=True)},
    "a generator that refills a buffer": lambda: {"x": refilling_generator(), "steps_per_epoch": 5},
}


@pytest.fixture(scope="module")
def stock():
    model = quick_mlp()
    return model, model.fit(X, Y, batch_size=8, epochs=2, **QUIET).history


@pytest.mark.parametrize("name", SOURCES)
def test_each_kind_of_data_gives_the_same_model(name, stock):
    model = quick_mlp()
    history = tfdist.fit(model, **SOURCES[name](), batch_size=8, epochs=2, **QUIET)
    assert_same_weights(model, stock[0])
    assert_same_logs(history.history, stock[1])


def test_arrays_too_large_for_the_device_stream_in_the_same_order(monkeypatch):
    resident, streamed = quick_mlp(), quick_mlp()
    arguments = {"batch_size": 8, "epochs": 2, "seed": 1, "verbose": 0, "strategy": "single"}
    tfdist.fit(resident, X, Y, **arguments)
    monkeypatch.setattr(feed, "RESIDENT_BYTES", 100)
    monkeypatch.delattr(feed, "ResidentPass")
    tfdist.fit(streamed, X, Y, **arguments)
    assert_same_weights(streamed, resident)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    "arguments",
    [
        {"x": X, "y": Y, "steps_per_epoch": 4},
        {"x": DATASET.batch(8), "validation_data": DATASET.batch(4), "validation_steps": 0},
        {"x": X, "y": Y, "batch_size": 8, "steps_per_epoch": 2},
        {
            "x": DATASET.batch(8),
            "steps_per_epoch": 3,
            "validation_data": DATASET.batch(4),
            "validation_steps": 2,
        },
        {
            "x": DATASET.map(lambda x, y: (x, tf.cast(y > 0, y.dtype))).batch(8),
            "class_weight": {0: 3.0, 1: 0.5},
            "validation_data": (X, Y, Y[:, 0] ** 2),
            "validation_freq": [1, 3],
            "validation_batch_size": 16,
        },
        {"x": X, "y": Y, "validation_split": 0.3, "validation_freq": 2, "initial_epoch": 1},
    ],
)
def test_epochs_and_validation_follow_keras(arguments):
    stock, ours = quick_mlp(), quick_mlp()
    expected = stock.fit(**arguments, epochs=4, **QUIET)
    found = tfdist.fit(ours, **arguments, epochs=4, strategy="single", **QUIET)
    assert (found.epoch, found.params) == (expected.epoch, expected.params)
    assert_same_logs(found.history, expected.history)
    assert_same_weights(ours, stock)


def test_a_generator_is_read_no_further_than_the_steps_that_ran():
    generator = (batch for batch in BATCHES)
    tfdist.fit(quick_mlp(), generator, steps_per_epoch=2, epochs=2, verbose=0, strategy="single")
    assert [len(x) for x, _ in generator] == [5]


def test_a_used_up_generator_ends_training_with_a_warning_and_no_false_loss():
    with pytest.warns(tfdist.TfdistWarning, match="cannot be read again"):
        history = tfdist.fit(quick_mlp(), iter(BATCHES), epochs=3, verbose=0, strategy="single")
    assert history.epoch == [0]


def test_a_loaders_error_reaches_the_caller():
    def failing():
        yield from BATCHES
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        tfdist.fit(quick_mlp(), failing(), verbose=0, strategy="single")


def test_a_loader_that_hangs_does_not_hold_up_ctrl_c():
    released = threading.Event()

    def hanging():
        yield from BATCHES[:2]
        released.wait()

    def interrupt(batch, logs):
        raise KeyboardInterrupt

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        tfdist.fit(quick_mlp(), hanging(), callbacks=[callback], verbose=0, strategy="single")
    released.set()


def test_a_pydataset_hears_of_each_epoch_once():
    dataset = Batches()
    tfdist.fit(quick_mlp(), dataset, epochs=2, verbose=0, strategy="single")
    assert dataset.events == ["begin", "end"] * 2


def test_a_tfds_builder_trains_on_its_train_split_and_validates_on_its_test_split(tmp_path, stock):
    def rows(x, y):
        return tf.data.Dataset.from_tensor_slices({"x": x, "y": y})

    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name="made_up",
        version="1.0.0",
        features=tfds.features.FeaturesDict(
            {
                "x": tfds.features.Tensor(shape=(FEATURES,), dtype=np.float32),
                "y": tfds.features.Tensor(shape=(1,), dtype=np.float32),
            }
        ),
        split_datasets={"train": rows(X, Y), "test": rows(X[:5], Y[:5])},
        data_dir=tmp_path,
        disable_shuffling=True,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )
    with pytest.raises(tfdist.TfdistError, match="which feature is the input"):
        tfdist.fit(quick_mlp(), builder)

    builder.info.as_proto.supervised_keys.input, builder.info.as_proto.supervised_keys.output = (
        "x",
        "y",
    )
    model = quick_mlp()
    history = tfdist.fit(model, builder, batch_size=8, epochs=2, validation_data=builder, **QUIET)
    assert_same_weights(model, stock[0])
    assert history.history["val_loss"][-1] == pytest.approx(model.evaluate(X[:5], Y[:5], verbose=0))


def ragged_model():
    pool = layers.Lambda(lambda x: tf.reduce_mean(x, axis=1, keepdims=True), output_shape=(1,))
    return [keras.Input((None,), ragged=True), pool]


@pytest.mark.parametrize(
    ("start", "x"),
    [
        (lambda: [keras.Input((FEATURES,), sparse=True)], scipy.sparse.csr_matrix(X * (X > 0))),
        (ragged_model, tf.RaggedTensor.from_tensor(X, lengths=np.arange(37) % 4 + 1)),
    ],
    ids=["sparse", "ragged"],
)
def test_sparse_and_ragged_inputs_train_as_on_one_device(start, x):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([*start(), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    stock, ours = build(), build()
    stock.fit(x, Y, batch_size=8, validation_split=0.2, **QUIET)
    assert tfdist.fit(ours, x, Y, batch_size=8, validation_split=0.2, **QUIET).plan.replicas == 3
    assert_same_weights(ours, stock)
