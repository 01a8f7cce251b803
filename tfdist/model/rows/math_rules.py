"""Rules for ops on each element, products, reductions, scans and linear algebra."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import OpSplits, TensorInfo
from tfdist.model.rows.rulebook import constant_axes, from_end, labelled, rule
from tfdist.model.rows.sizes import ONE, Size


@rule("""Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr
    BitwiseXor Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu
    EluGrad EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Igamma Igammac Imag Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual
    Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg
    NotEqual OnesLike Polygamma Pow PreventGradient Real RealDiv Reciprocal ReciprocalGrad Relu
    Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
    SquaredDifference Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike
    Bucketize FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient MicroBatchSum
    CheckNumerics CheckNumericsV2 ApproximateEqual BesselI0e BesselI1e Betainc Inv Zeta""")
def _elementwise(op: Op, *given: TensorInfo) -> OpSplits:
    result = max(map(from_end, given), key=len)
    return labelled(given, list(map(from_end, given)), [result], broadcasts=result)


@rule("Bitcast")
def _bitcast(op: Op, x: TensorInfo) -> OpSplits | None:
    return _elementwise(op, x) if op.inputs[0].dtype.size == op.outputs[0].dtype.size else None


@rule("Select")
def _select(op: Op, *given: TensorInfo) -> OpSplits:
    return labelled(given, [range(fact.rank) for fact in given], [range(given[1].rank)])


@rule("BiasAdd")
def _bias_add(op: Op, x: TensorInfo, bias: TensorInfo) -> OpSplits:
    channel = 1 if op.attr("data_format") == b"NCHW" else x.rank - 1
    return labelled([x, bias], [range(x.rank), [channel]], [range(x.rank)])


@rule("BiasAddGrad")
def _bias_gradient(op: Op, x: TensorInfo) -> OpSplits:
    channel = 1 if op.attr("data_format") == b"NCHW" else x.rank - 1
    return labelled([x], [range(x.rank)], [[channel]], "Sum")


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(op: Op, a: TensorInfo, b: TensorInfo) -> OpSplits:
    left = "ki" if op.attr("transpose_a") or op.attr("adj_x") else "ik"
    right = "jk" if op.attr("transpose_b") or op.attr("adj_y") else "kj"
    batch = max(from_end(a, 2), from_end(b, 2), key=len)
    inputs = [[*from_end(a, 2), *left], [*from_end(b, 2), *right]]
    return labelled([a, b], inputs, [[*batch, "i", "j"]], "Sum", batch)


@rule("Einsum")
def _einsum(op: Op, *given: TensorInfo) -> OpSplits:
    def labels(term: str, unnamed: Sequence[Hashable]) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(unnamed if dots else ()), *after]

    terms, result = op.attr("equation").decode().replace(" ", "").split("->")
    pairs = list(zip(terms.split(","), given, strict=True))
    unnamed = [from_end(fact, len(term.replace("...", ""))) for term, fact in pairs]
    inputs = [labels(term, each) for (term, _), each in zip(pairs, unnamed, strict=True)]
    batch = max(unnamed, key=len)
    return labelled(given, inputs, [labels(result, batch)], "Sum", batch)


@rule("L2Loss")
def _half_sum_of_squares(op: Op, x: TensorInfo) -> OpSplits:
    return labelled([x], [range(x.rank)], [[]], "Sum")


@rule("Sum Mean Max Min Any All Prod ArgMax ArgMin Moments")
def _reduction(op: Op, x: TensorInfo, argument: TensorInfo) -> OpSplits | None:
    keeps = op.attr("keep_dims", False)
    axes, maybe = constant_axes(argument, x.rank), frozenset[int]()
    if axes is None and argument.axes and keeps:
        axes, maybe = list(argument.axes[0]), argument.axes[1]
    if axes is None:
        return None
    labels = [None if axis in maybe else axis for axis in range(x.rank)]
    result = [None if a in axes else a for a in labels if keeps or a not in axes]
    joined_by = {"Mean": "Sum" if op.inputs[0].dtype.is_floating else None}.get(op.type, op.type)
    if op.type in ("Prod", "ArgMax", "ArgMin"):
        joined_by = None
    stacked = [None] * (op.type == "Moments")
    flow = labelled([x], [labels], [stacked + result], joined_by)
    shape = [ONE if a in axes else None if a in maybe else x.shape[a] for a in range(x.rank)]
    return flow._replace(shapes=[[Size(2)] * len(stacked) + shape]) if keeps else flow


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_axes(op: Op, x: TensorInfo, *arguments: TensorInfo) -> OpSplits:
    axes = constant_axes(arguments[-1], x.rank)
    everything = range(x.rank)
    return labelled([x], [everything], [everything], mixed=everything if axes is None else axes)


@rule("ReverseSequence")
def _reverse_sequence(op: Op, x: TensorInfo, lengths: TensorInfo) -> OpSplits:
    inputs = [range(x.rank), [op.attr("batch_dim")]]
    return labelled([x, lengths], inputs, [range(x.rank)], mixed=[op.attr("seq_dim")])


@rule("Softmax LogSoftmax RGBToHSV HSVToRGB")
def _along_last_axis(op: Op, x: TensorInfo) -> OpSplits:
    return labelled([x], [range(x.rank)], [range(x.rank)], mixed=[x.rank - 1])


@rule("TopKV2 RFFT IRFFT FFT IFFT")
def _resizing_last_axis(op: Op, x: TensorInfo, *arguments: TensorInfo) -> OpSplits:
    labels = [*range(x.rank - 1), None]
    flow = labelled([x], [labels], [labels] * len(op.outputs))
    count = arguments[0].sizes() if op.type == "TopKV2" else None
    return flow._replace(shapes=[[*x.shape[:-1], *count]] * 2) if count else flow


@rule("LowerBound UpperBound")
def _search_sorted(op: Op, edges: TensorInfo, values: TensorInfo) -> OpSplits:
    return labelled([edges, values], ["re", "rv"], ["rv"])


# For ops on a stack of matrices or images: how many last axes make one, in each input and output.
_CORES = {
    name: entry
    for names, entry in {
        "FFT2D IFFT2D RFFT2D IRFFT2D": ([2], [2]),
        "MatrixDeterminant": ([2], [0]),
        "LogMatrixDeterminant": ([2], [0, 0]),
        "MatrixSolve MatrixTriangularSolve": ([2, 2], [2]),
        "MatrixDiagV3": ([1], [2]),
        "MatrixDiagPartV3": ([2], [1]),
        "MatrixSetDiagV3": ([2, 1], [2]),
        "AdjustContrastv2 AdjustHue AdjustSaturation": ([3], [3]),
    }.items()
    for name in names.split()
}


@rule(" ".join(_CORES))
def _each_of_a_stack(op: Op, *given: TensorInfo) -> OpSplits | None:
    taken, made = _CORES[op.type]
    if "Diag" in op.type and len(set(given[len(taken)].integers() or ())) != 1:
        return None  # a band of diagonals has one more axis
    inputs = [from_end(fact, core) for fact, core in zip(given, taken, strict=False)]
    stack = max(inputs, key=len)
    return labelled(given, inputs, [[*stack, *[None] * core] for core in made], broadcasts=stack)


@rule("MatrixBandPart Cholesky MatrixInverse")
def _each_matrix(op: Op, x: TensorInfo, *arguments: TensorInfo) -> OpSplits:
    return labelled([x], [range(x.rank)], [range(x.rank)], mixed=[x.rank - 2, x.rank - 1])
