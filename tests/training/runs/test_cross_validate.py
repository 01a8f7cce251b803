"""Cross-validation scores each row by a model that it has not steered."""

import keras
import numpy as np
import pytest

import tfdist
from tests.support import assert_same_weights, quick_mlp, regression, two_output_model, two_targets
from tfdist.data.folds import folds_for

X, Y = regression(48)


def test_it_equals_a_loop_of_stock_keras():
    x, y = two_targets(48)
    weights, arguments = np.linspace(0.5, 2, 48), {"batch_size": 8, "shuffle": False, "verbose": 0}

    def build():
        return two_output_model(nest=dict)

    result = tfdist.cross_validate(build, x, y, cv=2, sample_weight=weights, **arguments)
    for fold, (train, held) in enumerate(result.folds):
        stock = build()
        seen, unseen = ((x[r], {k: v[r] for k, v in y.items()}) for r in (train, held))
        stock.fit(*seen, sample_weight=weights[train], **arguments)
        assert_same_weights(result.models[fold], stock)
        scores = stock.evaluate(*unseen, 8, 0, weights[held], return_dict=True)
        assert result.scores[fold] == pytest.approx(scores, abs=1e-5)
        for name, expected in stock.predict(x[held], verbose=0).items():
            np.testing.assert_allclose(result.predictions[name][held], expected, atol=1e-5)


def test_held_out_rows_do_not_steer_early_stopping():
    def train(y):
        return tfdist.cross_validate(
            quick_mlp,
            X,
            y,
            cv=[(np.arange(36), np.arange(36, 46))],
            callbacks=lambda: [keras.callbacks.EarlyStopping()],
            epochs=2,
            verbose=0,
        )

    plain, spoiled = train(Y), train(np.concatenate([Y[:36], Y[36:] + 50]))
    assert "val_loss" in plain.histories[0].history
    assert plain.histories[0].history == spoiled.histories[0].history
    assert spoiled.scores[0]["loss"] > 1000 > plain.scores[0]["loss"]
    assert np.flatnonzero(~np.isnan(plain.predictions)).tolist() == list(range(36, 46))


@pytest.mark.parametrize("seed", range(20))
def test_folds_hold_each_row_out_once_and_keep_groups_whole(seed):
    random = np.random.default_rng(seed)
    rows, count = int(random.integers(40, 200)), int(random.integers(2, 7))
    groups = random.integers(0, 15, rows).astype(str).astype(object) if seed % 2 else None
    folds = folds_for(count, rows, None, groups, seed)
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(rows))
    sizes = [len(held) for _, held in folds]
    labels = np.arange(rows) if groups is None else groups
    assert np.ptp(sizes) <= np.unique(labels, return_counts=True)[1].max()
    for train, held in folds:
        assert len(train) + len(held) == rows and not set(labels[train]) & set(labels[held])


def test_a_splitter_is_obeyed_unless_it_splits_a_group():
    selection = pytest.importorskip("sklearn.model_selection")
    splitter, labels = selection.StratifiedKFold(3), np.arange(48) // 16
    for found, expected in zip(
        folds_for(splitter, 48, labels, None, 0), splitter.split(X, labels), strict=True
    ):
        np.testing.assert_equal(found, expected)
    with pytest.raises(tfdist.TfdistError, match="trains on a group and holds it out"):
        folds_for(selection.KFold(2), 48, None, np.arange(48) % 4, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cv": 1}, "folds from 2"),
        ({"cv": 49}, "49 folds need"),
        ({"groups": [1, 2]}, "one label for each of 48 rows"),
        ({"groups": [np.nan] * 48}, "missing labels"),
        ({"callbacks": []}, "function that returns a new list"),
        ({"build": None}, "returns a new compiled model"),
        ({"x": iter([])}, "needs arrays"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(tfdist.TfdistError, match=message):
        tfdist.cross_validate(**{"build": quick_mlp, "x": X, "y": Y} | arguments)
