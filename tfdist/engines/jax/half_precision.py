"""Sums in half precision, rounded once for all devices and all micro-batches.

One device adds up a batch's rows in float32 and rounds the sum, which may overflow and lower the
loss scale. Devices and micro-batches would each round their own part, and overflow at other steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from tfdist.engines.jax.equations import all_equations, edited

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_LINEAR = {"broadcast_in_dim", "reduce_sum", "reshape", "squeeze", "transpose"}


def with_float32_sums(jaxpr: Any) -> Any:
    """Compute each half-precision product and sum in float32, and then round it."""
    if not any(map(_is_half_precision_sum, all_equations(jaxpr))):
        return jaxpr
    return edited(jaxpr, lambda equations: list(map(_widened, equations)))


def _is_half_precision_sum(equation: Any) -> bool:
    is_sum = equation.primitive.name in _PRODUCTS | {"reduce_sum"}
    return is_sum and equation.outvars[0].aval.dtype in (jnp.float16, jnp.bfloat16)


def _widened(equation: Any) -> Any:
    if not _is_half_precision_sum(equation):
        return equation
    dtype = equation.outvars[0].aval.dtype
    widened = jax.jit(lambda *operands: _in_float32([equation], list(operands)).astype(dtype))
    (call,) = jax.make_jaxpr(widened)(*(each.aval for each in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@jax.custom_vjp
def with_rounded_gradient(weight: Any) -> Any:
    return weight


with_rounded_gradient.defvjp(
    lambda weight: (weight, None),
    lambda _, gradient: (gradient.astype("float16").astype(gradient.dtype),),
)


def with_unrounded_gradients(work: Callable[[], Any]) -> Any:
    """Return `work()`, with the gradients of what it closes over summed in float32.

    As with `jax.checkpoint`, the backward pass computes it again.
    """
    traced, results = jax.make_jaxpr(work, return_shape=True)()

    def forward(*closed_over: Any) -> Any:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, closed_over))()

    def backward(closed_over: Any, cotangents: Any) -> Any:
        gradients = jax.make_jaxpr(lambda: jax.vjp(forward, *closed_over)[1](cotangents))()
        return tuple(_unrounded(gradients))

    run = jax.custom_vjp(forward)
    run.defvjp(lambda *closed_over: (forward(*closed_over), closed_over), backward)
    return jax.tree.unflatten(jax.tree.structure(results), run(*traced.consts))


def _unrounded(gradients: ClosedJaxpr) -> list[Any]:
    makers = {out: equation for equation in gradients.eqns for out in equation.outvars}
    chains = [_rounded_sum(out, makers) for out in gradients.jaxpr.outvars]
    sources = [
        chain[0].invars if chain else [out]
        for chain, out in zip(chains, gradients.jaxpr.outvars, strict=True)
    ]
    wanted = [source for each in sources for source in each]
    debug_info = gradients.jaxpr.debug_info._replace(result_paths=("",) * len(wanted))
    shortened = gradients.jaxpr.replace(outvars=wanted, debug_info=debug_info)
    values = iter(jaxpr_as_fun(ClosedJaxpr(shortened, gradients.consts))())
    return [
        _in_float32(chain, [next(values) for _ in each])
        for chain, each in zip(chains, sources, strict=True)
    ]


def _rounded_sum(gradient: Any, makers: dict[Any, Any]) -> list[Any]:
    """Return the equations that sum a gradient in float16, up to its cast to float32."""

    def maker(value: Any) -> Any:
        return None if isinstance(value, Literal) else makers.get(value)

    cast, chain = maker(gradient), []
    if not cast or cast.primitive.name != "convert_element_type":
        return []
    if (cast.invars[0].aval.dtype, gradient.aval.dtype) != (jnp.float16, jnp.float32):
        return []
    equation = maker(cast.invars[0])
    while equation and equation.primitive.name in _LINEAR | _PRODUCTS:
        chain.append(equation)
        equation = maker(equation.invars[0]) if equation.primitive.name in _LINEAR else None
    return chain[::-1]


def _in_float32(chain: list[Any], operands: list[Any]) -> Any:
    for equation in chain:
        parameters = dict(equation.params)
        if equation.primitive.name in _PRODUCTS:
            parameters["preferred_element_type"] = jnp.dtype("float32")
        else:
            operands = [operands[0].astype("float32")]
        operands = [equation.primitive.bind(*operands, **parameters)]
    return operands[0]
