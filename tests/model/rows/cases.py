"""For each rule, a function that uses its op, and the axes along which that op can be cut."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfdist.model.rows.fusions import micro_batch_sum

raw = tf.raw_ops


@dataclass(frozen=True)
class Case:
    """With rows on an axis in `cut`, all `types` are cut. On one in `mixed`, the first is not."""

    name: str
    types: list[str]
    shapes: str
    function: Callable
    cut: str
    mixed: str
    gradient: bool


CASES = []


def case(title, shapes, function, cut="", mixed="", gradient=True):
    """`title` has the types of ops, and after a colon what sets the case apart."""
    types, _, note = title.partition(": ")
    name = "_".join([types.split()[0], *note.split()])
    CASES.append(Case(name, types.split(), shapes, function, cut, mixed, gradient))


def ids(x, count=3):
    return tf.cast(tf.abs(x) * 1000, tf.int32) % count


def size(x, axis=0):
    return tf.shape(x)[axis]


def elementwise(types, arguments, note=""):
    """The ops take their operands in order, and any gradient op among them is called directly."""

    def call(name, operands):
        op = getattr(raw, name)
        names = tf.compat.v1.get_default_graph().op_def_for_type(name).input_arg
        return op(**{each.name: operand for each, operand in zip(names, operands, strict=False)})

    def function(x, y):
        operands = arguments(x, y)
        return [call(name, operands) for name in types.split()]

    case(f"{types}: {note}", "ab ab", function, cut="a", gradient=False)


# Ops on each element.

elementwise(
    """Abs Acos Asin Asinh Atan Atanh BesselI0e BesselI1e Ceil Cos Cosh Digamma Elu Erf Erfc Erfinv
    Exp Expm1 Floor Inv IsFinite IsInf IsNan Lgamma Log Log1p Ndtri Neg OnesLike PreventGradient
    Reciprocal Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softsign Sqrt Square Tan Tanh
    ZerosLike Add AddV2 ApproximateEqual Atan2 Betainc Div DivNoNan Equal FloorDiv FloorMod Greater
    GreaterEqual Igamma Igammac Less LessEqual Maximum Minimum Mod Mul MulNoNan NotEqual Pow RealDiv
    SquaredDifference Sub Xdivy Xlog1py Xlogy EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad
    ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient ClipByValue LeakyRelu Relu Softplus""",
    lambda x, y: [x * 0.4 + 0.5, y * 0.2 + 0.3, x * 0.1 + 0.7],
)
elementwise("Acosh Polygamma Zeta", lambda x, y: [tf.round(x) + 3, y + 2])
elementwise(
    "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift TruncateDiv TruncateMod",
    lambda x, y: [ids(x, 50), ids(y) + 1],
)
elementwise("LogicalAnd LogicalNot LogicalOr", lambda x, y: [x > 0, y > 0])
case(
    "Complex Angle ComplexAbs Conj Imag Real",
    "ab ab",
    lambda x, y: [
        f(tf.math.conj(tf.complex(x, y)))
        for f in (tf.math.angle, tf.abs, tf.math.imag, tf.math.real)
    ],
    cut="a",
    gradient=False,
)
case("AddN", "ab ab", lambda x, y: tf.add_n([x, y, x]), cut="b")
case("Bucketize Cast", "ab", lambda x: raw.Bucketize(input=x, boundaries=[0.0]) * ids(x), cut="a")
case("EnsureShape", "a3", lambda x: tf.ensure_shape(x, [None, 3]), cut="a")
case("CheckNumerics", "ab", lambda x: tf.debugging.check_numerics(x, ""), mixed="a")
case("CheckNumericsV2", "ab", lambda x: raw.CheckNumericsV2(tensor=x, message=""), mixed="a")
case("Mul: broadcast", "a1c bc", tf.multiply, cut="abc")
case("Mul: beside open lengths", "aB aC", lambda x, y: x[:, :1] * y * x[:, 1:2], cut="a")
case("Mul: against an open length", "a A", lambda x, y: x * y[: 1 + ids(y[0], 1)], mixed="a")
case("Sub: pairs of rows", "ab", lambda x: x[:, None] - x[None], cut="b", mixed="a")
case("SelectV2", "a1 ab b", lambda c, x, y: tf.where(c > 0, x, y), cut="ab")
case("Select", "a ab", lambda c, x: raw.Select(condition=c > 0, x=x, y=-x), cut="ab")
case("Bitcast", "ab", lambda x: tf.bitcast(x, tf.int32), cut="b")
case("Bitcast: to a wider type", "a2", lambda x: tf.bitcast(x, tf.int64), mixed="a")
case("MicroBatchSum", "ab", micro_batch_sum, cut="b")


def looked_up(x):
    with tf.init_scope():
        pairs = tf.lookup.KeyValueTensorInitializer([0, 1], [5.0, 7.0])
        looked_up.table = tf.lookup.StaticHashTable(pairs, -1.0)
    return looked_up.table.lookup(ids(x)) * x


def hashed_words(x):
    text = tf.strings.regex_replace(tf.strings.lower(tf.as_string(x)), "[.]", " ")
    return tf.strings.to_hash_bucket_fast(tf.strings.split(text).to_tensor(), 5)


case("LookupTableFindV2", "ab", looked_up, mixed="a")
case(
    "AsString StringLower StaticRegexReplace StringSplitV2 RaggedTensorToTensor "
    "StringToHashBucketFast",
    "a",
    hashed_words,
    mixed="a",
    gradient=False,
)

# Products.

case("BiasAdd BiasAddGrad", "abc c", tf.nn.bias_add, cut="abc")
case("BiasAdd BiasAddGrad: NCHW", "abcd b", lambda x, b: tf.nn.bias_add(x, b, "NCHW"), cut="bd")
case("MatMul", "ab bc", tf.matmul, cut="abc")
case("MatMul: transposed", "ba cb", lambda x, y: tf.matmul(x, y, True, True), cut="abc")
case("MatMul: pairs of rows", "ab", lambda x: tf.matmul(x, x, False, True), cut="b", mixed="a")
case("BatchMatMul", "dab dcb", lambda x, y: raw.BatchMatMul(x=x, y=y, adj_y=True), cut="db")
case("BatchMatMulV2", "d1ab 3bc", tf.matmul, cut="dab")
case(
    "BatchMatMulV3",
    "dba bc",
    lambda x, y: raw.BatchMatMulV3(x=x, y=y, Tout=tf.float32, adj_x=True),
    cut="ab",
    gradient=False,
)
case("Einsum", "dab cbd", lambda x, y: tf.einsum("dab,cbd->cda", x, y), cut="abd")
case("Einsum: ellipsis", "d1ab 3bc", lambda x, y: tf.einsum("...ab,...bc->a...c", x, y), cut="da")
case("Einsum: one operand sums", "ab c", lambda x, y: tf.einsum("ab,c->bc", x, y), cut="a")
case("Einsum: diagonal", "aab", lambda x: tf.einsum("aab->ab", x), cut="b", mixed="a")
case("L2Loss", "ab", tf.nn.l2_loss, cut="ab")

# Reductions and scans.

case("Sum", "abc", lambda x: tf.reduce_sum(x, [0, -1]), cut="abc")
case("Sum: integers", "ab", lambda x: tf.reduce_sum(ids(x), 0), cut="a")
case("Sum: axes unknown", "ab 1", lambda x, a: tf.reduce_sum(x, ids(a, 1)), "", "a", False)
case("Mean", "abc", lambda x: tf.reduce_mean(x, [0, 2], keepdims=True), cut="abc")
case("Mean: open length", "aB", tf.reduce_mean, cut="a")
case("Mean: integers", "ab", lambda x: tf.reduce_mean(ids(x, 50), 0), cut="b", mixed="a")
case("Max Min", "ab", lambda x: [tf.reduce_max(x - 2, 0), tf.reduce_min(x + 2, 0)], cut="ab")
case("Any All", "a9", lambda x: [tf.reduce_any(x > 0.7, 0), tf.reduce_all(x < 0.7, 0)], cut="a")
case("Prod", "ab", lambda x: tf.reduce_prod(x + 1.5, 0), cut="b", mixed="a", gradient=False)
case("ArgMax ArgMin", "ab", lambda x: [tf.argmax(x, 0), tf.argmin(x, 0)], cut="b", mixed="a")
case("Moments", "abc", lambda x: tf.nn.moments(x + 3, [0, 1]), cut="abc")


def two_variances(x):
    mean = tf.reduce_mean(x, 0, keepdims=True)
    return [tf.reduce_mean(tf.math.squared_difference(x, mean), 0, True) for _ in range(2)]


case("Moments: two variances of one mean", "ab", two_variances, cut="a")
case("Cumsum", "ab", lambda x: tf.cumsum(x, -1), cut="a", mixed="b")
case("Cumsum: axis unknown", "ab 1", lambda x, a: tf.cumsum(x, ids(a[0], 1)), mixed="a")
case("Cumprod", "ab", lambda x: tf.math.cumprod(x / 4 + 1), cut="b", mixed="a")
case("CumulativeLogsumexp", "ab", tf.math.cumulative_logsumexp, "b", "a", gradient=False)
case("ReverseV2", "abc", lambda x: tf.reverse(x, [0, -1]), cut="b", mixed="ac")
case("Roll", "ab", lambda x: tf.roll(x, 1, 0), cut="b", mixed="a")
case("ReverseSequence", "bac a", lambda x, n: tf.reverse_sequence(x, ids(n), 0, 1), "ac", "b")
case("Softmax LogSoftmax", "ab", lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x)], "a", "b")
case("TopKV2", "ab", lambda x: tf.math.top_k(x, 2), cut="a", mixed="b", gradient=False)
case("TopKV2: sorting", "ab", lambda x: tf.sort(x, 0) * x, mixed="a")
case(
    "LowerBound UpperBound",
    "ab ac",
    lambda x, y: [tf.searchsorted(x, y, side) for side in ("left", "right")],
    cut="a",
    mixed="b",
)
case(
    "RFFT FFT IFFT IRFFT",
    "a8",
    lambda x: tf.signal.irfft(tf.signal.ifft(tf.signal.fft(tf.signal.rfft(x)))),
    cut="a",
    gradient=False,
)
case("RFFT: along the rows", "ab", lambda x: tf.math.real(tf.signal.rfft(x)), "", "b", False)
case(
    "RFFT2D FFT2D IFFT2D IRFFT2D",
    "a44",
    lambda x: tf.signal.irfft2d(tf.signal.ifft2d(tf.signal.fft2d(tf.signal.rfft2d(x)))),
    cut="a",
    gradient=False,
)
case("RFFT2D: along the rows", "a4", lambda x: tf.math.real(tf.signal.rfft2d(x)), "", "a", False)

# Matrices.


def definite(x):
    return tf.matmul(x, x, transpose_b=True) + 3 * tf.eye(size(x, 1))


case("MatrixBandPart", "abc", lambda x: tf.linalg.band_part(x, 1, 0), cut="a", mixed="bc")
case("Cholesky", "a33", lambda x: tf.linalg.cholesky(definite(x)), cut="a")
case("MatrixInverse", "a33", lambda x: tf.linalg.inv(definite(x)), cut="a")
case(
    "MatrixDeterminant LogMatrixDeterminant",
    "a22",
    lambda x: [tf.linalg.det(definite(x) / 3), tf.linalg.slogdet(definite(x))],
    cut="a",
    gradient=False,
)
case("MatrixSolve", "a33 a3c", lambda x, y: tf.linalg.solve(definite(x), y), cut="a")
case(
    "MatrixTriangularSolve",
    "a33 a3c",
    lambda x, y: tf.linalg.triangular_solve(definite(x), y),
    cut="a",
)
case("MatrixDiagV3 MatrixDiagPartV3", "ab", tf.linalg.diag, cut="a", mixed="b")
case("MatrixDiagPartV3", "abb", tf.linalg.diag_part, cut="a", mixed="b")
case("MatrixSetDiagV3", "abb ab", tf.linalg.set_diag, cut="a", mixed="b")

# Losses and labels.

case(
    "SoftmaxCrossEntropyWithLogits",
    "ab ab",
    lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y)[0],
    cut="a",
    mixed="b",
)
case(
    "SparseSoftmaxCrossEntropyWithLogits",
    "ab a",
    lambda x, y: tf.nn.sparse_softmax_cross_entropy_with_logits(ids(y, 2), x),
    cut="a",
    mixed="b",
)
case("InTopKV2", "ab a", lambda x, y: tf.math.in_top_k(ids(y, 2), x, 1), cut="a", mixed="b")
case("OneHot", "ab", lambda x: tf.one_hot(ids(x), 3, axis=1), cut="ab")
case("OneHot: as deep as the rows", "a", lambda x: tf.one_hot(ids(x), size(x)) * 2, cut="a")

# Images. A convolution's filter is a second argument, so that it has a gradient.

case(
    "Conv2D Conv2DBackpropInput Conv2DBackpropFilter",
    "ab42 2223",
    lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"),
    cut="a",
    mixed="b",
)
case(
    "Conv2D Conv2DBackpropInput: open size",
    "aBC2 2222",
    lambda x, w: tf.nn.conv2d(x, w, 1, "SAME") + x,
    cut="a",
)
case(
    "Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2",
    "a3332 22223",
    lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "VALID"),
    cut="a",
)
case(
    "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter",
    "a442 2222",
    lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"),
    cut="a",
)
case(
    "SpaceToBatchND BatchToSpaceND",
    "a442 2223",
    lambda x, w: tf.nn.atrous_conv2d(x, w, 2, "SAME"),
    cut="a",
)
case(
    "BatchToSpaceND: of the rows",
    "a21",
    lambda x: tf.batch_to_space(tf.repeat(x, 2, 0), [2], [[0, 0]]),
    mixed="a",
)


def pooled_twice(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        pooled = tf.nn.max_pool2d(x, 2, 2, "SAME") ** 2
    return tape.gradient(pooled, x)


case("MaxPool MaxPoolGrad MaxPoolGradGrad", "ab42", pooled_twice, cut="a", mixed="b")
case("AvgPool AvgPoolGrad", "ab42", lambda x: tf.nn.avg_pool2d(x, 2, 2, "SAME"), "a", "b")
case(
    "MaxPool3D MaxPool3DGrad AvgPool3D AvgPool3DGrad",
    "a2442",
    lambda x: [pool(x, 2, 2, "SAME") for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)],
    cut="a",
)
case("DepthToSpace SpaceToDepth", "a224", lambda x: tf.nn.depth_to_space(x, 2), cut="a")
case("LRN LRNGrad", "a22b", tf.nn.local_response_normalization, cut="a", mixed="b")
case(
    "ExtractImagePatches",
    "ab42",
    lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
    cut="a",
    mixed="b",
    gradient=False,
)
case(
    """ResizeBilinear ResizeBilinearGrad ResizeBicubic ResizeBicubicGrad ResizeNearestNeighbor
    ResizeNearestNeighborGrad ScaleAndTranslate ScaleAndTranslateGrad""",
    "ab32",
    lambda x: [
        tf.image.resize(x, (4, 5), how) for how in ("bilinear", "bicubic", "nearest", "lanczos3")
    ],
    cut="a",
    mixed="b",
)
case(
    "RGBToHSV HSVToRGB AdjustContrastv2 AdjustHue AdjustSaturation ResizeArea",
    "a223",
    lambda x: [
        tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(abs(x))),
        tf.image.adjust_contrast(x, 2.0),
        tf.image.adjust_hue(abs(x), 0.2),
        tf.image.adjust_saturation(abs(x), 0.5),
        tf.image.resize(x, (1, 2), "area"),
    ],
    cut="a",
    gradient=False,
)
case("AdjustContrastv2: one image", "a23", lambda x: tf.image.adjust_contrast(x, 2), "", "a", False)


def transformed(x, shift):
    transforms = tf.pad(shift, [[0, 0], [2, 5]]) + np.float32([1, 0, 0, 0, 1, 0, 0, 0])
    return raw.ImageProjectiveTransformV3(
        images=x,
        transforms=transforms,
        output_shape=[3, 3],
        fill_value=0.0,
        interpolation="BILINEAR",
    )


case("ImageProjectiveTransformV3", "ab32 a1", transformed, "a", "b", gradient=False)
case("ImageProjectiveTransformV3: one for all", "a332 11", transformed, "a", gradient=False)

# Moving elements about.

case("Transpose", "abc", lambda x: tf.transpose(x, [1, 2, 0]), cut="abc")
case("ExpandDims", "ab", lambda x: tf.expand_dims(x, -2), cut="ab")
case("Squeeze", "1a1b", lambda x: tf.squeeze(x, [-2]), cut="ab")
case("Squeeze: every axis of one", "1a1", lambda x: tf.squeeze(x) * 2, cut="a", gradient=False)
case("Reshape: flat", "abc", lambda x: tf.reshape(x, [-1]), cut="abc")
case("Reshape: joining", "abc", lambda x: tf.reshape(x, [-1, size(x, 2)]), cut="abc")
case("Reshape: parting", "a6", lambda x: tf.reshape(x, [size(x), 2, 3]), cut="a")
case("Reshape: more rows", "a6", lambda x: tf.reshape(x, [size(x) * 2, -1]), cut="a")
case("Reshape: rows to columns", "a5", lambda x: tf.reshape(x, [5, -1]), mixed="a")
case("Reshape: open length", "aB2", lambda x: tf.reshape(x, [-1, 2]), cut="a")
case("Reshape: after an open length", "Ba2", lambda x: tf.reshape(x, [-1, 2]), mixed="a")
case(
    "Reshape Softmax: there and back",
    "abc",
    lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 5])), tf.shape(x)) * x,
    cut="ab",
)
case("Pack Unpack", "ab ab", lambda x, y: tf.stack([x, y], -2), cut="ab")
case("Unpack Pack", "a2b", lambda x: tf.unstack(x, axis=1), cut="ab")
case("ConcatV2 Slice", "ab ac", lambda x, y: tf.concat([x, y], -1), cut="a", mixed="b")
case("ConcatV2 Slice: two batches", "ab ab", lambda x, y: tf.concat([x, y], 0), cut="a")
case("Split ConcatV2", "a4b", lambda x: tf.split(x, 2, 1), cut="ab")
case("Split: two batches", "ab ab", lambda x, y: tf.split(tf.concat([x, y], 0), 2), cut="a")
case("Split: halves of the rows", "a2", lambda x: tf.split(tf.reshape(x, [-1]), 2), mixed="a")
case("SplitV", "ab", lambda x: tf.split(x, [1, -1], 1), cut="a", mixed="b")
case("Pad Slice", "ab", lambda x: tf.pad(x, [[0, 0], [0, 2]]), cut="a", mixed="b")
case("PadV2", "ab", lambda x: tf.pad(x, [[1, 0], [0, 0]], constant_values=2), cut="b", mixed="a")
case("MirrorPad MirrorPadGrad", "ab", lambda x: tf.pad(x, [[0, 0], [1, 1]], "REFLECT"), "a", "b")
case("Slice Pad", "abc", lambda x: tf.slice(x, [0, 1, 0], [-1, -1, size(x, 2)]), "ac", "b")
case("Slice: the first", "ab", lambda x: tf.slice(x, [0, 0], [1, -1]), mixed="a")
case("StridedSlice StridedSliceGrad", "abcd", lambda x: x[1, None, ..., ::-1], "bc", "ad")
case("StridedSlice: bounds", "abcd", lambda x: x[: size(x), 1:, :-1, ::2], "a", "bcd")
case("StridedSlice: open bound", "aB", lambda x: x[:, : size(x, 1) - 1], cut="a")
case(
    "StridedSlice StridedSliceGrad: two batches",
    "ba ba",
    lambda x, y: (both := tf.concat([x, y], 1))[..., : size(x, 1)] * both[None, :, size(x, 1) :],
    cut="a",
)
case(
    "StridedSlice: across two batches",
    "a a",
    lambda x, y: tf.concat([x, y], 0)[1 : size(x) + 1],
    mixed="a",
)
case(
    "Slice: across two batches",
    "a a",
    lambda x, y: tf.slice(tf.concat([x, y], 0), [1], [size(x)]),
    mixed="a",
)
case("Fill", "ab", lambda x: x * tf.fill(tf.shape(x), 2.0), cut="ab")
case("BroadcastTo", "a1", lambda x: tf.broadcast_to(x, [2, size(x), 3]), cut="a")
case("BroadcastTo: new rows", "ab 1b", lambda x, y: x * tf.broadcast_to(y, tf.shape(x)), cut="a")
case("Tile", "ab", lambda x: tf.tile(x, [1, 2]), cut="ab")
case("Tile: new rows", "ab 1b", lambda x, y: x * tf.tile(y, [size(x), 1]), cut="a")
case("GatherV2", "abc d", lambda x, i: tf.gather(x, ids(i, 2), axis=1), cut="acd", mixed="b")
case(
    "GatherV2: in each row",
    "abc ad",
    lambda x, i: tf.gather(x, ids(i, 2), axis=2, batch_dims=1),
    cut="ab",
    mixed="c",
)
case(
    "GatherV2: batch axes from the end",
    "ab ad",
    lambda x, i: raw.GatherV2(params=x, indices=ids(i, 2), axis=1, batch_dims=-1),
    cut="ad",
    gradient=False,
)
case("GatherNd", "abc d2", lambda x, i: tf.gather_nd(x, ids(i, 2)), cut="cd", mixed="ab")
case(
    "UnsortedSegmentSum",
    "a9c a9",
    lambda x, i: tf.math.unsorted_segment_sum(x, ids(i), 3),
    cut="ac",
)
case("ScatterNd", "a1 ab", lambda i, x: tf.scatter_nd(ids(i), x, [3, size(x, 1)]), "a", "b")

# Random values, which are those of one device.

SEED = [1, 2]
case(
    "StatelessRandomUniformV2",
    "a3 a4",
    lambda *arrays: [x * tf.random.stateless_uniform(tf.shape(x), SEED) for x in arrays],
    cut="a",
)
case(
    "Mul: draws that cannot be cut",
    "ab",
    lambda x: [
        x * tf.cast(drawn, tf.float32)
        for drawn in (
            tf.transpose(tf.random.stateless_uniform([3, size(x)], SEED)),
            tf.random.stateless_uniform(tf.shape(x), SEED, dtype=tf.float64),
            tf.random.stateless_normal(tf.shape(x), SEED),
            tf.random.stateless_uniform(tf.shape(x), SEED, 0, 9, tf.int32),
            tf.random.stateless_truncated_normal(tf.shape(x), SEED),
            tf.random.stateless_gamma(tf.shape(x), SEED, 2.0),
        )
    ],
    cut="a",
)
case(
    "Mul: draws with state",
    "ab",
    lambda x: [
        x * tf.cast(abs(drawn) < 99, tf.float32)
        for drawn in (
            tf.random.uniform(tf.shape(x)),
            tf.random.uniform(tf.shape(x), 0, 9, tf.int32),
            tf.random.normal(tf.shape(x)),
            tf.random.truncated_normal(tf.shape(x)),
        )
    ],
    cut="a",
)

# Sizes as values. Each is that of the whole batch.


def numbers(x):
    n, shape = size(x), tf.shape(x)
    return [
        *(n + 1, n - 1, n * 2 - n, 3 - n, n * n, n // 2, n * 6 // 3, n * 6 // n, -n // 2, n % 3),
        *(n == 7, n > 7, n >= 7, n < 7, tf.maximum(n, 5), tf.minimum(n, 5), tf.cast(n, tf.bool)),
        *(tf.size(x), tf.rank(x), tf.shape_n([x, x[:, 0]]), tf.reduce_prod(shape), shape[::-1]),
        *(tf.unstack(shape), tf.concat([shape, [1]], 0), tf.gather(shape, [1, 0]), shape[1:]),
        *(tf.slice(shape, [1], [-1]), tf.fill([2], n), tf.where([True, False], shape, 9)),
        tf.transpose(tf.stack([shape, shape * 2], 1)),
        tf.broadcast_dynamic_shape(shape, [2, 1, 1]),
        tf.dynamic_stitch([[1, 0], [1]], [shape, [4]]),
        tf.math.invert_permutation(tf.range(size(x, 1) - 1, -1, -1)),
        raw.ListDiff(x=tf.range(4), y=[size(x, 1) - 2]),
        raw.ConcatOffset(concat_dim=0, shape=[shape, shape, shape]),
    ]


case("Mul: sizes as values", "a3", lambda x: [x * x, numbers(x)], cut="a")
case(
    "Mul: integers that overflow",
    "a3",
    lambda x: [
        x * x,
        size(x) * 2**30 * 4 // 8,
        tf.cast(size(x), tf.int64) * 2**40,
        tf.cast(tf.constant(2**40 + 5), tf.int32) // 2,
    ],
    cut="a",
)
case("Mul: the row number", "a", lambda x: x * tf.cast(tf.range(size(x)), tf.float32), cut="a")
case("Mul: a range", "a3", lambda x: x * tf.cast(tf.range(1, 2 * size(x, 1), 2), tf.float32), "a")
case("GatherV2: rows reversed", "ab", lambda x: tf.gather(x, tf.range(size(x))[::-1]), mixed="a")

# Sums over the replicas that are put off past a linear op.


def total(x):
    return tf.reduce_sum(x, 0)


case("AddV2: of sums", "ab ab", lambda x, y: total(x) + total(y), cut="a")
case("Sub: of sums", "ab ab", lambda x, y: total(x) - total(y), cut="a")
case("AddN: of sums and a whole", "ab b", lambda x, w: tf.add_n([total(x), total(x * x), w]), "a")
case("Transpose Reshape: of a sum", "a23", lambda x: tf.reshape(tf.transpose(total(x)), [6]), "a")
case("Sum: beside a maximum", "ab ab", lambda x, y: total(x) + tf.reduce_max(y, 0), cut="a")

# Loops and branches.


def loop(turn, *state):
    return tf.while_loop(lambda i, *_: i < 3, lambda i, *s: (i + 1, *turn(i, *s)), (0, *state))[1:]


def summed_in_loop(function, shape):
    return lambda x: loop(lambda _, sums: [sums + function(total(x))], tf.ones(shape))


def linear(sums):
    sums = -tf.cast(tf.cast(sums, tf.float64), tf.float32)
    sums = tf.stack([tf.concat([tf.pad(sums, [[1, 0]]), [1.0]], 0), tf.ones(5)])
    return tf.reduce_sum(tf.squeeze(tf.reshape(sums, [1, 2, 5])), 0)


def recurrence(x, w):
    steps = tf.TensorArray(tf.float32, 3).unstack(tf.transpose(x, [1, 0, 2]))

    def turn(i, state, outputs):
        state = tf.tanh(state @ w[:, :2] + steps.read(i))
        return state, outputs.write(i, state)

    return loop(turn, tf.zeros([size(x), 2]), tf.TensorArray(tf.float32, 3))[1].stack()


def partly_written(x):
    array = tf.TensorArray(tf.float32, 3, element_shape=x.shape).write(1, x)
    return array.stack(), array.read(0)


def unlike_entries(x, w):
    array = tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x).write(1, w)
    return array.read(0), array.read(1)


def growing(x):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, None]))
    turn = lambda i, state: (i + 1, tf.concat([state, x], 0))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, turn, (0, x), shapes)[1]


def stretching(x, w):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
    return tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s * x), (0, w), shapes)[1]


def branch(w, taken, other):
    return [tf.cond(w[0] * sign > 0, taken, other) for sign in (1, -1)]


case(
    "While Cast Neg Pad ConcatV2 Pack Squeeze Sum: linear in a sum",
    "a3",
    summed_in_loop(linear, [5]),
    cut="a",
    gradient=False,
)
case("Square: of a sum in a loop", "a3", summed_in_loop(tf.square, [3]), mixed="a")
case(
    "Cast: of a sum to integers in a loop",
    "a3",
    summed_in_loop(lambda sums: tf.cast(tf.cast(sums, tf.int32), tf.float32), [3]),
    mixed="a",
)
case(
    """While EmptyTensorList TensorListReserve TensorListFromTensor TensorListGetItem
    TensorListSetItem TensorListStack TensorListPushBack TensorListPopBack StridedSliceGrad""",
    "a32 23",
    recurrence,
    cut="a",
)
case("TensorListSetItem TensorListStack: entries never written", "ab", partly_written, cut="ab")
case("TensorListSetItem: unlike entries", "a3 23", unlike_entries, mixed="a", gradient=False)
case("TensorListFromTensor: a map", "ab", lambda x: tf.map_fn(tf.nn.softmax, x), mixed="a")
case("Cumsum: in a loop", "ab", lambda x: loop(lambda _, s: [tf.cumsum(s) / 4], x), "b", "a")
case("ConcatV2: rows that grow in a loop", "ab", growing, mixed="a", gradient=False)
case("Mul: state that stretches to the rows", "a3 13", stretching, mixed="a", gradient=False)
case(
    "While: in a loop",
    "ab b",
    lambda x, w: loop(lambda _, outer: loop(lambda _, s: [tf.sin(s * w)], outer), x),
    cut="a",
)
case(
    "Greater: ends a loop",
    "ab",
    lambda x: tf.while_loop(lambda s: tf.reduce_max(s) > 0.2, lambda s: [s / 2], [x]),
    mixed="a",
)
case(
    "If OptionalFromValue OptionalGetValue OptionalNone",
    "ab b",
    lambda x, w: branch(w, lambda: tf.sin(x * w) * x, lambda: tf.zeros_like(x) + w),
    cut="a",
)
case(
    "If: on the rows",
    "ab",
    lambda x: tf.cond(tf.reduce_mean(x) > 0, lambda: x * x, lambda: tf.exp(x)),
    cut="a",
)
case("If: rows or not", "a3 3", lambda x, w: branch(w, lambda: x, lambda: w[None]), mixed="a")
