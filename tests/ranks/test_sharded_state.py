"""`strategy="sharded"` under a launcher."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import tfdist
from benchmarks.buffers import state_by_device
from tests.support import assert_same_weights, quick_mlp, regression

X, Y = regression(24)
QUIET = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.mark.parametrize("kind", [optimizers.Adam, optimizers.Adafactor])
def test_ranks_train_their_parts_and_each_can_read_all(kind):
    def build():
        keras.utils.set_random_seed(0)
        optimizer = kind(0.001, global_clipnorm=0.5, use_ema=True, ema_overwrite_frequency=4)
        # Every count of ranks times devices here divides 144, so the biases are split too.
        return quick_mlp(*(layers.Dense(144, "tanh") for _ in range(7)), optimizer=optimizer)

    def measure(epoch, logs):
        held.append(sum(state_by_device(ours).values()))

    held, stock = [], build()
    with tfdist.lazy():
        ours = build()
    watch = keras.callbacks.LambdaCallback(on_epoch_end=measure)
    tfdist.fit(ours, X, Y, strategy="sharded", callbacks=[watch], **QUIET)
    stock.fit(X, Y, **QUIET)

    # Between epochs the split state waits on the host.
    assert max(held) <= 0.1 * sum(weight.nbytes for weight in stock.get_weights())
    assert_same_weights(ours, stock)
    for mine, theirs in zip(ours.optimizer.variables, stock.optimizer.variables, strict=True):
        np.testing.assert_allclose(mine.numpy(), theirs.numpy(), atol=1e-5, err_msg=mine.path)
