"""Each rule of the proof, against the same function run whole."""

import itertools

import keras
import numpy as np
import pytest

if keras.backend.backend() != "tensorflow":
    pytest.skip("These rules are for TensorFlow's graphs.", allow_module_level=True)

import tensorflow as tf

from tests.model.rows.cases import CASES
from tests.model.rows.harness import Split, Traced, cut_types, unproven_types
from tfdist.model.rows.fusions import micro_batch_sum
from tfdist.model.rows.layouts import SUM, Partial, Rows
from tfdist.model.rows.rules import RULES

# Each leaves a remainder, so that some rows are in two windows.
UNEVEN = [Split(7, 2)] * 4 + [Split(7, 2, any_rows=True)]
OTHERS = [
    Split(6, 3),
    Split(7, 3),
    Split(2, 3),
    Split(2, 3, any_rows=True),
    Split(7, 1, micro_batches=3),
    Split(9, 2, any_rows=True, micro_batches=2),
]


def traced(case, letter):
    """To save time, a gradient is taken only where its ops have no case of their own."""
    backward = len(case.types) > 1 or case.types[0] in ("Mul", "Mean", "Moments", "While", "If")
    return Traced(case.function, case.shapes, letter, case.gradient and backward)


def along(axes_of):
    pairs = [(case, letter) for case in CASES for letter in axes_of(case)]
    return [
        pytest.param(case, letter, split, id=f"{case.name}-{letter}")
        for (case, letter), split in zip(pairs, itertools.cycle(UNEVEN))
    ]


@pytest.fixture(autouse=True, scope="module")
def _without_grappler():
    """Optimizing these graphs takes longer than all the rest."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.mark.parametrize(("case", "letter", "split"), along(lambda case: case.cut))
def test_an_op_is_cut_along_an_axis_that_it_keeps_apart(case, letter, split):
    proof = traced(case, letter).assert_same(split)
    assert set(case.types) <= cut_types(proof)


@pytest.mark.parametrize(("case", "letter", "split"), along(lambda case: case.mixed))
def test_an_op_is_named_where_it_mixes_the_rows(case, letter, split):
    function = traced(case, letter)
    # With nothing cut, only a loop or a branch is built in a way that other cases do not reach.
    has_bodies = any(op.bodies for op in function.graph.ops)
    proof = function.assert_same(split) if has_bodies else function.prove(split)
    assert case.types[0] in unproven_types(proof)


@pytest.mark.parametrize("split", OTHERS, ids=str)
def test_the_result_is_the_same_however_the_rows_divide(split):
    def function(x, w):
        doubled = tf.reshape(tf.transpose(tf.concat([x @ w, x], 0)), [-1])
        noise = tf.random.stateless_uniform(tf.shape(x), [1, 2])
        moments = tf.nn.moments(x * noise, [0])
        return doubled, tf.reduce_mean(doubled), moments, tf.reduce_max(x), tf.squeeze(x[:, :1])

    assert not Traced(function, "a3 33", "a").assert_same(split).unproven


def test_a_mean_and_a_variance_cost_one_exchange():
    proof = Traced(lambda x: tf.nn.moments(x, [0]), "ab", "a", False).prove(Split(7, 2))
    made = [layout for choice in proof.choices.values() for layout in choice.made if layout]
    assert made == [Partial("Moments")]


@pytest.mark.parametrize("any_rows", [False, True])
def test_a_micro_batch_sum_counts_each_row_in_one_micro_batch(any_rows):
    function, split = Traced(micro_batch_sum, "ab", "a", False), Split(7, 1, any_rows, 3)
    (x,) = function.arrays(7)
    (found,) = function.run(function.prove(split), split, [x])
    parts = np.split(x.numpy(), [3, 6])
    expected = np.concatenate([np.broadcast_to(part.sum(0), part.shape) for part in parts])
    np.testing.assert_allclose(found, expected, atol=1e-6)


def recurrent_on_a_gpu(mode, time_major):
    def function(x, state, weights, lengths):
        return tf.raw_ops.CudnnRNNV3(
            input=x,
            input_h=state,
            input_c=state if mode == "lstm" else 0.0,
            params=weights,
            sequence_lengths=tf.cast(lengths, tf.int32),
            rnn_mode=mode,
            time_major=time_major,
        )[:2]

    return function, "ba2 1a4 9 a" if time_major else "ab2 a14 9 a"


@pytest.mark.parametrize("time_major", [True, False])
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_cudnn_is_cut_between_sequences_and_not_in_time(mode, time_major):
    function, shapes = recurrent_on_a_gpu(mode, time_major)
    proof = Traced(function, shapes, "a").prove(Split(7, 2))
    made = {op.type: choice.made for op, choice in proof.choices.items()}
    rows = Rows(int(time_major), proof.facts[proof.graph.inputs[0]].layout.count)
    assert made["CudnnRNNV3"][:2] == [rows, rows]
    assert made["CudnnRNNBackpropV3"] == [rows, rows, rows, SUM]
    assert not proof.unproven
    assert "CudnnRNNV3" in unproven_types(Traced(function, shapes, "b").prove(Split(7, 2)))


def test_an_embedding_is_cut_along_its_ids():
    table = tf.Variable(tf.ones([3, 2]))
    function = Traced(lambda x: tf.gather(table, tf.cast(x, tf.int32)), "ab", "b", False)
    proof = function.prove(Split(7, 2))
    assert "ResourceGather" in cut_types(proof)
    assert proof.made(proof.graph.outputs[0]).axis == 1


def test_every_rule_has_a_case():
    named = {kind for case in CASES for kind in case.types}
    named |= {"CudnnRNNV3", "CudnnRNNBackpropV3", "ResourceGather"}
    # These rules give only a shape, without which the product that reads the op is not cut.
    for case in CASES:
        if case.name.startswith(("Mul_draws", "Mul_the_row")):
            named.update(op.type for op in traced(case, "a").graph.ops)
    assert set(RULES) - named == set()
