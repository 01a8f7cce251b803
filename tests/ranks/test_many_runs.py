"""`fit_many` and `cross_validate` share their runs out between the ranks."""

import warnings

import keras
import numpy as np
import pytest

import tfdist
from tests.support import assert_same_weights, mlp, quick_mlp, regression

X, Y = regression(40)


def unbuilt():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def test_every_rank_ends_with_every_model_as_if_it_had_trained_it():
    def runs():
        builders = [lambda: mlp(optimizer="adam")] * tfdist.size() + [unbuilt] * tfdist.size()
        return [{"model": build(), "seed": seed} for seed, build in enumerate(builders)]

    together, alone, data = runs(), runs(), {"x": X, "y": Y, "epochs": 2, "verbose": 0}
    if tfdist.rank():
        together[1]["model"].weights[0].assign(together[1]["model"].weights[0] * 2)
    histories = tfdist.fit_many(together, **data)
    assert sum(each.plan is not None for each in histories) == 2
    for run, single, history in zip(together, alone, histories, strict=True):
        with pytest.warns(tfdist.TfdistWarning) if tfdist.is_chief() else warnings.catch_warnings():
            expected = tfdist.fit(**single, **data, strategy="single")
        assert history.history == expected.history
        assert_same_weights(run["model"], single["model"], 0)
        optimizers = (each["model"].optimizer.variables for each in (run, single))
        for found, wanted in zip(*optimizers, strict=True):
            np.testing.assert_array_equal(found.numpy(), wanted.numpy())


def test_a_run_that_fails_on_one_rank_is_reported_on_all():
    runs = [{"model": quick_mlp(), "x": X}, {"model": quick_mlp(), "x": X[:, :2]}]
    with pytest.raises(tfdist.RunsFailed, match=r"(?s)Run 1: .*InputError") as caught:
        tfdist.fit_many(runs, y=Y, verbose=0)
    assert caught.value.histories[0].epoch == [0]


def test_every_rank_gets_all_out_of_fold_predictions():
    result = tfdist.cross_validate(quick_mlp, X, Y, cv=2, verbose=0)
    for model, (_, held) in zip(result.models, result.folds, strict=True):
        np.testing.assert_allclose(result.predictions[held], model(X[held]), atol=1e-6)
