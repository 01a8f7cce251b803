"""For either backend."""

import keras
import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter

import tfdist
from tfdist.survival import (
    DeepHit,
    DeepHitEnsemble,
    DeepHitLoss,
    TimeGrid,
    ValidationConcordance,
    concordance_td,
)
from tfdist.survival._members import MembersLoss, held_out
from tfdist.survival._proportional import fit_hazards

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3)).astype("float32")
WAITS = RNG.exponential(np.exp(-X @ [[0, 0.8, 0], [0, -0.4, 0], [0, 0, 0.6]]))
DURATIONS, EVENTS = WAITS.min(axis=1), WAITS.argmin(axis=1)
GRID = TimeGrid.from_outcomes(DURATIONS, EVENTS)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("spread", [0.3, 3])
def test_outputs_are_one_finite_distribution_however_extreme_the_hazards(policy, spread):
    model = DeepHitEnsemble(2, 6, members=3, dtype=policy)
    model.build((None, 3))
    rng = np.random.default_rng(1)
    model.set_weights(
        [rng.normal(0, spread, w.shape) if w.shape else 0.3 + w for w in model.get_weights()]
    )
    outputs = np.asarray(model(X[:8]))
    assert outputs.dtype == "float32" and np.isfinite(outputs).all()
    np.testing.assert_allclose(np.exp(outputs).sum(axis=(1, 2)), 1, atol=1e-5)


def test_each_member_has_the_loss_that_it_would_have_alone():
    rng = np.random.default_rng(2)
    targets, weights = GRID.targets(DURATIONS[:20], EVENTS[:20]), rng.choice([0, 1.25], (20, 3))
    outputs = np.log(rng.dirichlet(np.ones(2 * 49), (20, 3))).reshape(20, 3, 2, 49)
    alone = [DeepHitLoss(0.4, 0.2)(targets, outputs[:, m], weights[:, m]) for m in range(3)]
    together = MembersLoss(0.4, 0.2)(np.c_[targets, weights], outputs)
    assert float(together) == pytest.approx(np.mean(alone), rel=1e-5)


def test_each_row_is_held_out_once_and_each_member_gets_its_share_of_an_outcome():
    apart = held_out(EVENTS, 5, seed=0)
    assert (apart.sum(axis=1) == 1).all()
    assert all(np.ptp(apart[event == EVENTS].sum(axis=0)) <= 1 for event in range(3))


def test_the_linear_models_are_cox_regression():
    effects, _ = fit_hazards(X, GRID.targets(DURATIONS, EVENTS), 2, GRID.num_bins)
    for cause, found in enumerate(effects, start=1):
        rows = pd.DataFrame(X).assign(time=DURATIONS, event=cause == EVENTS)
        np.testing.assert_allclose(
            found, CoxPHFitter().fit(rows, "time", "event").params_, atol=0.02
        )


def test_validation_concordance_stops_a_sequence_model_at_its_best_epoch():
    x, grid = X[:, :, None], TimeGrid.from_outcomes(DURATIONS, EVENTS > 0, 8)
    layers = [keras.Input((3, 1)), keras.layers.Conv1D(2, 1), keras.layers.Flatten()]
    model = keras.Sequential([*layers, DeepHit(1, grid.num_bins)])
    model.compile(keras.optimizers.Adam(0.05), DeepHitLoss())
    outcomes = DURATIONS[200:500], EVENTS[200:500] > 0
    callbacks = [
        ValidationConcordance(x[200:500], *outcomes, grid, batch_size=200),
        keras.callbacks.EarlyStopping("val_concordance", mode="max", restore_best_weights=True),
    ]
    targets = grid.targets(DURATIONS[:200], EVENTS[:200] > 0)
    history = tfdist.fit(model, x[:200], targets, 50, 50, 0, callbacks, strategy="single")
    scores, curves = history.history["val_concordance"], grid.curves(model(x[200:500]))
    assert len(scores) < 50
    found = concordance_td(*outcomes, curves.survival, np.unique(outcomes[0]))
    assert found == pytest.approx(max(scores), abs=1e-4) and found > scores[-1]
