"""ONNX's own operators, other than its layers and control flow."""

from collections.abc import Callable

from asyncnnfw._models.graph import Constant
from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Rule, table
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules import combining, indexing, layers, moving, slicing
from asyncnnfw._proof.rules import onnx_control as control
from asyncnnfw._proof.rules import onnx_extensions as extensions
from asyncnnfw._proof.rules import onnx_layers as network
from asyncnnfw._proof.rules import onnx_text as text
from asyncnnfw._proof.rules.arithmetic import arithmetic, cast, cast_like
from asyncnnfw._proof.values import Value, objects

CAST_KINDS = {1: "f", 6: "i", 7: "i", 9: "b", 11: "f"}  # By ONNX's number for the type.


def _constant(op: Operation) -> Value:
    (value,) = map(op.attribute, op.node.attributes)
    if isinstance(value, Constant):
        return Value.of_constant(value)
    listed = isinstance(value, list)
    if any(isinstance(item, str) for item in (value if listed else [value])):
        return Value((len(value),) if listed else ())
    return Value.of(objects(value) if listed else value)


def _constant_of_shape(op: Operation) -> Value:
    value = op.attribute("value")
    array = value and value.read()
    return moving.fill(op.sizes(0), None if array is None else array.item())


def _dropout(op: Operation) -> list[Value]:
    if op.has(2) and op.integers(2) != [0]:
        raise UnfollowedError
    return [combining.unary(op)] * 2


def reduced_axes(op: Operation) -> list[int]:
    rank = 0 if op.attribute("noop_with_empty_axes") else op.parameter(0).rank
    return list(op.option("axes", 1) or range(rank))


def _reduce(how: Callable[..., Value]) -> Rule:
    return lambda op: how(op, op.data(0), reduced_axes(op), op.attribute("keepdims", 1))


def _find_extreme(op: Operation) -> Value:
    axis, keep = op.attribute("axis", 0), op.attribute("keepdims", 1)
    return combining.find_extreme(op, op.data(0), axis, keep)


def _top(op: Operation) -> list[Value]:
    (count,) = op.sizes(1) if op.has(1) else [op.attribute("k")]
    return combining.top(op, op.data(0), op.attribute("axis", -1), count)


def _reshape(op: Operation) -> Value:
    x, target = op.data(0), op.sizes(1)
    if not op.attribute("allowzero"):
        target = [x.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    return moving.reshape(op, x, target, 1)


def _flatten(op: Operation) -> Value:
    x, axis = op.data(0), op.attribute("axis", 1)
    return moving.reshape(op, x, [sizes.product(*x.shape[:axis]), sizes.product(*x.shape[axis:])])


def slices(op: Operation) -> list[slicing.Cut]:
    starts = op.sizes(1) if op.has(1) else op.attribute("starts")
    ends = op.sizes(2) if op.has(2) else op.attribute("ends")
    axes = op.option("axes", 3) or range(len(starts))
    steps = op.sizes(4) if op.has(4) else [1] * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(op: Operation) -> Value:
    x = op.data(0)
    for i, (axis, start, end, step) in enumerate(slices(op)):
        end = slicing.slice_end(op, x, x.axis(axis), end, i) if op.has(2) else end
        x = slicing.cut(op, x, axis, start, end, step)
    return x


def _split(op: Operation) -> list[Value]:
    lengths = op.sizes(1) if op.has(1) else op.attribute("split")
    return slicing.split(op, op.data(0), op.attribute("axis", 0), lengths or None)


def _pad(op: Operation) -> Value:
    x, pads = op.data(0), op.sizes(1) if op.has(1) else op.attribute("pads")
    axes = op.integers(3) if op.has(3) else range(x.rank)
    amounts = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        amounts[axis] = before, after
    return slicing.pad(op, x, amounts)


def _resize(op: Operation) -> Value:
    x = op.data(0)
    if op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        op.doubts("may crop the rows")
    axes = [x.axis(axis) for axis in op.attribute("axes", range(x.rank))]
    by_size = op.has(3) and op.parameter(3).shape != (0,)
    if by_size and op.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        op.along(x, axes, "takes its scale from the number of")
        raise UnfollowedError
    place = 3 if by_size else 1 if op.node.version < 11 or op.node.kind == "Upsample" else 2
    given = op.sizes(place) if op.has(place) else op.attribute("scales")
    blends = op.attribute("mode", "nearest") != "nearest" or op.attribute("antialias")
    return layers.resize(op, axes, given, place if by_size else None, blends)


def _reverse_sequence(op: Operation) -> Value:
    return indexing.reverse_sequence(
        op, op.attribute("time_axis", 0), op.attribute("batch_axis", 1)
    )


def _compress(op: Operation) -> Value:
    x, axis = op.data(0), op.attribute("axis")
    if axis is None or op.parameter(1).rows:
        return layers.sized_by_values(op)
    return combining.reduce(op, x, [axis], True, sizes.unknown())


def _fourier(op: Operation) -> Value:
    default = op.attribute("axis", 1 if op.node.version < 20 else -2)
    (axis,) = op.integers(2) if op.has(2) else [default]
    x = combining.reduce(op, op.data(0), [axis], True, sizes.unknown())
    return combining.reduce(op, x, [-1], True, sizes.unknown())


def _loss(op: Operation) -> Value:
    if op.attribute("reduction", "mean") != "none":
        op.along(op.data(0), [0], "reduces across")
    raise UnfollowedError


def _indexed(rule: Callable[..., Value], attribute: str) -> Rule:
    return lambda op: rule(op, op.data(0), op.data(1), op.attribute(attribute, 0))


def _by_place(op: Operation) -> Value:
    return combining.per_channel(op, combining.per_channel(op, op.data(0), -1), -2)


_UNARY = """
    Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Cos Cosh Elu Erf Exp Expm1 Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Reciprocal RegexFullMatch Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
"""
_REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum
    ReduceSumSquare
"""
_ARITHMETIC = "Abs Add And Ceil Div Floor Max Min Mod Mul Neg Not Or Sub Where"
ARITHMETIC = {
    **{kind: kind.lower() for kind in _ARITHMETIC.split()},
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
}

RULES: dict[str, Rule] = {
    **{kind: arithmetic(name) for kind, name in ARITHMETIC.items()},
    **table(
        (_UNARY, combining.unary),
        ("BitShift BitwiseAnd BitwiseOr BitwiseXor Mean Pow PRelu", combining.elementwise),
        ("Clip StringConcat Sum Xor", combining.elementwise),
        ("Identity", moving.identity),
        ("Cast", lambda op: cast(op, CAST_KINDS.get(op.attribute("to"), "other"))),
        ("CastLike", cast_like),
        ("Dropout", _dropout),
        ("Constant", _constant),
        ("ConstantOfShape", _constant_of_shape),
        ("Range", moving.count_up),
        ("Shape", lambda op: moving.shape_of(op, op.attribute("start", 0), op.attribute("end"))),
        ("Size", lambda op: Value.of(sizes.product(*op.use(0, "shape").shape))),
        (_REDUCTIONS, _reduce(combining.reduce)),
        ("ReduceProd", _reduce(combining.multiply_all)),
        ("ArgMax ArgMin", _find_extreme),
        ("TopK", _top),
        ("CumSum CumProd LogCumSumExp", combining.accumulate),
        ("Det", lambda op: combining.reduce(op, op.data(0), [-2, -1], False)),
        ("DFT", _fourier),
        ("Einsum", lambda op: combining.einsum(op, op.attribute("equation"))),
        ("Trilu EyeLike", _by_place),
        ("Reshape", _reshape),
        ("Flatten", _flatten),
        ("Squeeze", lambda op: moving.squeeze(op, op.data(0), op.option("axes", 1))),
        ("Unsqueeze", lambda op: moving.unsqueeze(op, op.data(0), op.option("axes", 1))),
        ("Transpose", lambda op: moving.transpose(op, op.data(0), op.attribute("perm"))),
        ("Expand", lambda op: moving.expand(op, op.data(0), op.sizes(1))),
        ("Tile", lambda op: moving.tile(op, op.data(0), op.sizes(1))),
        ("Concat", lambda op: moving.concatenate(op, op.all_data(), op.attribute("axis"))),
        ("Slice", _slice),
        ("Split", _split),
        ("Pad", _pad),
        ("Resize Upsample", _resize),
        ("ReverseSequence", _reverse_sequence),
        ("Gather", _indexed(indexing.gather, "axis")),
        ("GatherElements", _indexed(indexing.gather_elements, "axis")),
        ("GatherND", _indexed(indexing.gather_nd, "batch_dims")),
        ("ScatterND", lambda op: indexing.scatter_nd(op, *op.all_data())),
        (
            "Scatter ScatterElements",
            lambda op: indexing.scatter_elements(op, op.attribute("axis", 0)),
        ),
        ("OneHot", lambda op: indexing.one_hot(op, op.data(0), op.attribute("axis", -1))),
        ("Compress", _compress),
        ("NonZero Unique NonMaxSuppression", layers.sized_by_values),
        ("RoiAlign MaxRoiPool", layers.refuses("picks among the rows")),
        ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", _loss),
    ),
    **network.RULES,
    **control.RULES,
    **text.RULES,
    **extensions.RULES,
}
