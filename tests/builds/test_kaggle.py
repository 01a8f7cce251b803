"""With the software of Kaggle's TPU image: tensorflow-cpu 2.20, Keras 3.13 and JAX 0.7."""

import os

import pytest

import tfdist
from tests import machines
from tests.support import mlp, notebook_cells, regression, run_notebook, run_python

HOST_DEVICES_AS_CORES = """
import jax
from tfdist.hardware import jax_devices
jax.config.update("jax_num_cpu_devices", 8)
jax_devices.devices_by_name = lambda: {f"TPU:{i}": d for i, d in enumerate(jax.local_devices())}
"""


@pytest.fixture
def on_a_tpu(tmp_path):
    """Runs code in a process that finds a TPU's files, and the record of libtpu with no library."""
    machines.add_tpu(tmp_path, [machines.V3] * 4)
    machines.install(tmp_path / "site", "libtpu", "0.0.23")
    prelude = (
        "import pathlib, tfdist.hardware.detect\n"
        f"tfdist.hardware.detect.ROOT = pathlib.Path({str(tmp_path)!r})\n"
    )
    path = os.pathsep.join([str(tmp_path / "site"), os.getcwd()])
    return lambda code: run_python(prelude + code, PYTHONPATH=path, KERAS_BACKEND="")


def test_setup_before_keras_picks_the_backend_that_reaches_the_tpu(on_a_tpu):
    assert on_a_tpu("tfdist.setup()\nimport keras\nprint(keras.backend.backend())") == "jax\n"


def test_with_keras_already_loaded_fit_takes_all_cores_and_no_setup(on_a_tpu):
    printed = on_a_tpu(
        "from tests.support import mlp, regression\n"
        "try: tfdist.fit(mlp(), *regression())\n"
        "except tfdist.TfdistError as error: print(error)"
    )
    assert "(tensorflow-cpu 2.20.0) cannot reach it" in printed and '"jax[tpu]"' in printed
    printed = on_a_tpu(
        "from tests.support import mlp, regression\n"
        + HOST_DEVICES_AS_CORES
        + "tfdist.fit(mlp(), *regression())"
    )
    assert "tfdist: tpu on TPU:0 to TPU:7 (tensorflow" in printed


def test_jax_trains_a_model_that_tensorflow_saved_from_a_tf_dataset(tmp_path):
    model = mlp(optimizer="adam")
    model.save(tmp_path / "model.keras")
    expected = model.fit(*regression(37), batch_size=8, shuffle=False, verbose=0).history["loss"]
    printed = run_python(
        f"""
        import tfdist
        tfdist.setup(cpu_devices=3, backend="jax")
        import keras, tensorflow as tf
        from tests.support import regression
        model = keras.saving.load_model({str(tmp_path / "model.keras")!r})
        dataset = tf.data.Dataset.from_tensor_slices(regression(37)).batch(8)
        was_on, model.jit_compile = model.jit_compile, True
        history = tfdist.fit(model, dataset, verbose=0)
        print(was_on, history.plan.xla, history.plan.replicas, *history.history["loss"])
        """
    )
    *facts, loss = printed.split()
    assert facts == ["False", "True", "3"]
    assert float(loss) == pytest.approx(expected[0], abs=1e-5)


def test_under_jax_a_call_of_tensorflow_is_told_the_way_out():
    printed = run_python(
        """
        import keras, tensorflow as tf, tfdist
        from tests.support import mlp, regression
        def ranking(y, scores): return tf.reduce_mean(scores - tf.transpose(scores))
        def wave(x): return tf.sin(x)
        for model in mlp(loss=ranking), mlp(keras.layers.Lambda(wave, (8,))):
            try: tfdist.fit(model, *regression())
            except tfdist.TfdistError as error: print(error)
        """,
        KERAS_BACKEND="jax",
    )
    for name, message in zip(["ranking", "wave"], printed.splitlines(), strict=True):
        assert f"`{name}` calls `tf.*`" in message and 'setup(backend="tensorflow")' in message


def test_a_legacy_keras_model_is_refused():
    import tf_keras

    model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert [finding.code for finding in tfdist.check(model).findings] == ["legacy-keras"]
    with pytest.raises(tfdist.TfdistError, match="TF_USE_LEGACY_KERAS"):
        tfdist.fit(model, *regression())


def test_the_t4_notebook_runs_on_two_logical_devices(tmp_path):
    printed = run_notebook("deephit_kaggle_t4x2.ipynb", 2, tmp_path, KERAS_BACKEND="")
    assert printed.count("tfdist: mirrored on CPU:0, CPU:1 (tensorflow") >= 2


def test_the_tpu_notebook_runs_tensorflows_code_on_eight_host_devices(on_a_tpu, tmp_path):
    cells = notebook_cells("deephit_kaggle_tpu.ipynb")
    enter = f"import os; os.chdir({str(tmp_path)!r})"
    printed = on_a_tpu("\n".join([HOST_DEVICES_AS_CORES, enter, *cells]))
    assert printed.count("tfdist: tpu on TPU:0 to TPU:7 (tensorflow") >= 2
    scores = [float(part.split()[0]) for part in printed.split("Concordance:")[1:]]
    assert len(scores) == 2 and min(scores) > 0.6
