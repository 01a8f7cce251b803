"""What callbacks have made is restored, or the resume is refused by name."""

import csv
import dataclasses
import datetime
import random
from collections import namedtuple

import keras
import numpy as np
import pandas as pd
import pytest
from keras import callbacks, layers, ops

import tfdist
from tests.support import quick_mlp, regression
from tests.training.checkpoints.crashing import Crash, assert_resumes, crash_at
from tfdist.training.checkpoints.callback_state import CallbackState
from tfdist.training.checkpoints.folder import Folder

X, Y = regression(24)
CALL = {"x": X, "y": Y, "batch_size": 8, "epochs": 3}
Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    value: float


def through_a_file(state, folder):
    Folder(folder, "").write({"callbacks": state})
    return Folder(folder, "").read_newest()["callbacks"]


def make_hoarder(model):
    outside, shared = keras.Variable(0.0), np.zeros(2)

    class Hoarder(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
            self.seeds, self.teacher = keras.random.SeedGenerator(0), quick_mlp()
            self.records, self.sums, self.patience = [], None, 1

        def learn(self):
            self.records += [Record(sum(each.random() for each in self.generators))]
            self.sums = self.sums or {"count": keras.Variable(0.0), "layer": model.layers[1]}
            self.sums["count"].assign_add(keras.random.uniform((), seed=self.seeds))
            self.teacher.set_weights([2 * each for each in self.teacher.get_weights()])
            self.last = Pair(datetime.timedelta(len(self.records)), self.records[-1])
            outside.assign_add(1)
            shared[0] += 1

        def view(self):
            variables = [self.sums["count"], outside, *self.teacher.weights]
            found = [self.records, self.last.first, self.sums["layer"] is model.layers[1]]
            return [*found, shared, [variable.numpy() for variable in variables]]

    return Hoarder()


def test_variables_generators_and_objects_go_on_from_where_they_were(tmp_path):
    model, other = quick_mlp(), quick_mlp()
    whole, resumed = make_hoarder(model), make_hoarder(other)
    state, resumed.patience = CallbackState(model, [whole]), 2
    whole.learn()
    assert CallbackState(other, [resumed]).restore(through_a_file(state.read(), tmp_path)) == []
    whole.learn()
    resumed.learn()
    np.testing.assert_equal(resumed.view(), whole.view())
    assert resumed.patience == 2


@pytest.mark.parametrize("make", [lambda: pd.DataFrame({"a": [1]}), lambda: iter([1, 2])])
def test_what_cannot_be_saved_is_named_when_saving_and_when_resuming(make, tmp_path):
    model, callback, fresh = quick_mlp(), callbacks.Callback(), callbacks.Callback()
    state = CallbackState(model, [callback])
    callback.notes, callback.tool = make(), print
    with pytest.warns(tfdist.TfdistWarning, match="`notes`, which a checkpoint cannot hold"):
        saved = through_a_file(state.read(), tmp_path)
    expected = f"The callback Callback keeps a {type(make()).__name__} in `notes`"
    assert CallbackState(model, [fresh]).restore(saved) == [expected]


class Scaled(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return 3 * ops.abs(y_true - y_pred)


@pytest.mark.parametrize(("event", "every"), [("on_epoch_begin", 4), ("on_epoch_end", 3)])
def test_a_callback_that_unfroze_and_compiled_resumes(event, every, tmp_path):
    def build():
        model = quick_mlp()
        model.layers[0].trainable = False
        return model

    def fine_tune(self, epoch, logs):
        if epoch == (event == "on_epoch_begin"):
            self.model.layers[0].trainable = True
            self.model.compile(keras.optimizers.SGD(0.03, momentum=0.5), Scaled())
            self.model.make_train_function()

    tuner = type("Tuner", (callbacks.Callback,), {event: fine_tune})
    assert_resumes(lambda: CALL | {"callbacks": [tuner()]}, tmp_path, [5], build, every)


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    """It has no get_config."""

    def __call__(self, step):
        return 0.01 * ops.cast(step + 1, "float32")


def test_a_resumed_step_is_traced_with_the_values_of_its_first_trace(tmp_path):
    made = {}

    def build():
        weight = made["weight"] = keras.Variable(0.0, trainable=False)
        middle = made["layer"] = layers.LeakyReLU(0.1)
        optimizer = keras.optimizers.SGD(WarmUp())
        return quick_mlp(middle, optimizer=optimizer, loss=lambda y, p: (y - p) ** 2 + weight * p)

    def call():
        weight, layer = made["weight"], made["layer"]

        def anneal(epoch, logs):
            weight.assign(epoch + np.random.random())
            layer.negative_slope += 0.2

        return CALL | {"callbacks": [callbacks.LambdaCallback(on_epoch_begin=anneal)]}

    assert_resumes(call, tmp_path, [5], build, every=4)


@pytest.mark.parametrize("hidden", ["a lambda", "a closure"])
def test_a_step_that_cannot_be_made_again_is_refused(hidden, tmp_path):
    def fit(epochs):
        factors = [1.0]
        model = quick_mlp(loss=lambda y, p: factors[0] * (y - p) ** 2)

        def change(epoch, logs):
            if epoch == 0:
                factors[0] = 2.0
            if epoch == 0 and hidden == "a lambda":
                model.compile(model.optimizer, lambda y, p: ops.abs(y - p))

        given = {"callbacks": [callbacks.LambdaCallback(on_epoch_begin=change)], "epochs": epochs}
        tfdist.fit(model, **CALL | given, verbose=0, strategy="single", checkpoint_dir=tmp_path)

    fit(1)
    message = "compiled the model with <lambda>" if hidden == "a lambda" else "was 2, and is now 1"
    with pytest.raises(tfdist.TfdistError, match=f"{message}.*resume_anyway=True"):
        fit(2)


def test_an_appending_log_has_each_epoch_once_after_the_rows_that_it_had(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("epoch,loss,val_loss\n0,9.0,NA\n")

    def fit(crash):
        given = {"callbacks": [callbacks.CSVLogger(log, append=True), crash_at(crash)]}
        saving = {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 5}
        tfdist.fit(quick_mlp(), **CALL, **given, **saving, verbose=0, strategy="single")

    for step in (4, 7):  # before the first checkpoint, and after it
        with pytest.raises(Crash):
            fit(step)
    fit(None)
    assert [row["epoch"] for row in csv.DictReader(log.read_text().splitlines())] == list("0012")


def test_draws_of_a_batch_callback_go_on_in_the_middle_of_a_stream(tmp_path):
    class RandomRate(callbacks.Callback):
        def on_train_batch_begin(self, batch, logs):
            self.model.optimizer.learning_rate = np.random.uniform(0.01, 0.1)

    def call():
        batches = ((X[:8], Y[:8]) for _ in range(9))
        return {"x": batches, "steps_per_epoch": 4, "callbacks": [RandomRate()]}

    assert_resumes(call, tmp_path, [3], quick_mlp)
