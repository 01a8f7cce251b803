"""Each rank brings its own rows. The oracle is Keras on the batches that they add up to."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from tests.parity import models
from tests.parity.oracle import Batches
from tests.support import ON_TENSORFLOW, assert_same_weights, mlp, quick_mlp, regression

RANK, RANKS = tfdist.rank(), tfdist.size()
PART = 4


def cut(*arrays):
    return [tuple(a[s : s + PART] for a in arrays) for s in range(0, len(arrays[0]), PART)]


def global_batches(by_rank):
    def join(parts):
        length = max(part.shape[1] for part in parts)
        return np.concatenate(
            [keras.utils.pad_sequences(p, length, p.dtype, "post") for p in parts]
        )

    steps = [filter(None, parts) for parts in itertools.zip_longest(*by_rank)]
    return [tuple(map(join, zip(*parts, strict=True))) for parts in steps]


def assert_trains_as_one(build, own, batches, strategy, **arguments):
    keras.utils.set_random_seed(0)
    stock = build()
    keras.utils.set_random_seed(0)
    ours = build()
    options = {"verbose": 0, "strategy": strategy, "sharded_input": True, **arguments}
    expected = stock.fit(Batches(batches), epochs=2, shuffle=False, verbose=0).history
    found = tfdist.fit(ours, *own(), epochs=2, shuffle=False, **options).history
    assert_same_weights(ours, stock)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, 1e-5, err_msg=name)
    np.testing.assert_allclose(
        tfdist.evaluate(ours, *own(), **options),
        stock.evaluate(Batches(batches), verbose=0),
        atol=1e-5,
    )
    return stock, ours, options


@pytest.mark.parametrize("counts", [(8, 8, 8), (14, 5, 9), (0, 11, 3), (9, 0, 0)], ids=str)
def test_any_counts_of_rows_train_evaluate_and_predict(strategy, counts):
    shards = [regression(rows, seed=rank) for rank, rows in enumerate(counts[:RANKS])]

    def build():
        middle = layers.BatchNormalization(momentum=0.8), models.Penalty()
        return quick_mlp(*middle, loss=models.contrastive_loss, outputs=3)

    shards = [(x, (y > 0).astype("float32")) for x, y in shards]
    batches = global_batches([cut(*shard) for shard in shards])
    stock, ours, options = assert_trains_as_one(
        build, lambda: shards[RANK], batches, strategy, batch_size=PART * RANKS
    )
    x = shards[RANK][0]
    found = tfdist.predict(ours, x, **options)
    assert found.shape == (len(x), 3)
    np.testing.assert_allclose(found, stock(x) if len(x) else found, atol=1e-5)


def sequences(rank, steps, targets):
    """Batches whose length differs by rank and by step."""
    random = np.random.default_rng(rank)
    lengths = [3 + 2 * rank + step % 2 for step in range(steps)]
    return [(random.integers(1, 12, (PART, n)), targets(random, n)) for n in lengths]


def pooled():
    stack = [keras.Input((None,), dtype="int32"), layers.Embedding(12, 4, mask_zero=True)]
    stack += [layers.GlobalAveragePooling1D(), layers.Dense(1)]
    return models.compiled(keras.Sequential(stack), "adam", "mse", metrics=["mae"])


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize(
    ("build", "targets"),
    [
        (pooled, lambda random, _: random.normal(size=(PART, 1)).astype("float32")),
        (models.tagger, lambda random, length: random.integers(0, 3, (PART, length))),
    ],
    ids=["a target a row", "a target a token"],
)
def test_each_rank_may_have_its_own_sequence_length(strategy, build, targets):
    by_rank = [sequences(rank, 3 - rank % 2, targets) for rank in range(RANKS)]
    assert_trains_as_one(build, lambda: [Batches(by_rank[RANK])], global_batches(by_rank), strategy)


def test_without_a_mask_padding_is_refused(strategy):
    stack = [keras.Input((None,), dtype="int32"), layers.Embedding(12, 4), layers.Dense(3)]
    model = models.compiled(keras.Sequential(stack), "sgd", "sparse_categorical_crossentropy")
    own = sequences(RANK, 2, lambda random, length: random.integers(0, 3, (PART, length)))
    with pytest.raises(tfdist.TfdistError, match="zeros that the model does not mask"):
        tfdist.fit(model, Batches(own), verbose=0, sharded_input=True, strategy=strategy)


def test_a_generator_that_runs_out_early_or_yields_nothing_holds_nobody_up(strategy):
    by_rank = [cut(*regression(rows, seed=rows)) for rows in (0, 21, 6)[:RANKS]]
    stock, ours = quick_mlp(), quick_mlp()
    stock.fit(Batches(global_batches(by_rank)), shuffle=False, verbose=0)
    tfdist.fit(ours, iter(by_rank[RANK]), verbose=0, sharded_input=True, strategy=strategy)
    assert_same_weights(ours, stock)


def test_validation_split_copes_with_ranks_of_one_row_or_none(strategy):
    x, y = regression((1, 20, 0)[RANK])
    options = {"verbose": 0, "sharded_input": True, "strategy": strategy}
    model = quick_mlp()
    history = tfdist.fit(model, x, y, 64, validation_split=0.2, **options)
    held_out = [np.concatenate([a, b[16:]]) for a, b in zip(*map(regression, (1, 20)), strict=True)]
    expected = model.evaluate(*held_out, verbose=0)
    np.testing.assert_allclose(history.history["val_loss"], [expected], atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, y: (x[:0], y[:0]), "No rank has any rows"),
        (lambda x, y: (x, y[:, 0] if RANK else y), "rank 1 has .*y as 1-D float32, but that of"),
        (lambda x, y: (x, y, 1), "leaves some of the .* ranks no row"),
        (lambda x, y: (x[:, : 5 - RANK], y), r"has rows of shape \(\d,\), but the model's input"),
    ],
)
def test_shards_that_cannot_be_joined_are_refused_on_every_rank(strategy, make, message):
    with pytest.raises(tfdist.TfdistError, match=message):
        tfdist.fit(mlp(), *make(*regression(8)), sharded_input=True, strategy=strategy)


if ON_TENSORFLOW:

    def test_single_rows_make_keras_default_batch_however_many_ranks_there_are(strategy):
        import tensorflow as tf

        rows = tf.data.Dataset.from_tensor_slices(regression(40)).repeat()
        model = quick_mlp(metrics=["mae"])
        tfdist.fit(model, rows, steps_per_epoch=2, verbose=0, strategy=strategy, sharded_input=True)
        assert model.metrics[0].count.numpy() == 2 * 32


def test_a_checkpoint_of_other_row_counts_is_refused(strategy, tmp_path):
    options = {"verbose": 0, "strategy": strategy, "sharded_input": True}
    tfdist.fit(quick_mlp(), *regression(8), checkpoint_dir=tmp_path, **options)
    with pytest.raises(tfdist.TfdistError, match="rows on rank 1 was 8, and is now 7"):
        tfdist.fit(quick_mlp(), *regression(8 - (RANK == 1)), checkpoint_dir=tmp_path, **options)
