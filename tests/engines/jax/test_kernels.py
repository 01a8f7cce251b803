"""Keras picks kernels by platform. Here it is told that it has a TPU or a GPU."""

from types import SimpleNamespace

import jax
import keras
import numpy as np
import pytest
from keras import layers
from keras.ops import dot_product_attention as imported_early

import tfdist
from tests.support import assert_same_weights
from tfdist.engines.jax.kernels import exact_kernels

# Keras takes Splash for a length that 128 divides.
X = np.random.default_rng(0).normal(size=(8, 128, 4)).astype("float32")
QUIET = {"batch_size": 8, "verbose": 0, "shuffle": False}


def with_middle(middle, length=128):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((length, 4))
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(middle(inputs))))
    model.compile("sgd", "mse")
    return model


def through(attention):
    def attend(x):
        heads = keras.ops.tile(x[:, :, None], (1, 1, 1, 32))
        return attention()(heads, heads, heads)[:, :, 0, :4]

    return lambda x: layers.Lambda(attend, output_shape=(128, 4))(layers.Dense(4)(x))


def believe_in_tpu(patch):
    patch.setattr(jax, "devices", lambda *_: [SimpleNamespace(platform="tpu")])


@pytest.mark.parametrize(
    ("middle", "strategy"),
    [
        (lambda x: layers.MultiHeadAttention(1, 128)(x, x), "single"),
        (lambda x: layers.GroupQueryAttention(128, 2, 1)(x, x), "mesh"),
        (through(lambda: keras.ops.dot_product_attention), "mesh"),
    ],
    ids=["multi-head", "grouped", "the op"],
)
def test_attention_on_a_tpu_is_that_of_a_cpu(middle, strategy, monkeypatch, caplog):
    stock, ours = with_middle(middle), with_middle(middle)
    stock.fit(X, X[:, 0, :1], **QUIET)
    believe_in_tpu(monkeypatch)
    tfdist.fit(ours, X, X[:, 0, :1], strategy=strategy, **QUIET)
    assert_same_weights(ours, stock)
    assert "Splash" not in caplog.text and keras.ops.dot_product_attention is imported_early


def test_a_call_of_splash_that_cannot_be_replaced_is_refused(monkeypatch):
    model = with_middle(through(lambda: imported_early))
    believe_in_tpu(monkeypatch)
    with pytest.raises(tfdist.TfdistError, match="flash_attention=False"):
        tfdist.fit(model, X, X[:, 0, :1], **QUIET)


def test_a_cap_on_the_logits_is_kept_without_splash(monkeypatch):
    heads = X[:2, :6, None] * 3
    weights = jax.nn.softmax(2 * np.tanh(np.einsum("btnh,bsnh->bnts", heads, heads) / 2 / 2))
    believe_in_tpu(monkeypatch)
    with exact_kernels(keras.Sequential(), is_split=False):
        found = keras.ops.dot_product_attention(heads, heads, heads, attn_logits_soft_cap=2)
    np.testing.assert_allclose(found, np.einsum("bnts,bsnh->btnh", weights, heads), atol=1e-4)


def test_an_lstm_on_several_gpus_does_without_the_kernel_that_cannot_be_split(monkeypatch):
    stock, ours = (with_middle(lambda x: layers.LSTM(3)(x), 5) for _ in range(2))
    stock.fit(X[:, :5], X[:, 0, :1], **QUIET)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # a CPU cannot run cuDNN's kernel
    tfdist.fit(ours, X[:, :5], X[:, 0, :1], strategy="mesh", **QUIET)
    assert_same_weights(ours, stock)
    assert ours.layers[1].use_cudnn == "auto"
