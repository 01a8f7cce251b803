"""Breaking a run off and resuming it. The oracle is the same call, uninterrupted."""

import keras
import numpy as np
import pytest
from keras import callbacks

import tfdist
from tests.support import assert_same_weights, quick_mlp


class Crash(Exception):
    pass


def crash_at(step):
    """Steps are counted from the first run's start, whichever optimizer has taken them."""
    at = {}

    def crash(batch, logs):
        if at["epoch"] * (crasher.params["steps"] or 0) + batch + 1 == step:
            raise Crash

    crasher = callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: at.update(epoch=epoch), on_train_batch_end=crash
    )
    return crasher


def assert_resumes(call, folder, crashes, build=lambda: quick_mlp(optimizer="adam"), every=2):
    """`call()` makes the arguments anew, as a script that is run again would."""

    def run(step=None, **options):
        keras.utils.set_random_seed(0)
        model, arguments = build(), {"verbose": 0, "strategy": "single", **call()}
        given = arguments.pop("callbacks", [])
        hooks = [*given, crash_at(step)]
        return model, tfdist.fit(model, callbacks=hooks, **arguments, **options), given

    whole, expected, their_callbacks = run()
    saving = {"checkpoint_dir": folder, "checkpoint_every": every}
    for step in crashes:
        with pytest.raises(Crash):
            run(step, **saving)
    resumed, found, our_callbacks = run(**saving)
    assert_same_weights(resumed, whole, tolerance=0)
    np.testing.assert_equal((found.epoch, found.history), (expected.epoch, expected.history))
    return their_callbacks, our_callbacks
