"""Translating a step's graph into the planner's `Dataflow`. Nothing is allocated or run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.tf.programs import trace
from tfdist.engines.tf.scopes import outside_any_scope
from tfdist.model.abstract import outputs_and_loss, positions
from tfdist.model.calls import Mode
from tfdist.model.forward import PureModel
from tfdist.model.rows.graph import called_graph
from tfdist.planning.dataflow import Dataflow, Kind, Operation, Value, unpooling_scratch

_NAMES: dict[Kind, str] = {
    "view": "EnsureShape ExpandDims Identity IdentityN Reshape Snapshot Squeeze StopGradient",
    "cheap": """Abs Add AddN AddV2 BiasAdd BroadcastTo Cast Ceil ConcatV2 Const Equal Fill Floor
        Greater GreaterEqual LeakyRelu LeakyReluGrad Less LessEqual LogicalAnd LogicalNot LogicalOr
        Maximum Minimum Mul Neg NotEqual OneHot OnesLike Pack Pad Range Relu Relu6 Relu6Grad
        ReluGrad ReverseV2 Round RsqrtGrad Select SelectV2 SigmoidGrad Sign Slice Split SplitV
        Square SquaredDifference StridedSlice StridedSliceGrad Sub TanhGrad Tile Transpose Unpack
        ZerosLike""",
    "costly": """Cos DivNoNan Elu EluGrad Exp Expm1 GatherV2 Log Log1p Pow RealDiv
        Reciprocal Rsqrt Selu SeluGrad Sigmoid Sin Softplus SoftplusGrad Sqrt SqrtGrad
        StatelessRandomUniformV2 Tanh""",
    "lengthy": "Erf Erfc",
    "reduction": "All Any ArgMax BiasAddGrad Max Mean Min Prod Sum",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# They read a shape and no data, so they keep nothing alive.
_SHAPE_READERS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_UNPOOLING = {"MaxPoolGrad", "MaxPool3DGrad"}
# Assumed, since only cuDNN can tell: for each output value it keeps the gates and the cell's state.
_RESERVED_VALUES = {b"lstm": 5, b"gru": 4}


def trace_dataflow(pure: PureModel, mode: Mode, example: Batch, rows: int) -> Dataflow:
    trained = positions(pure, pure.model.trainable_weights if mode == "train" else [])
    tensors: dict[str, list[Any]] = {}

    def step(values: list[Any], arrays: list[Any]) -> None:
        outputs, loss = outputs_and_loss(pure, mode, values, example.with_arrays(arrays))
        gradients = tf.gradients(loss, [values[index] for index in trained]) if trained else []
        tensors["weights"] = [values[index] for index in positions(pure, pure.model.weights)]
        tensors.update(outputs=outputs, loss=[loss], gradients=gradients)

    values = [tf.TensorSpec(variable.shape, variable.dtype) for variable in pure.variables]
    arrays = [
        tf.TensorSpec((rows, *array.shape[1:]) if len(array.shape) else (), _dtype(array))
        for array in example.arrays()
    ]
    with outside_any_scope(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")  # none is made here
        graph = trace(step, [values, arrays]).graph
    translator = _Translator(graph, {})
    found = {name: translator.find(_dense(each)) for name, each in tensors.items()}
    return Dataflow(rows, operations=translator.operations, **found)


class _Translator:
    """A graph's ops as `Operation`s. `known` maps tensor names to values that already exist."""

    def __init__(self, graph: Any, known: dict[str, Value]) -> None:
        self._known = known
        self.operations: list[Operation] = []
        for op in graph.get_operations():
            if op.type.endswith("PartitionedCall"):
                self._inline(op)
            elif op.type != "Placeholder":
                self.operations.append(self._translate(op))

    def find(self, tensors: Iterable[Any]) -> list[Value]:
        return [
            self._known.get(tensor.name) or self._known.setdefault(tensor.name, _value(tensor))
            for tensor in tensors
        ]

    def _inline(self, call: Any) -> None:
        body = called_graph(call, "f")
        names = (tensor.name for tensor in body.inputs)
        inner = _Translator(body, dict(zip(names, self.find(call.inputs), strict=True)))
        self.operations += inner.operations
        names = (tensor.name for tensor in call.outputs)
        self._known.update(zip(names, inner.find(body.outputs), strict=False))

    def _translate(self, op: Any) -> Operation:
        inputs = [] if op.type in _SHAPE_READERS else self.find(op.inputs)
        outputs = self.find(op.outputs)
        if op.type.endswith("While"):
            return self._loop(op, inputs, outputs)
        if op.type in ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"):
            _size_cudnn_rnn(op, outputs[3])
        scratch = unpooling_scratch(outputs[0]) if op.type in _UNPOOLING else (0, 0)
        if op.type.endswith("SoftmaxCrossEntropyWithLogits"):  # XLA keeps the shifted logits
            scratch = math.prod(inputs[0].shape) * inputs[0].itemsize, 0
        return Operation(_KINDS.get(op.type, "kernel"), inputs, outputs, _flops(op), 1, *scratch)

    def _loop(self, op: Any, inputs: list[Value], outputs: list[Value]) -> Operation:
        """Translate a while loop into one operation, and size the lists that it fills.

        Each iteration adds to lists that the backward loop reads, and a list shows no size itself.
        """
        body, turns = called_graph(op, "body"), _trip_count(op)
        for tensor, value in zip(body.outputs, outputs, strict=False):
            while tensor.op.type == "Identity":
                tensor = tensor.op.inputs[0]
            if tensor.op.type in ("TensorListPushBack", "TensorListSetItem"):
                element = _value(tensor.op.inputs[-1])
                value.shape, value.itemsize = (turns, *element.shape), element.itemsize
        inner = _Translator(body, {}).operations
        launches = sum(each.launches for each in inner if each.kind == "kernel")
        flops = sum(each.flops for each in inner)
        return Operation("kernel", inputs, outputs, turns * flops, turns * launches)


def _size_cudnn_rnn(op: Any, reserve: Value) -> None:
    """Give a shape to cuDNN's reserve space for the backward pass, which the graph leaves open."""
    kept = _RESERVED_VALUES.get(op.get_attr("rnn_mode"), 1) * op.get_attr("is_training")
    reserve.shape = (kept, *_shape(op.outputs[0]))


def _trip_count(loop: Any) -> int:
    """Return a loop's iteration count, from its limit, an input list or its forward loop."""
    turns = [int(tf.get_static_value(loop.inputs[1]) or 1)]  # -1 stands for no limit
    for source in {tensor.op for tensor in loop.inputs if tensor.dtype == tf.variant}:
        if source.type == "TensorListFromTensor":
            turns.append(_shape(source.inputs[0])[0])
        elif source.type.endswith("While"):
            turns.append(_trip_count(source))
    return max(1, *turns)


def _dense(tensors: list[Any]) -> list[Any]:
    return [each for each in tf.nest.flatten(tensors, expand_composites=True) if each is not None]


def _dtype(array: Any) -> tf.DType:
    return tf.string if getattr(array.dtype, "kind", "") in ("O", "S", "U") else array.dtype


def _shape(tensor: Any) -> tuple[int, ...]:
    """Return the static shape, with 1 for each size that depends on the data."""
    return tuple(1 if size is None else size for size in tensor.shape) if tensor.shape.rank else ()


def _value(tensor: Any) -> Value:
    dtype = tensor.dtype
    return Value(_shape(tensor), dtype.size if dtype.is_numeric or dtype.is_bool else 0)


def _flops(op: Any) -> int:
    if op.type == "Einsum":
        terms = op.get_attr("equation").decode().split("->")[0].split(",")
        sizes: dict[Any, int] = {}
        for term, shape in zip(terms, map(_shape, op.inputs), strict=True):
            before, _, after = term.partition("...")
            unnamed = range(len(before) + len(after) - len(shape), 0)
            sizes.update(zip([*before, *unnamed, *after], shape, strict=False))
        return 2 * math.prod(sizes.values())
    if "MatMul" in op.type and op.type.startswith(("MatMul", "Batch")):
        left, result = _shape(op.inputs[0]), _shape(op.outputs[0])
        transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return 2 * math.prod(result) * (left[-2 if transposed else -1] if left else 1)
    if op.type.startswith("CudnnRNN") and "Params" not in op.type and "Canonical" not in op.type:
        cells = math.prod(_shape(op.inputs[0])[:2])
        return (4 if "Backprop" in op.type else 2) * cells * math.prod(_shape(op.inputs[3]))
    if op.type.startswith(("Conv2D", "Conv3D", "DepthwiseConv")):
        kernel = _shape(op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1])
        result = _shape(op.inputs[2] if "Backprop" in op.type else op.outputs[0])
        return 2 * math.prod(result) * math.prod(kernel[: -2 if "Depthwise" in op.type else -1])
    return 0
