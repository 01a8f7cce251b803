"""Small models and data that many tests share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
from keras import layers

FEATURES = 5
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
DEVICES = int(os.environ.get("TEST_DEVICES") or (3 if ON_TENSORFLOW else 8))


def mirrored(devices):
    import tensorflow as tf

    names = [f"CPU:{index}" for index in range(devices)]
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


def regression(rows=40, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, FEATURES)).astype("float32")
    return x, (x[:, :1] - x[:, 1:2] * x[:, 2:3]).astype("float32")


def two_targets(rows=40, seed=0):
    x, y = regression(rows, seed)
    return x, {"time-output": y, "event-output": (x[:, 3:4] > 0).astype("float32")}


def mlp(*middle, optimizer="sgd", loss="mse", outputs=1, **compile_arguments):
    """Built from a fixed seed, so that two calls give the same model."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((FEATURES,)), layers.Dense(8, "tanh"), *middle, layers.Dense(outputs)]
    )
    model.compile(optimizer, loss, **compile_arguments)
    return model


def quick_mlp(*middle, **arguments):
    """For tests that are not about XLA, whose compilation takes most of a short test's time."""
    model = mlp(*middle, **arguments)
    model.supports_jit = not ON_TENSORFLOW  # JAX is slower still without
    return model


def two_output_model(optimizer="adam", nest=list, **compile_arguments):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((FEATURES,), name="features")
    hidden = layers.Dense(8, "tanh")(inputs)
    time = layers.Dense(1, name="time-output")(hidden)
    event = layers.Dense(1, "sigmoid", name="event-output")(hidden)
    named = {"time-output": time, "event-output": event}
    model = keras.Model(inputs, named if nest is dict else nest(named.values()))
    loss = {"time-output": "mse", "event-output": "binary_crossentropy"}
    model.compile(optimizer, **{"loss": loss, **compile_arguments})
    return model


def assert_same_weights(found, expected, tolerance=1e-5):
    for mine, theirs in zip(found.weights, expected.weights, strict=True):
        np.testing.assert_allclose(mine.numpy(), theirs.numpy(), 0, tolerance, err_msg=mine.path)


def assert_same_logs(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, 1e-5, err_msg=name)


def run_python(code, **environment):
    """Run code in a new process, for what depends on the state of a whole process."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def notebook_cells(name):
    """The code of a notebook in examples/, without the cell that installs tfdist."""
    notebook = json.loads((Path(__file__).parents[1] / "examples" / name).read_bytes())
    sources = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    return [source for source in sources if "%pip" not in source]


def run_notebook(name, cpu_devices, folder, **environment):
    """Run every cell twice over, on logical devices, and require a useful saved model."""
    rehearse = f"import os, tfdist; os.chdir({str(folder)!r}); tfdist.setup({cpu_devices})"
    printed = run_python("\n".join([rehearse, *notebook_cells(name) * 2]), **environment)
    assert float(printed.split("Concordance:")[-1].split()[0]) > 0.6
    assert (folder / "deephit.keras").exists()
    return printed
