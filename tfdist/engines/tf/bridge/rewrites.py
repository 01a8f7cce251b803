"""JAX replacements for the ops in TensorFlow's HLO that XLA could not otherwise partition."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

from tfdist.engines.mesh.mesh import Mesh
from tfdist.engines.tf.bridge.internals import Rewrite, custom_call, in_float32

_SPREAD = "tfdist_rows"
# HLO has these and StableHLO does not, so a plugin for a GPU or TPU may refuse them.
_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh")
_PHILOX_MULTIPLIERS, _PHILOX_INCREMENTS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def shard_rows(tensor: tf.Tensor, row_axis: int) -> tf.Tensor:
    """Mark a tensor in a TensorFlow trace, so that its rows are sharded over the mesh."""
    return custom_call(_SPREAD, tensor, row_axis) if tensor.shape.is_fully_defined() else tensor


def rewrites_for(mesh: Mesh | None) -> dict[str, Rewrite]:
    def spreading(attributes: Mapping[str, str], _: Any) -> Callable[..., Any]:
        axis = int(attributes["backend_config"].strip('"'))
        return lambda rows: mesh.split(rows, axis) if mesh else rows

    functions = {name: getattr(jax.lax, name) for name in _FUNCTIONS} | {"copy": lambda x: x}
    rewrites = {f"mhlo.{name}": _always(function) for name, function in functions.items()}
    if mesh and (mesh.size > 1 or mesh.platform == "cpu"):
        rewrites["stablehlo.rng_bit_generator"] = _drawing
    # Otherwise each device would round its part of a gradient.
    # Not on a GPU, which would lose cuDNN's tensor cores.
    if mesh and mesh.size > 1 and mesh.platform != "gpu":
        rewrites |= {
            f"stablehlo.{name}": in_float32 for name in ("dot", "dot_general", "convolution")
        }
    return rewrites | {_SPREAD: spreading}


def philox(state: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Return the next state and the 32-bit words that XLA's Philox generator would.

    XLA has each device draw the whole array. Here each element is a function of its position, so
    a device computes only its own part.
    """
    # Otherwise XLA fuses the making of the key into each element, and runs the rounds once a word.
    state = jax.lax.optimization_barrier(state)
    # One counter gives four words. Where the last axis does not divide, each element picks one.
    group = 4 if shape[-1] % 4 == 0 else 1
    counters = (*shape[:-1], shape[-1] // group)
    position = sum(
        jax.lax.broadcasted_iota("uint64", counters, axis) * math.prod(counters[axis + 1 :])
        for axis in range(len(shape))
    )
    low, high = _advanced(state, position * group // 4)
    words, key = [*_halves(low), *_halves(high)], _halves(state[0])
    for _ in range(10):
        pairs = zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        first, second = (_halves(word.astype("uint64") * jnp.uint64(by)) for word, by in pairs)
        words = [second[1] ^ words[1] ^ key[0], second[0], first[1] ^ words[3] ^ key[1], first[0]]
        key = [half + jnp.uint32(by) for half, by in zip(key, _PHILOX_INCREMENTS, strict=True)]
    if group == 4:
        bits = jnp.stack(jax.lax.optimization_barrier(words), -1).reshape(shape)
    else:
        bits = jax.lax.select_n(jnp.asarray(position % 4, "int32"), *words)
    return jnp.stack([state[0], *_advanced(state, -(-math.prod(shape) // 4))]), bits


def _drawing(attributes: Mapping[str, str], results: Sequence[Any]) -> Callable[..., Any] | None:
    state, bits = results
    is_usual = state.shape == (3,) and bits.dtype == "uint32" and bits.ndim > 1 and bits.size
    is_philox = "PHILOX" in attributes["rng_algorithm"]
    return partial(philox, shape=bits.shape) if is_usual and is_philox else None


def _advanced(state: Any, steps: Any) -> tuple[Any, Any]:
    """Add to the 128-bit counter that follows the key."""
    low = state[1] + jnp.asarray(steps, "uint64")
    return low, state[2] + (low < state[1]).astype("uint64")


def _halves(value: Any) -> list[Any]:
    return [value.astype("uint32"), (value >> jnp.uint64(32)).astype("uint32")]


def _always(function: Callable[..., Any]) -> Rewrite:
    return lambda *_: function
