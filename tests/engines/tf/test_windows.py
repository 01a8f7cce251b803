"""The windows of random batches, against NumPy."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tfdist.engines.tf.replicas.windows import ReplicaPosition, Window
from tfdist.model.rows.layouts import Rows
from tfdist.model.rows.sizes import Size


def random_windows(seed):
    """Return a tensor of distinct numbers, its layout, and its windows in order."""
    random = np.random.default_rng(seed)
    rows, replicas, turns, outer, each = map(
        int, random.integers([2, 1, 1, 1, 1], [14, 5, 4, 3, 3])
    )
    axis, shape = int(random.integers(3)), [2, 3, 2]
    shape[axis] = outer * rows * each
    whole = tf.reshape(tf.range(1, 1 + np.prod(shape)), shape)
    number = tf.constant if seed % 2 else int  # as when it is known only while the step runs
    windows = [
        Window(
            ReplicaPosition(number(replica), replicas, number(rows), number(turn), turns),
            number(rows),
        )
        for replica, turn in itertools.product(range(replicas), range(turns))
    ]
    return whole, Rows(axis, Size(rows), outer), windows


@pytest.mark.parametrize("seed", range(12))
def test_each_row_counts_in_exactly_one_window(seed):
    whole, layout, windows = random_windows(seed)
    parts = [window.without_repeats(window.take(whole, layout), layout) for window in windows]
    counted = np.ravel(parts)
    np.testing.assert_array_equal(np.sort(counted[counted > 0]), np.ravel(whole))


@pytest.mark.parametrize("seed", range(12))
def test_the_windows_assemble_to_the_whole(seed):
    whole, layout, windows = random_windows(seed)
    parts = tf.stack([window.take(whole, layout) for window in windows])
    np.testing.assert_array_equal(windows[-1].assemble(parts, layout), whole)


@pytest.mark.parametrize("seed", range(6))
def test_a_micro_batch_is_the_same_from_its_replica_as_from_the_whole(seed):
    whole, layout, windows = random_windows(seed)
    for window in windows:
        own = Window(window.position.whole_replica(), window.rows).take(whole, layout)
        part = window.take_from_replica(own, layout)
        np.testing.assert_array_equal(part, window.take(whole, layout))
        np.testing.assert_array_equal(window.local_shape(tf.shape(whole), layout.axis), part.shape)
        np.testing.assert_array_equal(window.global_shape(tf.shape(part), layout.axis), whole.shape)
