"""Translating a step's jaxpr into the planner's `Dataflow`. Nothing is allocated or compiled."""

from __future__ import annotations

import math
from typing import Any

import jax
from jax.extend.core import Literal

from tfdist.data.batch import Batch
from tfdist.model.abstract import outputs_and_loss, positions
from tfdist.model.calls import Mode
from tfdist.model.forward import PureModel
from tfdist.planning.dataflow import Dataflow, Kind, Operation, Value, unpooling_scratch

_NAMES: dict[Kind, str] = {
    "view": "copy reshape squeeze stop_gradient",
    "cheap": """abs add add_any and bitcast_convert_type broadcast_in_dim ceil clamp concatenate
        convert_element_type dynamic_slice eq floor ge gt integer_pow iota is_finite le lt max min
        mul ne neg not or pad rev round select_n shift_left shift_right_logical sign slice split
        square sub transpose xor""",
    "costly": """cos div exp exp2 expm1 gather log log1p logistic pow random_bits
        rem rsqrt sin sqrt tanh""",
    "lengthy": "erf erf_inv erfc",
    "reduction": "argmax reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def trace_dataflow(pure: PureModel, mode: Mode, example: Batch, rows: int) -> Dataflow:
    trained = positions(pure, pure.model.trainable_weights if mode == "train" else [])

    def step(values: list[Any], batch: Batch) -> Any:
        def scored(weights: list[Any]) -> Any:
            state = dict(enumerate(values)) | dict(zip(trained, weights, strict=True))
            return outputs_and_loss(pure, mode, list(state.values()), batch)[::-1]

        if not trained:
            return scored([]), []
        return jax.value_and_grad(scored, has_aux=True)([values[index] for index in trained])

    def spec(array: Any) -> Any:
        shape = (rows, *array.shape[1:]) if array.shape else ()
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype))

    values = [jax.ShapeDtypeStruct(variable.shape, variable.dtype) for variable in pure.variables]
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(values, example.map(spec))
    inputs = list(map(_value, traced.jaxpr.invars))
    flow = Dataflow(rows, [inputs[index] for index in positions(pure, pure.model.weights)])
    results = _translate(traced.jaxpr, inputs, flow.operations)
    (loss, flow.outputs), flow.gradients = jax.tree.unflatten(jax.tree.structure(shapes), results)
    flow.loss = [] if loss is None else [loss]
    return flow


def _translate(jaxpr: Any, inputs: list[Value], operations: list[Operation]) -> list[Value]:
    """Append a jaxpr's equations to `operations`, with calls inlined, and return its results."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def find(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return _value(variable)
        return known.get(variable) or known.setdefault(variable, _value(variable))

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, list(map(find, equation.invars))
        bodies: list[Any] = [
            getattr(each, "jaxpr", each)
            for each in jax.tree.leaves(equation.params)
            if hasattr(each, "eqns")
        ]
        if len(bodies) == 1 and name != "scan" and len(bodies[0].invars) == len(given):
            results = _translate(bodies[0], given, operations)
            known.update(zip(equation.outvars, results, strict=True))
            continue
        inner: list[Operation] = []
        for body in bodies:
            _translate(body, list(map(_value, body.invars)), inner)
        turns = equation.params.get("length", 1)
        flops = turns * sum(each.flops for each in inner) + _flops(equation)
        launches = turns * sum(each.launches for each in inner if each.kind == "kernel") or 1
        outputs = list(map(find, equation.outvars))
        kind, scratch = _KINDS.get(name, "kernel"), _scratch(name, outputs)
        operations.append(Operation(kind, given, outputs, flops, launches, *scratch))
    return list(map(find, jaxpr.outvars))


def _value(variable: Any) -> Value:
    dtype = getattr(variable.aval, "dtype", None)  # a token has neither dtype nor shape
    return Value(tuple(getattr(variable.aval, "shape", ())), getattr(dtype, "itemsize", 0))


def _scratch(name: str, outputs: list[Value]) -> tuple[int, int]:
    """Return a primitive's scratch bytes on a CPU and on a GPU."""
    if name == "random_bits":  # a loop leaves two words for each value, which its readers combine
        return math.prod(outputs[0].shape) * 4, 0
    return unpooling_scratch(outputs[0]) if name == "select_and_scatter_add" else (0, 0)


def _flops(equation: Any) -> int:
    name, numbers = equation.primitive.name, equation.params.get("dimension_numbers")
    if name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, result = (each.aval.shape for each in (*equation.invars, *equation.outvars))
    if name == "dot_general":
        return 2 * math.prod(result) * math.prod(left[axis] for axis in numbers[0][0])
    # The gradient of a strided convolution spreads its input with zeros, which cost nothing.
    zeros = math.prod(equation.params["lhs_dilation"])
    window = -(-math.prod(right) // right[numbers.rhs_spec[0]] // zeros)
    return 2 * math.prod(result) * window
