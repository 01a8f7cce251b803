"""Cutting a model into stages, beyond what the parity suite's small models need."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfdist
from benchmarks.buffers import state_by_device
from tests.engines.tf.programs import all_ops, traced_programs
from tests.parity.oracle import Case, Engine, assert_parity
from tests.support import assert_same_weights, mlp, regression
from tfdist.engines.tf import retrying, steps

X, Y = regression(16)
TOKENS = np.random.default_rng(0).integers(0, 20, (16, 5))


class Tied(layers.Layer):
    def __init__(self, embedding):
        super().__init__(name="tied")
        self.embedding = embedding

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.embedding.embeddings))


def tangled(**compile_arguments):
    """A skip over every stage, an early output, a recurrent layer, and weights tied in two ways."""
    tokens = keras.Input((5,), dtype="int32")
    embedding, twice = layers.Embedding(20, 8), layers.Dense(8, "tanh")
    embedded = embedding(tokens)
    hidden = twice(embedded)
    early = layers.Dense(1, name="early")(hidden[:, 0])
    hidden = layers.GRU(8, return_sequences=True)(hidden)
    hidden = layers.MultiHeadAttention(2, 4, use_bias=False)(hidden, hidden, use_causal_mask=True)
    model = keras.Model(tokens, [early, Tied(embedding)(twice(hidden + embedded))])
    losses = ["mse", keras.losses.SparseCategoricalCrossentropy(from_logits=True)]
    model.compile(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5), losses, **compile_arguments)
    return model


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize("xla", [False, True])
def test_skips_outputs_and_tied_weights_cross_the_stages(xla):
    built = []
    data, arguments = (TOKENS, [Y, TOKENS]), {"epochs": 2}
    case = Case(
        lambda: built.append(tangled(jit_compile=xla)) or built[-1],
        data,
        arguments,
        stock=Case(tangled, data, arguments),
    )
    assert_parity(case, Engine("pipeline", 3))
    assert len(state_by_device(built[-1])) == 3


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def own_step():
    model = OwnStep([keras.Input((5,)), layers.Dense(8), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def one_layer():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (one_layer, "fewer than two layers"),
        (lambda: mlp(run_eagerly=True), "runs eagerly"),
    ],
)
def test_a_model_that_cannot_be_cut_is_told_why(build, cause):
    model = build()
    with pytest.raises(tfdist.TfdistError, match=f'cannot cut .*{cause}.*"sharded"'):
        tfdist.fit(model, X, Y, verbose=0, strategy="pipeline")
    assert len(state_by_device(model)) == 1


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
def test_a_model_with_its_own_step_is_split():
    ours, stock = own_step(), own_step()
    stock.set_weights(ours.get_weights())
    plan = tfdist.fit(ours, X, Y, verbose=0, shuffle=False, strategy="pipeline").plan
    stock.fit(X, Y, verbose=0, shuffle=False)
    assert_same_weights(ours, stock)
    assert len(state_by_device(ours)) > 1 and plan.split_share == 1


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
def test_rows_that_belong_together_pass_through_the_stages_in_micro_batches():
    def build():
        return mlp(layers.Lambda(lambda x: x - ops.mean(x, axis=0), output_shape=(8,)))

    assert_parity(Case(build, (X, Y)), Engine("pipeline", 3))


def test_each_product_runs_where_its_weight_lies(monkeypatch):
    model, programs = (
        mlp(*(layers.Dense(8, "tanh") for _ in range(5))),
        traced_programs(monkeypatch),
    )
    tfdist.fit(model, X, Y, verbose=0, strategy="pipeline")
    products = Counter(op.device[-5:] for op in all_ops(programs[0].graph) if op.type == "MatMul")
    kernels = Counter(layer.kernel.value.device[-5:] for layer in model.layers)
    # One forwards and two backwards, but that the inputs need no gradient.
    assert products + Counter(["CPU:0"]) == kernels + kernels + kernels and len(kernels) == 3


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
def test_an_optimizer_that_updates_every_device_in_one_cond_leaves_xla_on():
    def build():
        optimizer = keras.optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2)
        return mlp(layers.Dense(8), optimizer=optimizer, jit_compile=True)

    assert assert_parity(Case(build, (X, Y), {"epochs": 2}), Engine("sharded", 3)).xla


@pytest.mark.parametrize("harmed", [False, True])
def test_a_large_model_goes_on_without_xla_only_if_no_stage_has_changed_it(monkeypatch, harmed):
    def refuse_once(*arguments):
        monkeypatch.setattr(steps, "call_program", call_program)
        ours.weights[0].assign(ours.weights[0] + 1e-3 * harmed)
        raise tf.errors.InvalidArgumentError(None, None, "no kernel")

    ours, call_program = mlp(jit_compile=True), steps.call_program
    monkeypatch.setattr(retrying, "_COPIED_BYTES", 0)
    monkeypatch.setattr(steps, "call_program", refuse_once)
    stops = pytest.raises(tfdist.TfdistError, match="Reload the model")
    with stops if harmed else pytest.warns(tfdist.TfdistWarning, match="XLA cannot compile"):
        tfdist.fit(ours, X, Y, verbose=0, strategy="mirrored")
