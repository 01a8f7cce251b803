"""What a checkpoint holds: the oracle is the same call, uninterrupted."""

import collections
import os
import signal

import keras
import numpy as np
import pytest
from keras import callbacks, layers

import tfdist
from tests.support import ON_TENSORFLOW, assert_same_weights, quick_mlp, regression, run_python
from tests.training.checkpoints.crashing import assert_resumes

X, Y = regression(37)


class Augmented(keras.utils.PyDataset):
    """As people write one: it draws from NumPy's global generator, and reshuffles itself."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(37)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows] + np.random.normal(0, 0.1, 5).astype("float32"), Y[rows]

    def on_epoch_end(self):
        self.order = np.roll(self.order, 3)


def endless(seed):
    random = np.random.default_rng(seed)
    while True:
        rows = random.integers(0, 37, 8)
        yield X[rows], Y[rows]


def shuffled_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(37, seed=1).batch(8)


DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.1},
    "a pass over several epochs": lambda: {"x": X, "y": Y, "batch_size": 3, "steps_per_epoch": 5},
    "a PyDataset": lambda: {"x": Augmented()},
    "generators": lambda: {
        **{"x": endless(0), "steps_per_epoch": 5},
        **{"validation_data": endless(1), "validation_steps": 2, "validation_freq": 2},
    },
}
if ON_TENSORFLOW:
    DATA["a dataset that reshuffles"] = lambda: {"x": shuffled_dataset()}
    DATA["a repeated dataset"] = lambda: {"x": shuffled_dataset().repeat(), "steps_per_epoch": 6}


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("every", [2, pytest.param("epoch", marks=pytest.mark.beyond_core)])
@pytest.mark.parametrize("kind", DATA)
def test_every_kind_of_data_goes_on_from_where_it_was(kind, every, tmp_path):
    assert_resumes(lambda: {**DATA[kind](), "epochs": 4}, tmp_path, [11, 16], every=every)


def test_a_stream_that_differs_after_its_first_batches_is_refused(tmp_path):
    def fit(changed, **options):
        batches = ((X[:8] + (index == changed), Y[:8]) for index in range(9))
        options |= {"steps_per_epoch": 4, "verbose": 0, "strategy": "single"}
        return tfdist.fit(quick_mlp(), batches, checkpoint_dir=tmp_path, **options)

    fit(None)
    with pytest.raises(tfdist.TfdistError, match=r"does not come as it did.*resume_anyway=True"):
        fit(3, epochs=2)
    with pytest.warns(tfdist.TfdistWarning, match="does not come as it did"):
        assert fit(3, epochs=2, resume_anyway="data").epoch == [0, 1]


class Notes(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.losses, self.noise = collections.defaultdict(list), []
        self.strength, self.lock = keras.Variable(0.0), collections.abc.Iterator

    def on_epoch_end(self, epoch, logs):
        self.losses[epoch % 2].append(logs["loss"])
        self.noise.append(np.random.random())
        self.strength.assign_add(1)


def test_callbacks_keep_what_they_had_learnt(tmp_path):
    tables = []

    def call():
        tables.append(tmp_path / f"{min(len(tables), 1)}.csv")
        given = [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.5),
            callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=10),
            callbacks.EarlyStopping("loss", min_delta=10, patience=5, restore_best_weights=True),
            callbacks.CSVLogger(tables[-1]),
            Notes(),
        ]
        return {"x": X, "y": Y, "batch_size": 8, "epochs": 20, "callbacks": given}

    (*_, theirs), (*_, stopper, _, ours) = assert_resumes(call, tmp_path / "saved", [8, 21])
    assert (stopper.stopped_epoch, ours.strength.numpy()) == (5, 6)
    assert (ours.losses, ours.noise) == (theirs.losses, theirs.noise)
    assert tables[-1].read_text() == tables[0].read_text()


def test_a_run_that_has_stopped_early_is_not_trained_further(tmp_path):
    def run():
        model = quick_mlp(optimizer=keras.optimizers.SGD(use_ema=True))
        stopper = callbacks.EarlyStopping("loss", min_delta=10, patience=1)
        arguments = {"epochs": 9, "callbacks": [stopper], "verbose": 0, "checkpoint_every": 100}
        return model, tfdist.fit(model, X, Y, checkpoint_dir=tmp_path, **arguments).history

    first, logs = run()
    with pytest.warns(tfdist.TfdistWarning, match="stopped by a callback .* nothing is trained"):
        second, found = run()
    assert_same_weights(second, first, tolerance=0)
    assert found == logs and len(logs["loss"]) == 2


def test_a_later_call_with_another_rate_is_refused_but_the_same_model_goes_on(tmp_path):
    halve = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    arguments = {"verbose": 0, "checkpoint_dir": tmp_path, "strategy": "single"}
    model = quick_mlp(optimizer=keras.optimizers.SGD(0.1))
    for epochs in (1, 2):
        tfdist.fit(model, X, Y, epochs=epochs, callbacks=[halve], **arguments)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.025)
    model.compile(keras.optimizers.SGD(0.001), "mse")
    with pytest.raises(
        tfdist.TfdistError, match=r"first learning rate was 0\.1, and is now 0\.001"
    ):
        tfdist.fit(model, X, Y, epochs=4, **arguments)


def test_a_folder_that_is_in_use_or_holds_another_run_is_refused(tmp_path):
    def fit(folder, optimizer="sgd", **options):
        model = quick_mlp(optimizer=optimizer)
        tfdist.fit(model, X, Y, verbose=0, checkpoint_dir=tmp_path / folder, **options)

    rival = callbacks.LambdaCallback(on_epoch_end=lambda *_: fit("busy"))
    with pytest.raises(tfdist.TfdistError, match="Another run is saving"):
        fit("busy", callbacks=[rival])
    fit("busy")
    fit("further", "adam", epochs=2)
    with pytest.raises(tfdist.TfdistError, match=r"busy.* the optimizer was SGD"):
        fit("busy", "adam", epochs=3, resume_from=tmp_path / "further")


@pytest.mark.parametrize("eager", [False, True])
def test_an_unbuilt_model_with_seeds_that_it_does_not_list_resumes(eager, tmp_path):
    def build():
        dropout = layers.Dropout(0.5)
        if ON_TENSORFLOW and not eager:
            seeds = keras.random.SeedGenerator(1)
            dropout = layers.Lambda(lambda h: keras.random.dropout(h, 0.5, seed=seeds))
        model = keras.Sequential([layers.Dense(8), dropout, layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"], run_eagerly=eager)
        return model

    assert_resumes(lambda: {"x": X, "y": Y, "batch_size": 8}, tmp_path, [4], build)


@pytest.mark.parametrize("event", ["on_train_batch_end", "on_test_batch_end", "on_epoch_end"])
def test_sigterm_saves_and_exits_wherever_it_comes(event, tmp_path, capsys):
    def run(*given, **options):
        model = quick_mlp(optimizer=keras.optimizers.SGD(use_ema=True))
        arguments = {"validation_data": (X, Y), "epochs": 3, "verbose": 0, "strategy": "single"}
        hooks = [callbacks.SwapEMAWeights(), *given]
        return model, tfdist.fit(model, X, Y, 8, callbacks=hooks, **arguments, **options).history

    class Terminate(callbacks.Callback):
        pass

    send = lambda self, index, logs: index == 1 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    setattr(Terminate, event, send)
    with pytest.raises(SystemExit, match="143"):
        run(Terminate(), checkpoint_dir=tmp_path, checkpoint_every=1000)
    assert "SIGTERM has ended training after" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    (whole, logs), (resumed, found) = run(), run(checkpoint_dir=tmp_path)
    assert_same_weights(resumed, whole, tolerance=1e-7)
    np.testing.assert_allclose(list(found.values()), list(logs.values()), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Training has reached its time_limit")
@pytest.mark.beyond_core
def test_a_chain_of_time_limited_runs_each_reads_the_one_before(tmp_path):
    arguments = {"batch_size": 16, "epochs": 2, "validation_split": 0.1, "verbose": 0}
    whole, before = quick_mlp(), None
    tfdist.fit(whole, X, Y, **arguments)
    for number in range(9):
        model, folder = quick_mlp(), tmp_path / str(number)
        kept = before and {path: path.read_bytes() for path in before.iterdir()}
        history = tfdist.fit(
            model, X, Y, checkpoint_dir=folder, resume_from=before, time_limit=0, **arguments
        )
        assert not before or kept == {path: path.read_bytes() for path in before.iterdir()}
        assert (history.epoch == [0, 1]) == (number >= 7)
        before = folder
    assert_same_weights(model, whole, tolerance=0)
    assert list(before.iterdir())


if ON_TENSORFLOW:

    def test_a_script_ends_although_its_dataset_was_left_half_read():
        script = """
            import time, tensorflow as tf, tfdist
            from tests.support import quick_mlp
            def slowly():
                while not time.sleep(0.1):
                    yield tf.ones((2, 5)), tf.ones((2, 1))
            rows = tf.TensorSpec((2, 5)), tf.TensorSpec((2, 1))
            data = tf.data.Dataset.from_generator(slowly, output_signature=rows)
            print(tfdist.fit(quick_mlp(), data, steps_per_epoch=5, epochs=2, verbose=0).epoch)
        """
        assert run_python(script) == "[0, 1]\n"

    def fit_with_dropout(strategy, epochs, xla=False, **arguments):
        model = quick_mlp(layers.Dropout(0.5, seed=1))
        model.supports_jit = xla
        model.compile("sgd", "mse", jit_compile=xla)
        tfdist.fit(model, X, Y, 40, epochs, 0, seed=0, strategy=strategy, **arguments)
        return model

    @pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
    def test_random_layers_go_on_drawing_the_same_on_another_device_count(tmp_path):
        fit_with_dropout("single", 1, checkpoint_dir=tmp_path)
        resumed = fit_with_dropout("mirrored", 2, checkpoint_dir=tmp_path)
        assert_same_weights(resumed, fit_with_dropout("single", 2))

    def test_random_layers_with_xla_switched_are_warned_of(tmp_path):
        fit_with_dropout("single", 1, checkpoint_dir=tmp_path)
        with pytest.warns(tfdist.TfdistWarning, match=r"saved on .* XLA off.* XLA on"):
            fit_with_dropout("single", 2, xla=True, checkpoint_dir=tmp_path)


def test_a_run_that_accumulates_gradients_resumes_between_two_updates(tmp_path):
    def trained(*stops, **arguments):
        for epochs in stops:
            model = quick_mlp(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=2))
            tfdist.fit(model, *regression(24), 8, epochs, 0, seed=0, strategy="single", **arguments)
        return model

    assert_same_weights(trained(1, 2, checkpoint_dir=tmp_path), trained(2))
