"""Every interface of TensorFlow and JAX that the bridge needs and that may change in a release.

`tfdist doctor` tries them, by way of `trial.py`.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.experimental
import tensorflow as tf
from jax.extend.core import Primitive
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.framework import op_callbacks

# JAX 0.7 cannot read this op, so it crosses over as a custom call.
_DYNAMIC_RESHAPE = "dynamic-reshape"

# Given an op's attributes as text and its results' shapes, returns a JAX function to take its
# place, or None to keep it.
Rewrite = Callable[[Mapping[str, str], Sequence[Any]], Callable[..., Any] | None]


def with_64_bits() -> AbstractContextManager[Any]:
    """Return a context in which JAX keeps TensorFlow's 64-bit counters, seeds and ids."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved in JAX 0.8
    return home.enable_x64(True)


class HloFunction(NamedTuple):
    """A function in XLA's HLO."""

    hlo: bytes
    # The shapes of its flat results, as JAX gives them. A size that depends on values is -1.
    results: list[Any]
    # Whether any size inside it depends on values, as that of `tf.boolean_mask` does.
    is_dynamic: bool = False
    # Whether a convolution or a pooling slides along such a size, which the padder gets wrong.
    slides_dynamically: bool = False


def lower(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> HloFunction:
    compiled = tf.function(function, jit_compile=True, autograph=False)
    with tf.device("CPU:0"):
        hlo = compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
    count = len(compiled.get_concrete_function(*specs).outputs)
    module = hlo_pb2.HloModuleProto.FromString(hlo)
    instructions = [each for part in module.computations for each in part.instructions]
    for each in (each for each in instructions if each.opcode == _DYNAMIC_RESHAPE):
        each.opcode, each.custom_call_target = "custom-call", _DYNAMIC_RESHAPE
        each.custom_call_api_version = hlo_pb2.API_VERSION_ORIGINAL
    hlo, is_dynamic = (
        module.SerializeToString(),
        any(any(i.shape.is_dynamic_dimension) for i in instructions),
    )
    with mlir.make_ir_context():
        converted = ir.Module.parse(hlo_to_stablehlo(hlo))
        results = _main(converted).type.results[:count]
        return HloFunction(
            hlo,
            list(map(_shape_of, results)),
            is_dynamic,
            any(map(_slides_dynamically, instructions)),
        )


def _slides_dynamically(instruction: Any) -> bool:
    shape, window = instruction.shape, instruction.window.dimensions
    if not (window and any(shape.is_dynamic_dimension)):
        return False
    if instruction.opcode == "convolution":
        axes = instruction.convolution_dimension_numbers.output_spatial_dimensions
        return any(shape.is_dynamic_dimension[axis] for axis in axes)
    sliding = (
        each for each, dynamic in zip(window, shape.is_dynamic_dimension, strict=True) if dynamic
    )
    # A running sum keeps its size, and `_keep_dynamic_sizes` sees to that.
    return any(
        each.stride > 1 or each.padding_low + each.padding_high != each.size - 1 for each in sliding
    )


def padded(
    program: HloFunction, rewrites: Mapping[str, Rewrite], arguments: Sequence[Any]
) -> HloFunction:
    """Give each size that depends on values its bound, and mask what lies beyond it.

    The partitioner takes only fixed sizes. XLA has a pass for this that cannot be called alone, so
    the program is compiled for one CPU, and read as that pass leaves it.
    """
    host = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=host) for each in arguments]
    with tempfile.TemporaryDirectory() as folder, with_64_bits():
        dump = {"to": folder, "hlo_as_proto": True, "hlo_pass_re": "dynamic_padder"}
        options = {f"xla_dump_{name}": value for name, value in dump.items()}
        traced = jax.jit(partial(call, program, rewrites), keep_unused=True).trace(*shapes)
        traced.lower().compile({**options, "xla_backend_optimization_level": 0})
        (path,) = Path(folder).glob("*after_dynamic_padder*.pb")
        module = hlo_pb2.HloProto.FromString(path.read_bytes()).hlo_module
    return HloFunction(module.SerializeToString(), program.results)


def call(program: HloFunction, rewrites: Mapping[str, Rewrite], *arguments: Any) -> list[Any]:
    """Inline a program in a JAX trace. `rewrites` are keyed by op name or custom call name."""
    return list(_call.bind(*arguments, hlo=_Opaque(program.hlo, program.results, rewrites)))


def in_float32(attributes: Mapping[str, str], results: Sequence[Any]) -> None:
    """Mark a half-precision product to be summed in float32 and rounded once. It is a sentinel."""


def custom_call(name: str, tensor: tf.Tensor, setting: int) -> tf.Tensor:
    """Mark a tensor in a TensorFlow trace, for the rewrite of that name."""
    marked: tf.Tensor = gen_xla_ops.xla_custom_call(
        [tensor], name, str(setting), tensor.dtype, tensor.shape
    )
    return marked


@contextmanager
def ops_replaced(replace: Callable[[tf.Operation], tf.Tensor | None]) -> Iterator[None]:
    """Replace the output of each op traced here with what `replace` returns, unless it is None."""

    def callback(kind: str, inputs: Any, attributes: Any, outputs: Any, **where: Any) -> Any:
        instead = replace(outputs[0].op) if where.get("graph") and len(outputs) == 1 else None
        return None if instead is None else [instead]

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


class _Opaque:
    """A wrapper that keeps an HLO module out of the hashes and printouts of a jaxpr."""

    def __init__(self, hlo: bytes, results: Sequence[Any], rewrites: Mapping[str, Rewrite]) -> None:
        self.hlo, self.results, self.rewrites = hlo, results, rewrites


def _inline(context: Any, *arguments: Any, hlo: _Opaque) -> list[Any]:
    module, outer = ir.Module.parse(hlo_to_stablehlo(hlo.hlo)), context.module_context
    signature, before = (
        _main(module).type,
        len(outer.module.body.operations),
    )
    name = mlir.merge_mlir_modules(outer.module, "tensorflow", module, outer.symbol_table)
    for function in list(outer.module.body.operations)[before:]:
        _rewrite(context, function.operation, hlo.rewrites)
    # Each variable that the function captured is a parameter too, whose value it never reads.
    unread = [
        _emit(context, lambda like=like: jax.numpy.zeros(like.shape, like.dtype), [], [like])[0]
        for like in map(_shape_of, signature.inputs[len(arguments) :])
    ]
    made = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), [*arguments, *unread])
    return list(made.results)[: len(hlo.results)]


def _rewrite(context: Any, parent: Any, rewrites: Mapping[str, Rewrite]) -> None:
    blocks = (block for region in parent.regions for block in region.blocks)
    for op in [op.operation for block in blocks for op in block.operations]:
        _rewrite(context, op, rewrites)
        if op.name == "stablehlo.scatter":
            _narrow_indices(context, op)
        if op.name == "stablehlo.reduce_window":
            _keep_dynamic_sizes(op)
            continue
        is_custom = op.name == "stablehlo.custom_call"
        name = op.attributes["call_target_name"].value if is_custom else op.name
        if name == _DYNAMIC_RESHAPE:
            _reshape_dynamically(op)
            continue
        if name not in rewrites or not all(each.type.has_static_shape for each in op.results):
            continue
        if rewrites[name] is in_float32:
            _widen(op)
            continue
        keys = [key for key in ("backend_config", "rng_algorithm") if key in op.attributes]
        results = [_shape_of(each.type) for each in op.results]
        if function := rewrites[name]({key: str(op.attributes[key]) for key in keys}, results):
            with ir.InsertionPoint(op):
                made = _emit(context, function, list(op.operands), results)
            for old, new in zip(op.results, made, strict=True):
                old.replace_all_uses_with(new)
            op.erase()


def _reshape_dynamically(mark: Any) -> None:
    operand, *sizes = mark.operands
    with ir.InsertionPoint(mark):
        one = ir.RankedTensorType.get([1], sizes[0].type.element_type)
        shape = stablehlo.concatenate([stablehlo.reshape(one, size) for size in sizes], 0)
        mark.result.replace_all_uses_with(
            stablehlo.dynamic_reshape(mark.result.type, operand, shape)
        )
    mark.erase()


def _keep_dynamic_sizes(scan: Any) -> None:
    """Restore a running sum's dynamic sizes, which XLA's padder would shorten as if unpadded."""
    operand, result = scan.operands[0], scan.results[0]
    axes = [axis for axis in range(result.type.rank) if result.type.is_dynamic_dim(axis)]
    if axes:
        with ir.InsertionPoint(scan):
            sized = scan.clone().results[0]
            for axis in axes:
                size = stablehlo.get_dimension_size(operand, axis)
                sized = stablehlo.set_dimension_size(sized, size, axis)
        result.replace_all_uses_with(sized)
        scan.erase()


def _widen(product: Any) -> None:
    half = product.result.type
    if str(half.element_type) in ("f16", "bf16"):
        with ir.InsertionPoint(product):
            wide = ir.RankedTensorType.get(half.shape, ir.F32Type.get())
            attributes = {name: product.attributes[name] for name in _names_of(product.attributes)}
            whole = ir.Operation.create(product.name, [wide], list(product.operands), attributes)
            rounded = ir.Operation.create("stablehlo.convert", [half], [whole.result])
        product.result.replace_all_uses_with(rounded.result)
        product.erase()


def _names_of(attributes: Any) -> list[str]:
    return [attributes[index].name for index in range(len(attributes))]


def _narrow_indices(context: Any, scatter: Any) -> None:
    """Cast a scatter's indices to int32. XLA's partitioner aborts when it pads any other type."""
    position = len(scatter.results)
    like = _shape_of(scatter.operands[position].type)

    def narrow(indices: Any) -> Any:
        return indices.astype("int64").clip(-1, 2**31 - 1).astype("int32")

    if like.dtype != "int32" and -1 not in like.shape:
        with ir.InsertionPoint(scatter):
            narrowed = [like.update(dtype=jax.numpy.dtype("int32"))]
            (scatter.operands[position],) = _emit(
                context, narrow, [scatter.operands[position]], narrowed
            )


def _emit(context: Any, function: Callable[..., Any], operands: list[Any], results: Any) -> Any:
    """Call a JAX function here. It is lowered apart, since JAX may write only at a block's end."""
    outer, given = context.module_context, [each.type for each in operands]
    made = [ir.RankedTensorType.get(r.shape, mlir.dtype_to_ir_type(r.dtype)) for r in results]
    with ir.InsertionPoint(outer.module.body):
        callee: Any = func.FuncOp("rewritten", (given, made), visibility="private")  # type: ignore[call-arg]
    name = outer.symbol_table.insert(callee).value
    inner = context.replace(primitive=None, avals_in=list(map(_shape_of, given)), avals_out=results)
    rule = mlir.lower_fun(function, multiple_results=len(results) > 1)
    with ir.InsertionPoint(callee.add_entry_block()):
        func.ReturnOp(list(rule(inner, *callee.arguments)))
    return func.CallOp(made, ir.FlatSymbolRefAttr.get(name), operands).results


def _shape_of(tensor_type: Any) -> Any:
    names = [each.name for each in (tf.bool, tf.bfloat16, tf.float16, tf.float32, tf.float64)]
    names += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    dtypes = map(jax.numpy.dtype, [*names, "complex64", "complex128"])
    dtype = next(d for d in dtypes if mlir.dtype_to_ir_type(d) == tensor_type.element_type)
    return jax.core.ShapedArray(tuple(max(size, -1) for size in tensor_type.shape), dtype)


_call = Primitive("tensorflow")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, hlo: hlo.results)
mlir.register_lowering(_call, _inline)


def _main(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]
