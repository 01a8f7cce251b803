"""On the real `tensorflow-tpu` wheel, which does not link XLA for the CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.engines.tf.test_tpu import traced  # noqa: F401
from tests.support import (
    assert_same_logs,
    assert_same_weights,
    mlp,
    run_python,
    two_output_model,
    two_targets,
)

FOUNDING_ERROR = (
    "could not find registered transfer manager for platform Host -- check target linkage"
)
X, TARGETS = two_targets(37)
Y = TARGETS["time-output"]
QUIET = {"batch_size": 8, "verbose": 0}


@pytest.mark.parametrize("strategy", ["single", "mirrored"])
@pytest.mark.parametrize("after_failure", [False, True])
def test_tfdist_succeeds_where_keras_raises_the_founding_error(strategy, after_failure):
    with pytest.raises(tf.errors.NotFoundError, match=FOUNDING_ERROR):
        (failed := two_output_model(jit_compile=True)).fit(X, TARGETS, **QUIET)
    ours = failed if after_failure else two_output_model(jit_compile=True)
    stock = two_output_model(jit_compile=False)

    expected = stock.fit(X, TARGETS, epochs=2, shuffle=False, **QUIET)
    with pytest.warns(tfdist.TfdistWarning, match="without XLA, and turns jit_compile off"):
        found = tfdist.fit(ours, X, TARGETS, epochs=2, shuffle=False, strategy=strategy, **QUIET)
    assert not found.plan.xla and "does not link XLA" in found.plan.reason
    assert_same_logs(found.history, expected.history)

    for model in (ours, stock):  # Keras's own methods work from now on
        model.fit(X, TARGETS, shuffle=False, **QUIET)
    assert_same_weights(ours, stock)


@pytest.mark.filterwarnings("ignore:The model has jit_compile on")
@pytest.mark.parametrize(("method", "data"), [("evaluate", (X, TARGETS)), ("predict", (X,))])
def test_evaluate_and_predict_succeed_on_a_loaded_model_after_keras_failed(tmp_path, method, data):
    two_output_model(jit_compile=True).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(tf.errors.NotFoundError, match=FOUNDING_ERROR):
        getattr(model, method)(*data, **QUIET)
    expected = getattr(two_output_model(jit_compile=False), method)(*data, **QUIET)
    np.testing.assert_allclose(getattr(tfdist, method)(model, *data, **QUIET), expected, atol=1e-5)


def test_check_reports_the_linkage_and_repairs_nothing():
    model = mlp(jit_compile=True)
    report = tfdist.check(model, X, Y)
    assert [finding.code for finding in report.findings] == ["xla-not-linked", "jit-compile-off"]
    assert report.ok and model.jit_compile


def grouped(**arguments):
    convolution = layers.Conv1D(4, 2, groups=2, name="culprit")
    return mlp(layers.Reshape((2, 4)), convolution, layers.Flatten(), **arguments)


def with_float16_mean():
    pool = layers.GlobalAveragePooling1D(dtype="mixed_float16", name="culprit")
    return mlp(layers.Reshape((2, 4)), pool)


def with_slice_update():
    def update(x):
        return keras.ops.stop_gradient(keras.ops.slice_update(x, [0, 0], keras.ops.zeros((1, 1))))

    return mlp(layers.Lambda(update, output_shape=(8,), name="culprit"))


@pytest.mark.filterwarnings("ignore:The .* step runs on one device")
@pytest.mark.parametrize(
    "build", [grouped, with_float16_mean, with_slice_update, lambda: grouped(run_eagerly=True)]
)
def test_a_layer_that_forces_xla_is_named(build):
    with pytest.raises(tf.errors.NotFoundError, match=FOUNDING_ERROR):
        build().predict(X, **QUIET)
    model = build()
    with pytest.raises(tfdist.TfdistError, match=r'Layer "culprit".*layer-needs-xla') as raised:
        tfdist.fit(model, X, Y, **QUIET)
    assert "transfer manager" not in str(raised.value)
    assert model.optimizer.iterations.numpy() == 0


def test_with_a_tpu_the_model_goes_there_and_every_op_has_a_tpu_kernel(traced):  # noqa: F811
    from tensorflow.python.framework import kernels

    model = grouped(jit_compile=True, optimizer="adam")
    with pytest.warns(tfdist.TfdistWarning, match="runs it on the TPU"):
        assert tfdist.fit(model, X, Y, batch_size=16, verbose=0).plan.strategy == "tpu"
    stack = [layers.BatchNormalization(), layers.Dropout(0.1)]
    tfdist.fit(mlp(*stack, metrics=["mae"]), X, Y, batch_size=16, verbose=0)

    on_core = [
        function
        for program in traced.programs
        for function in program.graph.as_graph_def().library.function
        if any(node.op == "CrossReplicaSum" for node in function.node_def)
    ]
    assert len(on_core) == 4
    for op in {node.op for function in on_core for node in function.node_def}:
        devices = {
            kernel.device_type for kernel in kernels.get_registered_kernels_for_op(op).kernel
        }
        assert "XLA_TPU_JIT" in devices, op


def test_the_probe_is_not_fooled_by_eager_functions_and_leaves_the_process_usable():
    printed = run_python(
        """
        import tensorflow as tf, tfdist
        tf.config.run_functions_eagerly(True)
        print([finding.code for finding in tfdist.check().findings], int(tf.constant(1) + 1))
        """
    )
    assert printed == "['xla-not-linked'] 2\n"
