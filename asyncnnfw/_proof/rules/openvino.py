"""The common operators of OpenVINO IR. Its attributes are all text."""

from collections.abc import Callable, Sequence

from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Rule, table
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules import combining, indexing, layers, moving, slicing
from asyncnnfw._proof.rules import openvino_control as control
from asyncnnfw._proof.rules.arithmetic import arithmetic, cast, cast_like
from asyncnnfw._proof.values import Value

CAST_KINDS = {"i32": "i", "i64": "i", "f32": "f", "f64": "f", "boolean": "b"}


def flag(op: Operation, name: str) -> bool:
    return op.attribute(name, "").lower() in ("true", "1")


def _numbers(op: Operation, name: str) -> list[int]:
    return [int(part) for part in op.attribute(name, "").split(",") if part.strip()]


def _axis(op: Operation, default: int = 0) -> int:
    return int(op.attribute("axis", default))


def _by_numpy(rule: Callable[[Operation], Value]) -> Rule:
    def checked(op: Operation) -> Value:
        if op.attribute("auto_broadcast", "numpy").lower() not in ("numpy", "none"):
            raise UnfollowedError
        return rule(op)

    return checked


def _windows(op: Operation, x: Value, kernel: Sequence[sizes.Size]) -> list[sizes.Size]:
    mode = op.attribute("auto_pad", "explicit")
    pads = zip(_numbers(op, "pads_begin"), _numbers(op, "pads_end"), strict=True)
    totals = [None if mode.startswith("same") else sum(pair) * (mode != "valid") for pair in pads]
    dilations = _numbers(op, "dilations") or [1] * len(kernel)
    each = zip(x.shape[2:], kernel, _numbers(op, "strides"), dilations, totals, strict=True)
    ceil = op.attribute("rounding_type", "floor") != "floor"
    return [layers.window(*settings, ceil) for settings in each]


def _convolution(op: Operation) -> Value:
    x, shape = op.data(0), op.parameter(1).shape
    channels = sizes.product(*shape[: len(shape) - x.rank + 1])  # Groups come first, if any.
    return layers.each_row(op, x, channels, *_windows(op, x, shape[2 - x.rank :]))


def _pool(op: Operation) -> list[Value]:
    x = op.data(0)
    return layers.with_indices(
        op, layers.each_row(op, x, x.shape[1], *_windows(op, x, _numbers(op, "kernel")))
    )


def _reduce(how: Callable[..., Value]) -> Rule:
    return lambda op: how(op, op.data(0), op.integers(1), flag(op, "keep_dims"))


def _across(verb: str, axes_at: int = 1) -> Rule:
    return lambda op: combining.across(op, op.data(0), op.integers(axes_at), verb)


def _cumulative_sum(op: Operation) -> Value:
    return combining.across(
        op, op.data(0), op.integers(1) if op.has(1) else [0], "accumulates across"
    )


def _reshape(op: Operation) -> Value:
    x, target = op.data(0), op.sizes(1)
    if flag(op, "special_zero"):
        target = [x.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    return moving.reshape(op, x, target)


def _broadcast(op: Operation) -> Value:
    if op.attribute("mode", "numpy").lower() not in ("numpy", "bidirectional"):
        raise UnfollowedError
    return moving.expand(op, op.data(0), op.sizes(1))


def slices(op: Operation) -> list[slicing.Cut]:
    starts = op.sizes(1)
    axes = op.integers(4) if op.has(4) else range(len(starts))
    return list(zip(axes, starts, op.sizes(2), op.sizes(3), strict=True))


def _slice(op: Operation) -> Value:
    x = op.data(0)
    for axis, start, end, step in slices(op):
        x = slicing.cut(op, x, axis, start, slicing.slice_end(op, x, x.axis(axis), end), step)
    return x


def slice_masks(op: Operation) -> list[int]:
    names = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"
    return [sum(bit << i for i, bit in enumerate(_numbers(op, name))) for name in names]


def _pad(op: Operation) -> Value:
    return slicing.pad(op, op.data(0), list(zip(op.sizes(1), op.sizes(2), strict=True)))


def _gather(op: Operation) -> Value:
    batch_axes = int(op.attribute("batch_dims", 0))
    return indexing.gather(op, op.data(0), op.data(1), op.integers(2)[0], batch_axes)


def _matmul(op: Operation) -> Value:
    flips = flag(op, "transpose_a"), flag(op, "transpose_b")
    return combining.matmul(op, op.data(0), op.data(1), *flips)


def _parametric_relu(op: Operation) -> Value:
    x, slope = op.data(0), op.data(1)
    if slope.rank == 1 and x.rank > 1 and slope.shape[0] == x.shape[1]:
        slope = moving.unsqueeze(op, slope, range(1, x.rank - 1))
    return combining.broadcast(op, [x, slope])


def _interpolate(op: Operation) -> Value:
    x, by_size = op.data(0), op.attribute("shape_calculation_mode") == "sizes"
    # Version 4 takes both sizes and scales, and version 11 only those that it uses.
    both = op.node.version == 4
    axes = op.integers(2 + both) if op.has(2 + both) else range(x.rank)
    if both:
        op.use(2 if by_size else 1, "shape")
    given = op.sizes(2 if both and not by_size else 1)
    if any(_numbers(op, "pads_begin") + _numbers(op, "pads_end")):
        raise UnfollowedError
    return layers.resize(op, axes, given, 1 if by_size else None, op.attribute("mode") != "nearest")


def _transposed_convolution(op: Operation) -> Value:
    x, shape = op.data(0), op.parameter(1).shape
    channels = shape[1] if len(shape) == x.rank else sizes.product(shape[0], shape[2])
    return layers.each_row(op, x, channels, *sizes.unknowns(x.rank - 2))


def _adaptive_pool(op: Operation) -> list[Value]:
    """The places of maxima count from the start of their own channel."""
    x = op.data(0)
    return [layers.each_row(op, x, x.shape[1], *op.sizes(1))] * 2


def _recurrent(states: int) -> Rule:
    def rule(op: Operation) -> list[Value]:
        batch = layers.batched(op, dict.fromkeys(range(states + 2), 0))
        (_, length, _), (_, directions, hidden) = op.data(0).shape, op.data(1).shape
        state = layers.around(batch, (), (directions, hidden))
        return [layers.around(batch, (), (directions, length, hidden)), state, state]

    return rule


def _fourier(op: Operation) -> Value:
    """A last axis of 2 holds complex numbers, and the axes are counted without it."""
    x = op.data(0)
    real = x if op.node.kind == "RDFT" else combining.reduce(op, x, [-1], False)
    for axis in op.integers(1):
        real = combining.reduce(op, real, [axis], True, sizes.unknown())
    return real if op.node.kind == "IRDFT" else Value((*real.shape, 2), real.rows)


def _reverse(op: Operation) -> Value:
    axes = op.integers(1)
    if op.attribute("mode") == "mask":
        axes = [axis for axis, reverses in enumerate(axes) if reverses]
    return combining.across(op, op.data(0), axes, "reverses")


def _reverse_sequence(op: Operation) -> Value:
    axes = int(op.attribute("seq_axis", 1)), int(op.attribute("batch_axis", 0))
    return indexing.reverse_sequence(op, *axes)


def _scatter_update(op: Operation) -> Value:
    data, indices, updates = op.data(0), op.parameter(1), op.data(2)
    axis = data.axis(*op.integers(3))
    op.along(data, [axis], "writes across")
    labels = [*range(axis), *range(-indices.rank, 0), *range(axis + 1, data.rank)]
    operands = [(data, range(data.rank)), (updates, labels)]
    result = combining.combine(op, operands, range(data.rank), broadcasts=False)
    return Value(result.shape, result.rows)


def _gather_nd(op: Operation) -> Value:
    batch_axes = int(op.attribute("batch_dims", 0))
    if batch_axes > 1:  # One version folds them into one.
        raise UnfollowedError
    return indexing.gather_nd(op, op.data(0), op.data(1), batch_axes)


_UNARY = """
    Acos Acosh Asin Asinh Atan Atanh BitwiseNot Bucketize Clamp Cos Cosh Elu Erf Exp Gelu HSigmoid
    HSwish HardSigmoid IsFinite IsInf IsNaN Log Mish ReLU Relu Round Selu Sigmoid Sign Sin Sinh
    SoftPlus SoftSign Sqrt Swish Tan Tanh
"""
_ELEMENTWISE = "BitwiseAnd BitwiseOr BitwiseXor FakeQuantize LogicalXor Power SquaredDifference Xor"
_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogicalAnd ReduceLogicalOr ReduceMax ReduceMean ReduceMin ReduceSum"
)
_SUPPRESSION = "NonMaxSuppression NMSRotated MatrixNms MulticlassNms DetectionOutput"
ARITHMETIC = {
    "Abs": "abs",
    "Add": "add",
    "Ceiling": "ceil",
    "Divide": "div",
    "Equal": "eq",
    "Floor": "floor",
    "FloorMod": "mod",
    "Greater": "gt",
    "GreaterEqual": "ge",
    "Less": "lt",
    "LessEqual": "le",
    "LogicalAnd": "and",
    "LogicalNot": "not",
    "LogicalOr": "or",
    "Maximum": "max",
    "Minimum": "min",
    "Mod": "mod",
    "Multiply": "mul",
    "Negative": "neg",
    "NotEqual": "ne",
    "Select": "where",
    "Subtract": "sub",
}

RULES: dict[str, Rule] = {
    **{kind: _by_numpy(arithmetic(name)) for kind, name in ARITHMETIC.items()},
    **table(
        (_UNARY, combining.unary),
        (_ELEMENTWISE, _by_numpy(combining.elementwise)),
        ("PReLU", _parametric_relu),
        (
            "Convert",
            lambda op: cast(op, CAST_KINDS.get(op.attribute("destination_type"), "other")),
        ),
        ("ConvertLike", cast_like),
        ("Identity", moving.identity),
        ("Convolution GroupConvolution", _convolution),
        ("AvgPool MaxPool", _pool),
        ("BatchNormInference", lambda op: combining.per_channel(op, op.data(0), 1)),
        ("MatMul", _matmul),
        ("Einsum", lambda op: combining.einsum(op, op.attribute("equation"))),
        ("LogSoftmax SoftMax Softmax", lambda op: combining.across(op, op.data(0), [_axis(op, 1)])),
        ("LRN MVN NormalizeL2", _across("normalizes across")),
        ("CumSum", _cumulative_sum),
        ("Roll", _across("rolls", axes_at=2)),
        (_REDUCTIONS, _reduce(combining.reduce)),
        ("ReduceProd", _reduce(combining.multiply_all)),
        ("TopK", lambda op: combining.top(op, op.data(0), _axis(op), *op.sizes(1))),
        ("ShapeOf", moving.shape_of),
        ("Range", moving.count_up),
        ("Reshape", _reshape),
        ("Squeeze", lambda op: moving.squeeze(op, op.data(0), op.option("", 1))),
        ("Unsqueeze", lambda op: moving.unsqueeze(op, op.data(0), op.integers(1))),
        ("Transpose", lambda op: moving.transpose(op, op.data(0), op.integers(1))),
        ("Broadcast", _broadcast),
        ("Tile", lambda op: moving.tile(op, op.data(0), op.sizes(1))),
        ("Concat", lambda op: moving.concatenate(op, op.all_data(), _axis(op))),
        ("Slice", _slice),
        ("StridedSlice", lambda op: slicing.strided_slice(op, slice_masks(op))),
        ("Split", lambda op: slicing.split(op, op.data(0), op.integers(1)[0], None)),
        ("VariadicSplit", lambda op: slicing.split(op, op.data(0), op.integers(1)[0], op.sizes(2))),
        ("Pad", _pad),
        ("Gather", _gather),
        (
            "GatherElements",
            lambda op: indexing.gather_elements(op, op.data(0), op.data(1), _axis(op)),
        ),
        ("GatherND", _gather_nd),
        ("ScatterUpdate", _scatter_update),
        ("DFT IDFT IRDFT RDFT", _fourier),
        ("Reverse", _reverse),
        ("ReverseSequence", _reverse_sequence),
        (
            "ShuffleChannels",
            lambda op: combining.across(op, op.data(0), [_axis(op, 1)], "shuffles"),
        ),
        ("Inverse", combining.across_matrix),
        ("GridSample", layers.grid_sample),
        ("ScatterNDUpdate", lambda op: indexing.scatter_nd(op, *op.all_data())),
        ("ScatterElementsUpdate", lambda op: indexing.scatter_elements(op, *op.integers(3))),
        ("OneHot", lambda op: indexing.one_hot(op, op.data(0), _axis(op))),
        ("Interpolate", _interpolate),
        ("ConvolutionBackpropData GroupConvolutionBackpropData", _transposed_convolution),
        ("AdaptiveAvgPool AdaptiveMaxPool", _adaptive_pool),
        ("GroupNormalization", lambda op: layers.each_row(op, op.data(0), *op.data(0).shape[1:])),
        ("DepthToSpace SpaceToDepth", layers.of_unknown_sizes),
        ("GRUSequence RNNSequence", _recurrent(1)),
        ("LSTMSequence", _recurrent(2)),
        ("ScaledDotProductAttention", lambda op: combining.attention(op, flag(op, "causal"))),
        ("NonZero Unique", layers.sized_by_values),
        (_SUPPRESSION, layers.refuses("gives one list of boxes for all the rows")),
        ("ROIAlign ROIPooling", layers.refuses("picks among the rows")),
    ),
    **control.RULES,
}
