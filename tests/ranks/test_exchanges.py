"""Every rank takes part in every exchange, whatever TensorFlow knows of its share."""

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tfdist.cluster import horovod
from tfdist.engines.tf.programs import trace
from tfdist.engines.tf.replicas.ranks import _Link


@pytest.mark.parametrize("exchange", ["sum", "concat"])
def test_a_rank_whose_share_is_a_constant_exchanges_it_at_every_step(exchange):
    """A rank has such a share when a short batch leaves it no rows, as 4 rows on 3 ranks do."""
    tfdist.setup()
    others = tfdist.size() - 1

    def step(value):
        share = tf.zeros([2]) if tfdist.rank() == others else value
        return getattr(_Link(horovod, f"constant_{exchange}", "/CPU:0"), exchange)([share])[0]

    program = trace(step, [tf.TensorSpec([2])])
    for value in (1.0, 2.0, 3.0):
        expected = [value * others] * 2 if exchange == "sum" else [value] * 2 * others + [0, 0]
        np.testing.assert_array_equal(program(tf.fill([2], value)), expected)


def test_a_rank_that_needs_no_result_of_an_exchange_still_joins_it():
    tfdist.setup()
    ranks = tfdist.size()

    def step(value):
        link = _Link(horovod, "unneeded", "/CPU:0")
        [first] = link.sum([value])
        [second] = link.sum([tf.zeros([2]) if tfdist.rank() == ranks - 1 else first])
        return second

    program = trace(step, [tf.TensorSpec([2])])
    np.testing.assert_array_equal(program(tf.ones([2])), [ranks * (ranks - 1)] * 2)
