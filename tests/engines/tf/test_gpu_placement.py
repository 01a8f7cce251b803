"""Where a GPU would run each op of a program, by TensorFlow's own list of kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.engines.tf.programs import all_ops
from tests.parity import models
from tests.parity.guides import GUIDES
from tests.parity.oracle import Case
from tests.support import assert_same_weights, mirrored, regression
from tfdist.data.batch import Batch
from tfdist.engines.tf import steps
from tfdist.engines.tf.engine import TensorFlowEngine
from tfdist.engines.tf.gpu_kernels import gpu_kernel
from tfdist.hardware.description import Hardware

# More than any shape or list of sizes holds.
LARGE = 64


class Traced(BaseException):
    pass


def first_program(patch, case, **arguments):
    def stop(*given, compile_program=steps.compile_program):
        raise Traced(compile_program(*given))

    patch.setattr(steps, "compile_program", stop)
    with pytest.raises(Traced) as traced:
        tfdist.fit(case.build(), *case.data, batch_size=8, verbose=0, **arguments)
    return traced.value.args[0]


def by_argument(op):
    for arguments, tensors in [
        (op.op_def.input_arg, op.inputs),
        (op.op_def.output_arg, op.outputs),
    ]:
        rest = list(tensors)
        for argument in arguments:
            count = op.get_attr(argument.number_attr) if argument.number_attr else 1
            count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
            yield from ((argument.name, rest.pop(0)) for _ in range(count))


def on_the_host(program):
    """The ops with no GPU kernel, and those that keep a large tensor in the host's memory.

    Integer ids come from the host in any case, as under stock Keras, and so do masks of them.
    """
    found = set()
    for op in all_ops(program.graph):
        attributes = op.node_def.attr.items()
        kernel = gpu_kernel(op.type, {k: tf.as_dtype(v.type) for k, v in attributes if v.type})
        if kernel is None:
            found.add((op.type, op.inputs[0].dtype.name if op.inputs else None))
            continue
        for name, tensor in by_argument(op):
            size = tensor.shape.num_elements()
            is_large = tensor.dtype.is_floating and (size is None or size > LARGE)
            if is_large and name in kernel.host_memory_arg:
                found.add((op.type, tensor.dtype.name))
    return found


HALF = Case(lambda: models.with_policy("mixed_float16", "sgd"), regression(24))


@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        (GUIDES["ResNet"], {"strategy": "mirrored"}),
        (GUIDES["BiLSTM"], {"strategy": "pipeline"}),
        (GUIDES["DeepHit"], {"strategy": "mirrored", "micro_batch_size": 2}),
        (HALF, {"strategy": "mirrored"}),
    ],
    ids=["ResNet", "BiLSTM in a pipeline", "DeepHit in micro-batches", "mixed_float16"],
)
def test_every_op_has_a_gpu_kernel_and_no_large_tensor_visits_the_host(
    case, arguments, monkeypatch
):
    assert on_the_host(first_program(monkeypatch, case, **arguments)) == set()


def test_the_check_finds_an_op_that_a_gpu_cannot_run():
    gather = tf.function(lambda table: tf.gather(table, [0]))
    assert on_the_host(gather.get_concrete_function(tf.TensorSpec([9], "uint8"))) == {
        ("GatherV2", "uint8")
    }


@pytest.mark.parametrize(
    ("dtype", "resides"),
    [("float32", True), ("float16", True), ("int64", True), ("bool", True)]
    + [(name, False) for name in ("uint8", "int8", "int16", "uint16", "int32")],
)
def test_a_table_stays_on_a_gpu_only_if_that_can_take_rows_from_it(dtype, resides):
    engine = TensorFlowEngine(keras.Sequential(), Hardware("tensorflow", ("GPU:0",)), "auto", None)
    images = np.zeros((2, 3), dtype)
    assert engine.can_hold(Batch(images)) == resides
    if not resides:
        assert engine.place(engine._offered, images).device.endswith("CPU:0")


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize("recurrent", [layers.SimpleRNN, lambda units: layers.LSTM(units, "relu")])
@pytest.mark.beyond_core
def test_an_rnn_that_cudnn_cannot_run_is_split_with_jit_compile_on(recurrent):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((5, 1)), recurrent(3), layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=True)
        return model

    (x, y), stock, ours = regression(16), build(), build()
    arguments = {"x": x[..., None], "y": y, "batch_size": 8, "shuffle": False, "verbose": 0}
    stock.fit(**arguments)
    plan = tfdist.fit(ours, strategy=mirrored(2), **arguments).plan
    assert plan.xla and plan.split_share > 0.9
    assert_same_weights(ours, stock)
