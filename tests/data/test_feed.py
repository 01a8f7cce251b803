"""Seeded property tests: no row is dropped or counted twice, however the data is cut up."""

import numpy as np
import pytest

from tfdist.data import blocks, feed
from tfdist.data.arrays import ArraySource
from tfdist.data.batch import Batch
from tfdist.data.source import ReadOptions
from tfdist.data.streams import IterableSource
from tfdist.planning.layouts import tiled_bytes


def batches_in(epoch_blocks):
    return [
        (block.table.x if block.order is None else block.table.x[block.order[position]]).tolist()
        for block in epoch_blocks
        for position in range(block.start, block.stop)
    ]


def open_feed(source, steps=None, one_by_one=False):
    consumer = feed.FeedSpec(lambda arrays, *_: arrays, most=1 if one_by_one else 1000)
    return feed.Feed(source, steps, consumer)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("seed", range(40))
def test_arrays_give_every_row_once_a_pass_in_one_order_however_they_are_read(seed, monkeypatch):
    random = np.random.default_rng(seed)
    rows, batch_size = int(random.integers(1, 400)), int(random.integers(1, 40))
    steps = int(random.integers(1, 9)) if seed % 2 else None
    shuffle = [True, False, "batch"][seed % 3]
    source = ArraySource(
        Batch(np.arange(rows)), ReadOptions(batch_size=batch_size, shuffle=shuffle)
    )
    epochs = range(-(-source.batches // steps) if steps else 1)

    def one_pass(**arguments):
        opened = open_feed(source, steps, **arguments)
        return [batch for epoch in epochs for batch in batches_in(opened.epoch(epoch))]

    resident = one_pass()
    assert sorted(row for batch in resident for row in batch) == list(range(rows))
    assert all(len(batch) == batch_size for batch in resident[:-1])
    assert one_pass(one_by_one=True) == resident
    monkeypatch.setattr(feed, "RESIDENT_BYTES", 0)
    assert one_pass() == resident


def test_each_epoch_has_an_order_of_its_own():
    opened = open_feed(ArraySource(Batch(np.arange(50)), ReadOptions(batch_size=50, shuffle=True)))
    assert batches_in(opened.epoch(0)) != batches_in(opened.epoch(1))


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_of_any_shapes_keeps_its_batches_and_their_order(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(blocks, "_STACK_SECONDS", [0.0, 10.0][seed % 2])
    shapes = np.repeat(random.integers(1, 4, (12, 2)), random.choice([1, 2, 70], 12), axis=0)
    batches = [random.normal(size=shape) for shape in shapes]
    opened = open_feed(IterableSource(batches, ReadOptions(), len(batches)))
    for epoch in range(2):
        assert batches_in(opened.epoch(epoch)) == [batch.tolist() for batch in batches]


def test_a_table_that_a_tpu_would_pad_beyond_the_limit_does_not_count_as_small():
    source = ArraySource(Batch(np.zeros((1000, 2, 3), "float32")), ReadOptions())
    assert source.fits_in(24_000) and not source.fits_in(23_999)
    assert source.fits_in(1000 * 8 * 128 * 4, tiled_bytes)
    assert not source.fits_in(1000 * 8 * 128 * 4 - 1, tiled_bytes)
