import subprocess
import sys

import keras
import numpy as np
import pytest
from lifelines import KaplanMeierFitter

from tfdist.errors import InputError
from tfdist.survival import DeepHit, DeepHitLoss, TimeGrid, concordance_td


@pytest.fixture(scope="module")
def trained():
    """Feature 0 drives cause 1 and feature 1 drives cause 2."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 3)).astype("float32")
    waits = rng.exponential(np.exp(-1.5 * np.c_[np.zeros(900), x[:, :2]]))
    durations, events = waits.min(axis=1), waits.argmin(axis=1)
    grid = TimeGrid.from_outcomes(durations[:600], events[:600], max_bins=12)
    targets = grid.targets(durations[:600], events[:600])
    keras.utils.set_random_seed(0)
    model = DeepHit(2, grid.num_bins, shared_units=[16], head_units=[8, 8])
    model.adapt(targets)
    model.compile(keras.optimizers.Adam(0.01), DeepHitLoss())
    model.fit(x[:600], targets, batch_size=64, epochs=8, verbose=0)
    return model, grid, x[600:], durations[600:], events[600:]


def test_plain_keras_fit_learns_each_cause(trained):
    model, grid, x, durations, events = trained
    times = np.unique(durations)
    incidence = grid.incidence(model(x), times)
    for cause in (1, 2):
        assert concordance_td(durations, events == cause, 1 - incidence[:, cause - 1], times) > 0.75


@pytest.mark.beyond_core
def test_a_saved_model_loads_in_a_new_process(trained, tmp_path):
    model, _, x, _, _ = trained
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x)
    script = (
        "import keras, numpy, tfdist.survival; model = keras.saving.load_model('model.keras');"
        "assert type(model.loss) is tfdist.survival.DeepHitLoss;"
        "numpy.save('y.npy', model(numpy.load('x.npy')))"
    )
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script], cwd=tmp_path, check=True
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x), atol=1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_outputs_are_one_float32_distribution(policy):
    model = DeepHit(num_causes=3, num_bins=5, dtype=policy)
    model.build((None, 4))
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])
    outputs = model(rng.normal(size=(7, 4))).numpy()
    assert (outputs.shape, outputs.dtype) == ((7, 3, 6), np.float32)
    np.testing.assert_allclose(np.exp(outputs).sum(axis=(1, 2)), 1, atol=1e-5)


def test_adapt_starts_at_the_kaplan_meier_curve():
    rng = np.random.default_rng(0)
    durations, events = rng.integers(1, 9, 20_000), rng.integers(0, 3, 20_000)
    grid, model = TimeGrid(tuple(range(1, 7))), DeepHit(2, 6)
    model.adapt(grid.targets(durations, events))
    expected = KaplanMeierFitter().fit(durations, events > 0).predict(grid.ends)
    actual = grid.survival(model(rng.normal(size=(1, 3))), grid.ends)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_deephit_ends_another_backbone():
    layers = [keras.Input((5, 2)), keras.layers.GlobalAveragePooling1D(), DeepHit(1, 4)]
    assert keras.Sequential(layers)(np.ones((3, 5, 2))).shape == (3, 1, 5)


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(InputError, match="num_bins"):
        DeepHit(1, 0)
    with pytest.raises(InputError, match="dropout"):
        DeepHit(1, 4, dropout=1)
    with pytest.raises(InputError, match="num_causes=1"):
        DeepHit(1, 4).adapt([[0, 2]])
    with pytest.raises(InputError, match="Flatten or pool"):
        DeepHit(1, 4)(np.ones((3, 5, 2)))
