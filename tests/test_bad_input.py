"""Bad input is refused before the first step, by name, and leaves the model as it was."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import tfdist
from tests.parity.models import Subclassed, compiled, several_inputs, tagger
from tests.support import (
    FEATURES,
    ON_TENSORFLOW,
    mlp,
    quick_mlp,
    regression,
    two_output_model,
    two_targets,
)

X, Y = regression(40)
_, TARGETS = two_targets(40)
TIME, EVENT = TARGETS.values()
FRAME = pd.DataFrame(X, columns=["age", "dose", "size", "grade", "nodes"])
TOKENS = np.ones((40, 6), "int32")


def changed(table, row, column, value):
    table = table.astype(object) if isinstance(value, str) else table.copy()
    getattr(table, "iloc", table)[row, column] = value
    return table


def subclassed():
    model = compiled(Subclassed(), "adam", "mse")
    model(X)
    return model


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = layers.Embedding(12, 4), layers.Dense(3)
        self.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        self(TOKENS)

    def call(self, tokens):
        return self.head(self.embedding(tokens))


def uncompiled():
    return keras.Sequential([keras.Input((FEATURES,)), layers.Dense(1)])


REFUSALS = [
    (uncompiled, {}, r"not compiled.*model\.compile"),
    (
        two_output_model,
        {"y": {"time-output": TIME, "event_output": EVENT}},
        'Did you mean "event-output"',
    ),
    (two_output_model, {"y": {"time-output": TIME}}, '"event-output" has a loss'),
    (subclassed, {"y": {"time": TIME, "event-output": EVENT}}, 'Did you mean "time-output"'),
    (
        two_output_model,
        {"y": TARGETS, "sample_weight": {"tme-output": TIME}},
        'Did you mean "time-output"',
    ),
    (
        two_output_model,
        {"y": {"time-output": TIME, "event-output": EVENT[:38]}},
        r'"event-output"\] has 38 rows, but x has 40',
    ),
    (mlp, {"sample_weight": np.ones(3)}, "sample_weight has 3 rows"),
    (mlp, {"x": X[:0], "y": Y[:0]}, "x has no rows"),
    (mlp, {"x": None}, "x is missing"),
    (mlp, {"x": "data.csv"}, "x is a str"),
    (mlp, {"y": None}, "no targets"),
    (mlp, {"x": X[:, :4]}, r"rows of shape \(4,\).*takes rows of shape \(5,\)"),
    (lambda: mlp(run_eagerly=True), {"x": X[:, :4], "strategy": "single"}, r"rows of shape \(4,\)"),
    (subclassed, {"x": X[:, :4], "y": TARGETS}, r"x \(32, 4\)"),
    (lambda: mlp(outputs=3), {"y": X[:, :2]}, r"y \(32, 2\)"),
    (mlp, {"validation_data": (X[:, :4], Y)}, r"validation x has rows of shape \(4,\)"),
    (mlp, {"validation_data": (X, Y[:5])}, "validation y has 5 rows"),
    (
        lambda: several_inputs(dict),
        {"x": {"left": X[:, :2], "rigth": X[:, 2:]}, "y": [Y, Y]},
        'no key "right"',
    ),
    (lambda: several_inputs(list), {"y": [Y, Y]}, "model has 2 inputs"),
    (mlp, {"x": changed(FRAME, 35, 1, "n/a")}, "'n/a' in row 35, column \"dose\""),
    (mlp, {"x": changed(X, 35, 1, "n/a").astype(str)}, "'n/a' in row 35, column 1"),
    (subclassed, {"x": X.astype(str), "y": TARGETS}, "x has the text|text, which x uses"),
    (mlp, {"y": pd.Series(["yes", "no"] * 20)}, "y has the text 'yes' in row 0"),
    (mlp, {"x": FRAME.assign(age=pd.Timestamp("2020-01-01"))}, "cannot be read as a table"),
    (mlp, {"x": [[1.0], [1.0, 2.0]]}, "pad rows of unequal length"),
    (tagger, {"x": changed(TOKENS, 39, 2, 12), "y": TOKENS}, "12 in row 39.*input_dim=12"),
    (tagger, {"x": TOKENS, "y": changed(TOKENS, 39, 2, 3)}, "3 in row 39.*from 0 to 2"),
    (Tagger, {"x": changed(TOKENS, 38, 2, 12), "y": TOKENS}, "12 in row 38.*input_dim=12"),
    (Tagger, {"x": TOKENS, "y": changed(TOKENS, 38, 2, -1)}, "-1 in row 38.*from 0 to 2"),
    (
        two_output_model,
        {"y": TARGETS, "class_weight": {0: 1, 1: 2}},
        "say which each weight is for",
    ),
    (
        two_output_model,
        {"y": TARGETS, "class_weight": {"event": {1: 2}}},
        'Did you mean "event-output"',
    ),
    (mlp, {"class_weight": {0: 1}, "sample_weight": Y}, "cannot be used together"),
    (mlp, {"validation_split": 0.99}, "leaves none for training"),
    (mlp, {"validation_split": 20}, "between 0 and 1"),
    (mlp, {"batch_size": 0}, "batch_size is 0"),
    (mlp, {"epochs": 2.5}, "epochs is 2.5"),
    (mlp, {"epochs": None}, "epochs is None"),
    (mlp, {"callbacks": [keras.callbacks.EarlyStopping]}, "Pass instances"),
    (mlp, {"strategy": "mirored"}, 'Did you mean "mirrored"'),
    (mlp, {"strategy": "tpu"}, "needs a TPU"),
    (mlp, {"strategy": "pipline"}, 'Did you mean "pipeline"'),
    (mlp, {"strategy": "horovod"}, "needs a launcher"),
    (mlp, {"micro_batch_size": 0}, "micro_batch_size is 0"),
    (mlp, {"checkpoint_dir": __file__}, "cannot be written in .*Not a directory"),
    (mlp, {"checkpoint_dir": "gs://bucket/run"}, "local or mounted folder"),
    (mlp, {"checkpoint_every": 0}, "checkpoint_every is 0"),
    (mlp, {"checkpoint_every": 5}, "checkpoint_every saves .* Pass checkpoint_dir"),
    (mlp, {"time_limit": "9h"}, "time_limit is '9h'"),
    (mlp, {"time_limit": 60}, "time_limit saves .* Pass checkpoint_dir"),
    (mlp, {"resume_from": "nowhere"}, "holds no checkpoint"),
]
if ON_TENSORFLOW:
    import tensorflow as tf

    DATASET = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    REFUSALS += [
        (mlp, {"x": DATASET.take(0), "y": None}, "data has no rows"),
        (mlp, {"x": DATASET}, "must supply the targets"),
        (mlp, {"x": {"train": DATASET}, "y": None}, "dict of datasets"),
        (mlp, {"x": DATASET.repeat(), "y": None}, "never ends.*steps_per_epoch"),
        (mlp, {"validation_data": DATASET.repeat()}, "never ends.*validation_steps"),
        (mlp, {"x": DATASET, "y": None, "validation_split": 0.2}, "validation_split needs arrays"),
    ]


@pytest.mark.parametrize(("build", "arguments", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_bad_input_is_refused_with_the_model_untouched(build, arguments, message):
    model = build()
    before = model.get_weights()
    with pytest.raises(tfdist.TfdistError, match=message):
        tfdist.fit(model, **{"x": X, "y": Y, "verbose": 0, "strategy": "single", **arguments})
    np.testing.assert_equal(model.get_weights(), before)
    assert not model.compiled or model.optimizer.iterations.numpy() == 0


def test_a_model_trains_after_a_refusal_as_if_there_had_been_none():
    refused, fresh = two_output_model(), two_output_model()
    with pytest.raises(tfdist.TfdistError):
        tfdist.fit(refused, X, {"time-output": TIME, "event-output": X[:, :2]})
    histories = [model.fit(X, TARGETS, shuffle=False, verbose=0) for model in (refused, fresh)]
    assert histories[0].history == histories[1].history


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (
            changed(changed(FRAME, 30, 0, np.nan), 7, 2, np.nan),
            'x has NaN, first in row 7, column "size"',
        ),
        (
            {"features": changed(X, 7, 2, -np.inf)},
            r'x\["features"\] has infinity, first in row 7, column 2',
        ),
    ],
)
def test_nan_and_infinity_are_warned_of_at_the_users_line(x, message):
    with pytest.warns(tfdist.TfdistWarning, match=message) as caught:
        tfdist.fit(two_output_model(), x, TARGETS, epochs=0, verbose=0)
    assert caught.pop(tfdist.TfdistWarning).filename == __file__


def test_evaluate_and_predict_refuse_bad_input_too():
    with pytest.raises(tfdist.TfdistError, match="not compiled"):
        tfdist.evaluate(uncompiled(), X, Y)
    with pytest.raises(tfdist.TfdistError, match="rows of shape"):
        tfdist.predict(quick_mlp(), X[:, :2])
    with pytest.raises(tfdist.TfdistError, match="must be a Keras 3 model"):
        tfdist.predict(X, X)


def test_an_optional_input_is_left_out_as_none_and_a_missing_key_says_so():
    class Either(keras.layers.Layer):
        def call(self, a, b=None):
            return a if b is None else a + b

    inputs = {"a": keras.Input((5,), name="a"), "b": keras.Input((5,), name="b", optional=True)}
    model = keras.Model(inputs, Either()(inputs["a"], inputs["b"]))
    assert (tfdist.predict(model, {"a": X, "b": None}, verbose=0, strategy="single") == X).all()
    with pytest.raises(tfdist.TfdistError, match=r'is optional.*pass "b": None\.$'):
        tfdist.predict(model, {"a": X})
    with pytest.raises(tfdist.TfdistError, match=r'no key "a".*"a", "b"\.$'):
        tfdist.predict(model, {"b": X})
