import json
from collections import OrderedDict, deque

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

from tfdist.packing import alike, fingerprint, pack, summarize, unpack

LEAVES = [None, True, 2**70, float("inf"), "naïve\n", b"\xff", np.float32(0.1), np.float64(0.1)]
LEAVES += [np.zeros((0, 3)), np.array(["a", "bc"]), np.array([b"a", "b"], object), {1, 2}]
LEAVES += [np.arange(6).reshape(2, 3).T, np.ones(2, ml_dtypes.bfloat16), deque([1], maxlen=3)]


def round_trip(value):
    blobs = []
    text = json.dumps(pack(value, lambda raw: blobs.append(bytes(raw)) or len(blobs) - 1))
    return unpack(json.loads(text), blobs.__getitem__)


def nest(random, depth):
    if depth == 0 or random.random() < 0.3:
        return LEAVES[random.integers(len(LEAVES))]
    items = [nest(random, depth - 1) for _ in range(random.integers(4))]
    kind = [list, tuple, dict, OrderedDict][random.integers(4)]
    return kind(items if kind in (list, tuple) else zip(["array", 1, (2, 3)], items, strict=False))


def test_any_nest_of_plain_values_comes_back_the_same():
    random = np.random.default_rng(0)
    for value in [*LEAVES, *(nest(random, 3) for _ in range(200))]:
        assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("value", [print, [object()], pd.Series([1]), np.array([print])])
def test_what_is_not_plain_data_is_refused(value):
    with pytest.raises(TypeError, match="not plain data"):
        round_trip(value)


def test_a_fingerprint_sees_order_shape_and_text_but_not_the_layout_in_memory():
    table = np.arange(12.0).reshape(4, 3)
    others = [table[::-1], table.reshape(3, 4), np.array(["a"], object), np.array(["b"], object)]
    assert len({fingerprint([array]) for array in [table, *others]}) == 5
    assert fingerprint([np.asfortranarray(table)]) == fingerprint([table])


@pytest.mark.parametrize("shape", [(1,), (600_000,), (3000, 3), (40, 30, 30)])
def test_a_summary_sees_one_changed_value_or_two_swapped_rows_but_not_rounding(shape):
    random = np.random.default_rng(0)
    table = random.normal(size=shape).astype("float32")
    if len(shape) == 2:
        table[:, 0], table[5, 1] = 1e9 * table[:, 0], np.nan
    changed, summary = table.copy(), [summarize(table)]
    changed.flat[-1] += 0.1
    assert alike(summary, [summarize(np.nextafter(table, np.float32(np.inf)))])
    assert not alike(summary, [summarize(changed)])
    assert len(table) == 1 or not alike(summary, [summarize(table[[1, 0, *range(2, len(table))]])])


def test_a_summary_of_integers_or_text_is_exact():
    arrays = [np.array([10**15, 1]), np.array([10**15 + 1, 1]), np.array(["a", "b"], object)]
    found = [[alike([summarize(a)], [summarize(b.copy())]) for a in arrays] for b in arrays]
    np.testing.assert_equal(found, np.eye(3))
