import itertools

import numpy as np
import pytest

from tfdist.planning.layouts import Array, cut, shard_shape
from tfdist.planning.layouts import stages as stages_of


@pytest.mark.parametrize("seed", range(20))
def test_a_cut_is_in_order_and_within_5_percent_of_the_most_even(seed):
    random = np.random.default_rng(seed)
    items, count = random.integers(1, 9), random.integers(1, 5)
    sizes, work = random.integers(1, 100, (2, items))
    stages = cut(list(sizes), list(work), count)
    assert stages == sorted(stages) and set(stages) == set(range(min(items, count)))
    cuts = itertools.combinations(range(1, items), min(items, count) - 1)
    best = min(max(map(sum, np.split(sizes, each))) for each in cuts)
    assert np.bincount(stages, sizes).max() <= 1.05 * best


def test_of_cuts_that_are_even_in_memory_the_one_that_is_even_in_work_wins():
    assert cut([100, 1, 1, 100], [1, 1, 1, 3], 2) == [0, 0, 0, 1]
    assert cut([100, 1, 1, 100], [3, 1, 1, 1], 2) == [0, 1, 1, 1]


def test_a_large_array_is_padded_and_a_small_one_left_whole():
    assert shard_shape((50257, 768), 4) == (50257, 192)
    assert shard_shape((50257, 7), 4) == (12565, 7)
    assert shard_shape((5, 7), 4) == (5, 7)


def test_a_bias_stays_with_its_kernel():
    layer = [Array((2, 50), 400, True), Array((50,), 200, True)]
    assert stages_of(layer * 3, (), 2) in ([0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1])
