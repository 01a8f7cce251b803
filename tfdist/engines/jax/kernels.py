"""Keeping Keras from the kernels that it picks by platform, where those are wrong or do not split.

| Platform | Kernel | Trouble |
|---|---|---|
| TPU | Splash attention | It is causal when given no mask, and XLA cannot partition it. |
| GPU | cuDNN's LSTM | XLA cannot partition it, so each device would run the whole batch. |

cuDNN's attention has a rule for partitioning, and Keras's other choices only widen a dtype.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tfdist.engines.jax.equations import all_equations
from tfdist.errors import InputError
from tfdist.model import internals

_stock_attention = keras.ops.dot_product_attention


@contextmanager
def exact_kernels(model: keras.Model, is_split: bool) -> Iterator[None]:
    """Temporarily keep Keras from picking kernels that are wrong or cannot be partitioned."""
    with ExitStack() as changes:
        if is_split:
            changes.enter_context(internals.without_cudnn_rnns(model))
        if jax.devices()[0].platform == "tpu":
            changes.enter_context(internals.without_flash_attention(model))
            for module in (keras.ops, keras.ops.nn):
                plain = internals.methods_replaced(module, dot_product_attention=_plain_attention)
                changes.enter_context(plain)
        yield


def refuse_splash_attention(jaxpr: Any) -> None:
    """Raise InputError if the jaxpr uses Splash attention despite `exact_kernels`."""
    kernels = (each for each in all_equations(jaxpr) if each.primitive.name == "pallas_call")
    if any("splash" in str(each.params.get("name") or each.params) for each in kernels):
        raise InputError(
            "A layer reaches the TPU's Splash attention, which is causal when it is given no mask "
            "and cannot be split. Pass `flash_attention=False` to `dot_product_attention`."
        )


def _plain_attention(*arguments: Any, **keywords: Any) -> Any:
    bound = inspect.signature(_stock_attention).bind(*arguments, **keywords)
    bound.apply_defaults()
    given = bound.arguments | {"flash_attention": False}
    if (cap := given.pop("attn_logits_soft_cap")) is None:
        return _stock_attention(**given)
    # Only Splash supports a cap, so apply it as a bias on each logit.
    query, key = (jnp.asarray(given[name], "float32") for name in ("query", "key"))
    key = jnp.repeat(key, query.shape[2] // key.shape[2], axis=2)
    logits = jnp.einsum("btnh,bsnh->bnts", query, key) * (given["scale"] or query.shape[-1] ** -0.5)
    change = cap * jnp.tanh(logits / cap) - logits
    given["bias"] = change if given["bias"] is None else change + given["bias"]
    return _stock_attention(**given)
