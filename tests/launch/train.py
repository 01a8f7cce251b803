"""A one-device script. FAULT in the environment names what rank 1 does in its second epoch."""

import json
import os
import signal
import sys
import time

import tfdist

if not os.environ.get("LATE"):
    tfdist.setup()

import keras
import numpy as np

FAULTS = {
    "raise": lambda: 1 / 0,
    "quit": lambda: sys.exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "nap": lambda: time.sleep(5),
}
fault = os.environ.get("FAULT", "") if tfdist.rank() == 1 else ""


def misbehave(epoch, logs):
    if epoch == 1 and fault:
        print(f"fault at {time.time()}", flush=True)
        if fault in FAULTS:
            FAULTS[fault]()


def data():
    random = np.random.default_rng(0)
    x = random.normal(size=(37, 5)).astype("float32")
    return x, x[:, :1] * x[:, 1:2]


def build():
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((5,)), *hidden, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


if __name__ == "__main__":
    from jobs import listening

    options = {"batch_size": 8, "epochs": 3, "shuffle": False}
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=misbehave)]
    model, stock = build(), build()
    if fault == "leave":
        sys.exit()
    history = tfdist.fit(model, *data(), callbacks=callbacks, **options, **json.loads(sys.argv[1]))
    if fault == "exit":
        sys.exit("No room for the model.")
    stock.fit(*data(), verbose=0, **options)
    pairs = zip(model.get_weights(), stock.get_weights(), strict=True)
    distance = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
    sys.stdout.write(f"result: {history.plan.strategy} {history.plan.replicas} {distance < 1e-5}\n")
    sys.stdout.write(f"listens: {json.dumps(listening())}\n")
