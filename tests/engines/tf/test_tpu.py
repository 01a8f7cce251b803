"""The TPU engine with no TPU: the real TPUStrategy is traced, and its step is rehearsed."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context
from tensorflow.python.tpu import tpu_strategy_util

import tfdist
from tests import rehearsal
from tests.engines.tf.test_strategies import OwnStep
from tests.parity import models
from tests.parity.oracle import Engine, assert_parity
from tests.parity.test_same_model import CASES
from tests.support import (
    FEATURES,
    assert_same_logs,
    assert_same_weights,
    mlp,
    regression,
    two_output_model,
    two_targets,
)
from tfdist.engines.tf import steps, tpu_system

X, Y = regression(37)
QUIET = {"batch_size": 16, "shuffle": False, "verbose": 0}


class StandInResolver:
    def __init__(self, tpu):
        assert tpu == "local"

    def get_tpu_system_metadata(self):
        names = [f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(8)]
        devices = [SimpleNamespace(name=name) for name in names]
        return SimpleNamespace(num_cores=8, num_hosts=1, num_of_cores_per_host=8, devices=devices)


@pytest.fixture
def traced(monkeypatch):
    """Eight cores under the real TPUStrategy. Gives the programs, and the steps each call ran."""
    record = SimpleNamespace(initialised=0, programs=[], steps=[])

    def initialise(resolver):
        record.initialised += 1

    def instead_of_running(program, block, start, stop, halt_on_nan):
        record.programs += [program] * (program not in record.programs)
        record.steps.append(stop - start)
        outputs = program.structured_outputs
        outputs = outputs if block.order is None else outputs[1]
        return stop, tf.nest.map_structure(lambda t: np.zeros(t.shape, "float32"), outputs)

    rehearsal.show_tpu_to_tensorflow(monkeypatch, 8)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", StandInResolver)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", initialise)
    monkeypatch.setattr(tpu_system, "_run_xla", lambda strategy: None)
    monkeypatch.setattr(steps, "call_program", instead_of_running)
    tpu_system.local_strategy.cache_clear()
    yield record
    tpu_system.local_strategy.cache_clear()


def nodes_of(program):
    graph = program.graph.as_graph_def(add_shapes=True)
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def with_everything():
    optimizer = keras.optimizers.AdamW(0.01, global_clipnorm=0.3, use_ema=True)
    return mlp(layers.BatchNormalization(), layers.Dropout(0.1), optimizer=optimizer)


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize("scoped", [False, True])
def test_the_real_strategy_traces_a_static_step_on_replicated_variables(traced, scoped):
    with (tpu_system.local_strategy() if scoped else tf.distribute.get_strategy()).scope():
        model = with_everything()
    plan = tfdist.fit(model, X, Y, validation_data=(X[:3], Y[:3]), **QUIET).plan
    assert (plan.strategy, plan.replicas, plan.xla) == ("tpu", 8, True)
    assert len(traced.programs) == 3  # the loop, the last batch, and validation
    assert "TanhGrad" in {node.op for node in nodes_of(traced.programs[0])}
    assert sum(node.op == "Sqrt" for node in nodes_of(traced.programs[0])) > 6  # Adam's updates

    for program in traced.programs:
        nodes = nodes_of(program)
        (metadata,) = [node for node in nodes if node.op == "TPUReplicateMetadata"]
        assert metadata.attr["num_replicas"].i == 8 and not metadata.attr["padding_map"].list.s
        inputs = [node for node in nodes if node.op == "TPUReplicatedInput"]
        shapes = [shape for node in inputs for shape in node.attr["_output_shapes"].list.shape]
        assert shapes and all(tf.TensorShape(shape).is_fully_defined() for shape in shapes)
        sums = {node.attr["T"].type for node in nodes if node.op == "CrossReplicaSum"}
        assert tf.float32 in sums and sums <= {tf.float32, tf.int32}
        # Each resource that the core's function takes is a replicated one, never the host's.
        (call,) = [n for n in nodes if "PartitionedCall" in n.op and "_tpu_replicate" in n.attr]
        resources = list(call.attr["Tin"].list.type).count(tf.resource.as_datatype_enum)
        assert resources == sum(node.attr["T"].type == tf.resource for node in inputs) > 5


def test_a_core_is_sent_only_its_own_rows_of_x(traced):
    tfdist.predict(mlp(), X[:16], batch_size=16, verbose=0)
    inputs = [node for node in nodes_of(traced.programs[0]) if node.op == "TPUReplicatedInput"]
    floats = [node for node in inputs if node.attr["T"].type == tf.float32]
    assert [tf.TensorShape(n.attr["_output_shapes"].list.shape[0]) for n in floats] == [[2, 5]]


def test_a_cell_can_run_again_with_many_steps_a_call_and_one_initialisation(traced):
    for _ in range(2):
        tfdist.fit(two_output_model(), *two_targets(1600), epochs=2, **QUIET)
    assert traced.initialised == 1
    assert max(traced.steps) == 100


def test_a_tpu_that_the_user_initialised_is_not_wiped(traced, monkeypatch):
    monkeypatch.setattr(tpu_strategy_util, "get_initialized_tpu_systems", lambda: {"local": None})
    tpu_system.local_strategy()
    assert traced.initialised == 0


def test_a_tpu_on_which_xla_does_not_run_is_a_finding(traced, monkeypatch):
    monkeypatch.undo()
    rehearsal.show_tpu_to_tensorflow(monkeypatch, 8)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", StandInResolver)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", lambda resolver: None)
    assert [finding.code for finding in tfdist.check(mlp(), X, Y).findings] == ["tpu-not-linked"]


def named(function, **arguments):
    return layers.Lambda(function, output_shape=(8,), name="culprit", **arguments)


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)


def ragged():
    pool = layers.Lambda(lambda x: tf.reduce_mean(x, 1, True), output_shape=(1,), name="culprit")
    stack = [keras.Input((None,), ragged=True), pool, layers.Dense(1)]
    return models.compiled(keras.Sequential(stack), "sgd", "mse")


def selecting():
    positive = named(lambda x: tf.boolean_mask(x, x[:, 0] > 0))
    return mlp(positive, loss=lambda _, outputs: tf.reduce_sum(outputs))


def any_length():
    rows = tf.data.Dataset.from_tensor_slices((np.ones((8, 6), "int32"),) * 2)
    return rows.map(lambda x, y: (x[: x[0] + 2], y[: x[0] + 2])).padded_batch(8)


COLOURS = {"colour": np.full((37, 1), "red"), "size": X[:, :1]}
UNFIT = {
    "error text-tensor": (models.string_lookup, lambda: (COLOURS, Y), "(StringLookup)"),
    "error ragged-tensor": (ragged, lambda: (tf.RaggedTensor.from_tensor(X), Y), '"culprit"'),
    "error tpu-uncompilable-op": (
        lambda: mlp(named(in_python)),
        lambda: (X, Y),
        'Layer "culprit" (Lambda) uses PyFunc',
    ),
    "error tpu-dynamic-shape": (selecting, lambda: (X, Y), '"culprit"'),
    "error tpu-eager": (lambda: mlp(run_eagerly=True), lambda: (X, Y), "runs eagerly"),
    "warning tpu-float16": (
        lambda: mlp(named(tf.identity, dtype="mixed_float16")),
        lambda: (X, Y),
        '"culprit"',
    ),
    "warning varying-shapes": (models.tagger, lambda: (any_length(),), "x may change"),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_what_does_not_suit_a_tpu_is_found_and_its_layer_named(traced, kind):
    build, data, named_in_message = UNFIT[kind]
    (finding,) = tfdist.check(build(), *data()).findings
    assert f"{finding.severity} {finding.code}" == kind
    assert named_in_message in finding.message


def test_an_op_inside_a_loop_is_traced_to_its_layer_and_stops_fit(traced):
    model = mlp(named(lambda x: tf.map_fn(in_python, x)))
    assert '"culprit"' in tfdist.check(model).findings[0].message
    with pytest.raises(tfdist.TfdistError, match=r"XLA cannot compile.*tpu-uncompilable-op"):
        tfdist.fit(model, X, Y, **QUIET)
    assert not traced.programs


def test_common_layers_suit_a_tpu(traced):
    def middle():
        return [layers.LSTM(4, return_sequences=True), layers.Conv1D(4, 1), layers.Dropout(0.1)]

    tokens = np.ones((8, 6), "int32")
    assert tfdist.check(models.tagger(middle=middle), tokens, tokens).findings == ()
    assert tfdist.check(models.deephit(), X, np.ones((37, 2))).findings == ()


def assert_ran_under_xla(graphs, programs):
    ops = [{node.op for node in graph.node} for graph in graphs]
    steps = [each for each in ops if "_XlaRun" in each]
    assert len(steps) == programs
    assert not set.union(*steps) & {"MatMul", "_MklMatMul", "_FusedMatMul", "TanhGrad"}


def own_step():
    keras.utils.set_random_seed(0)
    return models.compiled(OwnStep([keras.Input((FEATURES,)), layers.Dense(1)]), "adam")


def batch_norm():
    return mlp(layers.BatchNormalization(), metrics=["mae", keras.metrics.RootMeanSquaredError()])


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize(
    ("build", "scoped"),
    [
        (batch_norm, False),
        (batch_norm, True),
        (own_step, False),
        (lambda: mlp(models.Penalty()), False),
    ],
)
def test_the_rehearsed_step_runs_under_xla_and_trains_the_same(monkeypatch, build, scoped):
    rehearsal.tensorflow_tpu(monkeypatch, 3)
    stock = build()
    with (tpu_system.local_strategy() if scoped else tf.distribute.get_strategy()).scope():
        ours = build()
    expected = stock.fit(X, Y, epochs=2, **QUIET)
    with context.collect_graphs(optimized=True) as graphs:
        found = tfdist.fit(ours, X, Y, epochs=2, **QUIET)

    assert_ran_under_xla(graphs, programs=2)
    assert found.plan.strategy == "tpu" and found.plan.split_share > 0.9
    assert_same_logs(found.history, expected.history)
    assert_same_weights(ours, stock)


def test_the_rehearsed_micro_batches_run_under_xla(monkeypatch):
    rehearsal.tensorflow_tpu(monkeypatch, 3)
    with context.collect_graphs(optimized=True) as graphs:
        tfdist.fit(mlp(), X[:16], Y[:16], micro_batch_size=2, **QUIET)
    assert_ran_under_xla(graphs, programs=1)


@pytest.mark.parametrize("name", ["uneven last batch", "masks through a recurrent layer"])
def test_a_step_in_micro_batches_compiles_as_one_program(monkeypatch, name):
    """The rehearsal compiles stretches, and a TPU all of it, loops too. One core needs no sum."""
    compile_whole = tpu_system.compile_for_core
    strategy = rehearsal.tensorflow_tpu(monkeypatch, 1)
    monkeypatch.setattr(tpu_system, "compile_for_core", compile_whole)
    monkeypatch.setattr(tpu_system, "all_sum", lambda value, cores: value)
    assert_parity(CASES[name], Engine(strategy, 1, micro_batch_size=2))
