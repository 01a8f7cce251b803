"""A dataset that is read in groups gives the batches that iterating it gives."""

import numpy as np
import pytest
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.data.feed import Feed, FeedSpec
from tfdist.data.limits import Limit
from tfdist.data.source import ReadOptions
from tfdist.data.sources import open_source
from tfdist.errors import InputError

ROWS = tf.data.Dataset.range(601).map(lambda i: ({"a": i[None], "b": i % 2 == 0}, [i, -i]))
DATASETS = {
    "a short last batch": lambda: ROWS.batch(4),
    "full batches": lambda: ROWS.batch(4, drop_remainder=True),
    "short batches inside": lambda: ROWS.take(41).batch(4).repeat(15),
    "an unknown length": lambda: ROWS.filter(lambda x, y: y[0] % 3 > 0).batch(3),
    "a seeded shuffle": lambda: ROWS.shuffle(50, seed=1).repeat(2).batch(8),
    "inputs alone": lambda: ROWS.map(lambda x, y: x["a"]).batch(4),
}


def as_lists(batch):
    return [np.asarray(array).tolist() for array in batch.arrays()]


def batches_in(blocks):
    for block in blocks:
        for index in range(block.start, block.stop):
            stacked = block.order is not None
            yield block.table.map(lambda a: a[index]) if stacked else block.table  # noqa: B023


@pytest.mark.parametrize("steps", [None, 25])
@pytest.mark.parametrize("name", DATASETS)
def test_groups_hold_the_datasets_own_batches(name, steps):
    source = open_source(Batch(DATASETS[name]()), ReadOptions())
    assert source.stack_size == 64
    feed = Feed(source, steps, FeedSpec(lambda arrays, *_: arrays))
    found = [as_lists(b) for e in range(4 if steps else 1) for b in batches_in(feed.epoch(e))]
    expected = [as_lists(Batch.unpack(element)) for element in DATASETS[name]()]
    assert found == expected[: steps and 4 * steps]


def test_a_dataset_that_reads_a_variable_or_python_is_not_read_ahead():
    variable = tf.Variable(1, dtype="int64")
    numbers = tf.data.Dataset.range(200).map(lambda i: i[None]).batch(2)
    for function in (
        lambda x: x * variable,
        lambda x: tf.ensure_shape(tf.numpy_function(abs, [x], tf.int64), [None, 1]),
    ):
        assert open_source(Batch(numbers.map(function).prefetch(1)), ReadOptions()).stack_size == 1


def test_an_id_out_of_range_is_found_in_its_own_batch():
    source = open_source(Batch(DATASETS["inputs alone"]()), ReadOptions())
    feed = Feed(source, None, FeedSpec(lambda arrays, *_: arrays, limits=[Limit("x", "ids", 90)]))
    with pytest.raises(InputError, match="x has 90 in row 2 of a batch"):
        list(feed.epoch(0))
