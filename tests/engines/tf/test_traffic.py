"""What replicas send one another in a step, counted on the edges of the traced program."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.engines.tf.programs import all_ops, traced_programs
from tests.parity import guides
from tests.support import assert_same_weights, mirrored, mlp, quick_mlp, regression
from tfdist.engines.tf.replicas.copies import Copies

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(0, 200, (24, 33))


def crossings(program):
    """Each tensor that one device computes and another reads, with the device that reads it."""
    return {
        (tensor.ref(), op.device)
        for op in all_ops(program.graph)
        for tensor in op.inputs
        if tensor.device and op.device and tensor.device != op.device
    }


def bytes_sent(program):
    sent = Counter()
    for tensor, _ in crossings(program):
        tensor = tensor.deref()
        sent[tensor.device] += tensor.shape.num_elements() * tensor.dtype.size
    return list(sent.values())


def language_model(tied):
    tokens, embedding = keras.Input((32,), dtype="int32"), layers.Embedding(200, 64)
    hidden = guides.transformer_block(embedding(tokens), causal=True, dropout=0.1)
    unembed = layers.Lambda(lambda x: x @ keras.ops.transpose(embedding.embeddings), (32, 200))
    model = keras.Model(tokens, (unembed if tied else layers.Dense(200))(hidden))
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy()]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    model.compile("adam" if tied else "sgd", loss, metrics=metrics)
    return model


def classifier():
    metrics = ["AUC", "Precision", "binary_accuracy", "mae", keras.metrics.BinaryIoU()]
    wide = [layers.Dense(128), layers.Dense(128)]
    model = keras.Sequential([keras.Input((33,)), *wide, layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=metrics)
    return model


@pytest.mark.parametrize(
    ("build", "data", "devices"),
    [
        (lambda: language_model(tied=True), (TOKENS[:, :-1], TOKENS[:, 1:]), 2),
        (lambda: language_model(tied=True), (TOKENS[:, :-1], TOKENS[:, 1:]), 3),
        (classifier, (TOKENS / 200, TOKENS[:, :1] % 2), 2),
    ],
    ids=["logits", "logits on three devices", "metrics"],
)
def test_each_replica_sends_little_more_than_the_gradients(monkeypatch, build, data, devices):
    model, programs = build(), traced_programs(monkeypatch)
    plan = tfdist.fit(model, *data, batch_size=24, verbose=0, strategy=mirrored(devices)).plan
    sent = bytes_sent(programs[0])
    # The least that any sum over the devices can send: once the bytes on two, and twice on many.
    needed = 4 * model.count_params() * 2 * (devices - 1) / devices
    assert len(sent) == devices and not plan.unproven
    assert needed <= min(sent) + 8 and max(sent) <= 1.1 * needed


def test_a_sparse_gradient_travels_as_the_rows_that_it_touches(monkeypatch):
    stack = [keras.Input((33,), dtype="int32"), layers.Embedding(50_000, 16), layers.Dense(1)]
    model, programs = keras.Sequential(stack), traced_programs(monkeypatch)
    model.compile("adam", "mse")
    tfdist.fit(model, TOKENS, TOKENS / 200, batch_size=24, verbose=0, strategy=mirrored(2))
    own_values_and_ids = TOKENS.size // 2 * (16 + 1) * 4
    assert max(bytes_sent(programs[0])) <= 1.1 * own_values_and_ids


@pytest.mark.parametrize("jit_compile", [False, True])
def test_batch_normalization_takes_one_exchange_a_layer_each_way(monkeypatch, jit_compile):
    middle = [layers.BatchNormalization(), layers.Dense(8, "relu"), layers.BatchNormalization()]
    model, programs = mlp(*middle, jit_compile=jit_compile), traced_programs(monkeypatch)
    plan = tfdist.fit(model, *regression(16), batch_size=16, verbose=0, strategy=mirrored(2)).plan
    exchanges = 2 * 2 + 1  # and one for the gradients
    assert len(crossings(programs[0])) == 2 * exchanges and plan.xla == jit_compile
    compiled = [op for op in all_ops(programs[0].graph) if op.node_def.attr["_XlaMustCompile"].b]
    assert len(compiled) == 2 * (exchanges + 1) * jit_compile


def test_a_batch_callback_costs_only_the_large_variables_that_it_changes(monkeypatch):
    def train(fit, score):
        keras.utils.set_random_seed(0)
        model = quick_mlp(*(layers.Dense(128, "tanh") for _ in range(3)))
        first, second = (layer.kernel for layer in model.layers[2:4])

        def on_batch(batch, logs):
            if batch == 1:
                first.assign(0.5 * first)
            if batch == 3:  # another step leaves other values in the replicas' copies
                second.assign(-second)
                score(model, *regression(8), verbose=0)
                second.assign(-second)

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=on_batch)
        fit(model, *regression(48), batch_size=8, shuffle=False, verbose=0, callbacks=[callback])
        return model

    def send(self, variables, send=Copies._send):
        variables = list(variables)
        eagerly.extend(each.shape for each in variables if tf.executing_eagerly())
        send(self, variables)

    eagerly = []
    monkeypatch.setattr(Copies, "_send", send)
    assert_same_weights(
        train(tfdist.fit, tfdist.evaluate), train(keras.Model.fit, keras.Model.evaluate)
    )
    assert eagerly == [(128, 128)]


def test_an_optimizers_own_products_are_not_taken_for_rows(monkeypatch):
    model = mlp(layers.Dense(8), optimizer=keras.optimizers.Muon(0.01))
    programs = traced_programs(monkeypatch)
    tfdist.fit(model, *regression(8), batch_size=8, verbose=0, strategy=mirrored(2))
    assert len(crossings(programs[0])) == 2
