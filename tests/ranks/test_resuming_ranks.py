"""A job resumes although some of its ranks read fewer batches than the job took steps."""

import pytest
import tensorflow as tf

import tfdist
from tests.parity.oracle import Batches
from tests.support import assert_same_weights, quick_mlp, regression


def shards(others=2):
    count = 4 if tfdist.is_chief() else others
    batches = [regression(2, seed=10 * tfdist.rank() + index) for index in range(count)]
    return {"x": Batches(batches), "sharded_input": True}


def dataset():  # only the chief reads it
    return {"x": tf.data.Dataset.from_tensor_slices(regression(20)).batch(6)}


def fit(model, data, strategy, **arguments):
    return tfdist.fit(model, **data, strategy=strategy, shuffle=False, verbose=0, **arguments)


@pytest.mark.parametrize("data", [shards, dataset])
def test_a_resumed_job_ends_as_an_unbroken_one(strategy, data, tmp_path):
    whole, resumed = quick_mlp(), quick_mlp()
    fit(whole, data(), strategy, epochs=2)
    fit(quick_mlp(), data(), strategy, epochs=1, checkpoint_dir=tmp_path)
    fit(resumed, data(), strategy, epochs=2, checkpoint_dir=tmp_path)
    assert_same_weights(resumed, whole, tolerance=0)


@pytest.mark.beyond_core
def test_a_short_shard_that_has_lost_a_batch_is_refused(strategy, tmp_path):
    fit(quick_mlp(), shards(), strategy, epochs=1, checkpoint_dir=tmp_path)
    with pytest.raises(tfdist.TfdistError, match="cannot be resumed exactly"):
        fit(quick_mlp(), shards(others=1), strategy, epochs=2, checkpoint_dir=tmp_path)
