"""Each format's rules for padding. Any other operator must treat each place alone."""

from collections.abc import Callable, Mapping

from asyncnnfw._proof.follow import table
from asyncnnfw._proof.operation import UnfollowedError
from asyncnnfw._proof.padding import along, attention, bounds, moving
from asyncnnfw._proof.padding.bounds import Bounds
from asyncnnfw._proof.padding.elementwise import (
    arithmetic,
    bitwise,
    cast,
    cast_like,
    clip,
    elementwise,
    triangle,
    with_parameters,
)
from asyncnnfw._proof.padding.follow import PaddingRule, Step
from asyncnnfw._proof.padding.values import Padded
from asyncnnfw._proof.rules import combining, onnx, openvino
from asyncnnfw._proof.rules.slicing import WHOLE

_REDUCTIONS = {
    "ReduceL1": "norm",
    "ReduceL2": "norm",
    "ReduceLogicalAnd": "min",
    "ReduceLogicalOr": "max",
    "ReduceLogSumExp": "logsumexp",
    "ReduceMax": "max",
    "ReduceMean": "mean",
    "ReduceMin": "min",
    "ReduceSum": "sum",
    "ReduceSumSquare": "norm",
}
_ONNX_CASTS = onnx.CAST_KINDS | {10: "half", 16: "half"}
_IR_CASTS = openvino.CAST_KINDS | {"f16": "half", "bf16": "half"}


def _tame(op: Step) -> list[Padded]:
    return op.apart(bounds.tame(*(value.bounds for value in op.operands())))


def _reductions(axes: Callable[[Step], list[int]]) -> dict[str, PaddingRule]:
    return {
        kind: lambda op, name=name: along.reduce(op, name, axes(op))  # type: ignore[misc]
        for kind, name in _REDUCTIONS.items()
    }


def _matmul(
    op: Step, a: Padded, b: Padded, flip_a: object = False, flip_b: object = False
) -> Padded:
    own_a, own_b, result = combining.matmul_labels(a, b, flip_a, flip_b)
    return along.contract(op, [(a, own_a), (b, own_b)], result)


def _integer_matmul(b: int, zero_of_a: int, zero_of_b: int) -> PaddingRule:
    def rule(op: Step) -> Padded:
        if any(op.inputs[i].folds for i in range(1, len(op.inputs)) if i != b and op.has(i)):
            raise UnfollowedError
        a = along.less_zero_point(op, 0, zero_of_a)
        result = _matmul(op, a, along.less_zero_point(op, b, zero_of_b))
        result.bounds = bounds.tame(result.bounds)
        return result

    return rule


def _einsum(op: Step) -> Padded:
    terms, result = combining.einsum_labels(op.operands(), op.attribute("equation"))
    return along.contract(op, list(zip(op.operands(), terms, strict=True)), result)


def _fused_matmul(op: Step) -> Padded:
    if op.attribute("transBatchA") or op.attribute("transBatchB"):
        raise UnfollowedError
    a, b = op.operands()
    result = _matmul(op, a, b, op.attribute("transA"), op.attribute("transB"))
    result.bounds = bounds.multiply(result.bounds, Bounds.of(op.attribute("alpha", 1)))
    return result


def _softmax(op: Step) -> Padded:
    (x,), old = op.operands(0), op.node.version < 13
    axis = x.axis(op.attribute("axis", 1 if old else -1))
    return along.softmax(op, range(axis, x.rank if old else axis + 1), "Log" in op.node.kind)


def _layer_normalization(op: Step) -> list[Padded]:
    x, scale, *shift = op.operands()
    axes = range(x.axis(op.attribute("axis", -1)), x.rank)
    known = bounds.multiply(along.normalized(x, axes, op.attribute("epsilon", 1e-5)), scale.overall)
    first, *others = op.apart(bounds.add(known, shift[0].overall) if shift else known)
    return [first, *(Padded.like(other, other.folds) for other in others)]


def _dequantized(x: Bounds, scale: Bounds, zero: Bounds = bounds.ZERO) -> Bounds:
    return bounds.multiply(bounds.subtract(x, zero), scale)


def _constant(op: Step) -> Padded:
    return Padded.of_plain(op.shapes()[0])


def _identity(op: Step) -> Padded:
    result = moving.reshape(op)
    result.constant = op.inputs[0].constant
    return result


def _ir_strided_slice(op: Step) -> Padded | list[Padded]:
    from_start, to_end, *others = openvino.slice_masks(op)
    steps = op.sizes(3)
    if any(others) or not all(isinstance(step, int) and step > 0 for step in steps):
        return moving.copies(op)
    cuts = [
        (i, 0 if from_start >> i & 1 else start, WHOLE if to_end >> i & 1 else end, step)
        for i, (start, end, step) in enumerate(zip(op.sizes(1), op.sizes(2), steps, strict=True))
    ]
    return moving.cut(op, cuts)


def _ir_gather(op: Step) -> Padded:
    return moving.gather(op, op.integers(2)[0], int(op.attribute("batch_dims", 0)))


def _ir_matmul(op: Step) -> Padded:
    a, b = op.operands()
    return _matmul(op, a, b, openvino.flag(op, "transpose_a"), openvino.flag(op, "transpose_b"))


def _ir_normalization(op: Step) -> list[Padded]:
    (x,), epsilon = op.operands(0), float(op.attribute("eps"))
    if op.node.kind == "MVN" and not openvino.flag(op, "normalize_variance"):
        return _tame(op)
    return op.apart(along.normalized(x, op.integers(1), epsilon))


_KEEP_ZERO = elementwise(bounds.keeps_zero, 0)
_SHARED: dict[str, PaddingRule] = {
    **{
        kind: arithmetic(kind.lower())
        for kind in "Cos Erf Exp IsNaN Log Relu Round Sigmoid Sign Sin Sqrt Tanh".split()  # noqa: SIM905
    },
    **table(
        ("Elu Gelu Mish Selu Swish", _KEEP_ZERO),
        ("HardSigmoid", _tame),
        ("BitwiseAnd", bitwise("and")),
        ("BitwiseOr", bitwise("or")),
        ("BitwiseNot", bitwise("not")),
        ("Identity", _identity),
        ("Reshape Squeeze Unsqueeze", moving.reshape),
        ("Transpose", moving.transpose),
        ("Split Tile", moving.copies),
        ("GatherElements", moving.gather_elements),
        ("Concat", moving.concatenate),
        ("Range", moving.count_up),
        ("GatherND", moving.gather_nd),
        ("Einsum", _einsum),
    ),
}

_QUANTIZING: dict[str, PaddingRule] = {
    "QuantizeLinear": with_parameters(bounds.quantized),
    "DequantizeLinear": with_parameters(_dequantized),
}

ONNX: dict[str, PaddingRule] = {
    **_SHARED,
    **_QUANTIZING,
    **{kind: arithmetic(name) for kind, name in onnx.ARITHMETIC.items()},
    **_reductions(onnx.reduced_axes),
    **table(
        ("Pow", arithmetic("pow")),
        ("Reciprocal", arithmetic("reciprocal")),
        ("Celu HardSwish LeakyRelu Softsign", _KEEP_ZERO),
        ("Mean PRelu Sum Xor", elementwise(bounds.tame)),
        ("BatchNormalization Gemm Softplus", _tame),
        ("Clip", clip),
        ("Cast", lambda op: cast(op, _ONNX_CASTS.get(op.attribute("to"), ""))),
        ("CastLike", cast_like),
        ("Dropout", lambda op: moving.copies(op)[:1]),
        ("Constant", _constant),
        ("ConstantOfShape", moving.fill),
        ("Shape Size", moving.shape_of),
        ("Flatten", moving.reshape),
        ("Expand", moving.expand),
        ("Slice", lambda op: moving.cut(op, onnx.slices(op))),
        ("Gather", lambda op: moving.gather(op, op.attribute("axis", 0))),
        ("Trilu", triangle),
        (
            "ArgMax ArgMin",
            lambda op: along.reduce(op, op.node.kind.lower(), [op.attribute("axis", 0)]),
        ),
        ("CumSum", lambda op: along.accumulate(op, op.attribute("reverse"))),
        ("LogSoftmax Softmax", _softmax),
        ("MatMul", lambda op: _matmul(op, *op.operands())),
        ("MatMulInteger", _integer_matmul(1, 2, 3)),
        ("QLinearMatMul", _integer_matmul(3, 2, 5)),
        ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_normalization),
        ("Attention", lambda op: attention.scaled_dot_product(op, op.attribute("is_causal"))),
        ("RotaryEmbedding", attention.rotate),
    ),
    **table(
        *_QUANTIZING.items(),
        ("BiasGelu FastGelu Gelu QuickGelu BiasAdd", elementwise(bounds.tame)),
        ("QLinearAdd QLinearMul", elementwise(bounds.tame, 0, 3)),
        ("SkipLayerNormalization SkipSimplifiedLayerNormalization", _tame),
        ("FusedGemm QGemm MatMulBnb4 MatMulNBits GatherBlockQuantized", _tame),
        ("QLinearLeakyRelu QLinearSigmoid", _tame),
        ("FusedMatMul TransposeMatMul", _fused_matmul),
        ("MatMulIntegerToFloat", _integer_matmul(1, 4, 5)),
        ("Attention QAttention", attention.packed),
        ("MultiHeadAttention", attention.multi_head),
        ("EmbedLayerNormalization", attention.embed),
        ("RotaryEmbedding", attention.rotate),
        prefix="com.microsoft:",
    ),
}

OPENVINO: dict[str, PaddingRule] = {
    **_SHARED,
    **{kind: arithmetic(name) for kind, name in openvino.ARITHMETIC.items()},
    **_reductions(lambda op: op.integers(1)),
    **table(
        ("Power", arithmetic("pow")),
        ("ReLU", arithmetic("relu")),
        ("HSwish SoftSign", _KEEP_ZERO),
        ("BatchNormInference HSigmoid PReLU SoftPlus", _tame),
        ("LogicalXor SquaredDifference Xor", elementwise(bounds.tame)),
        ("FakeQuantize", elementwise(bounds.fake_quantized)),
        ("Clamp", clip),
        ("Convert", lambda op: cast(op, _IR_CASTS.get(op.attribute("destination_type"), ""))),
        ("ConvertLike", cast_like),
        ("ShapeOf", moving.shape_of),
        ("Broadcast", moving.expand),
        ("VariadicSplit", moving.copies),
        ("Slice", lambda op: moving.cut(op, openvino.slices(op))),
        ("StridedSlice", _ir_strided_slice),
        ("Gather", _ir_gather),
        ("CumSum", lambda op: along.accumulate(op, openvino.flag(op, "reverse"))),
        (
            "LogSoftmax SoftMax Softmax",
            lambda op: along.softmax(op, [int(op.attribute("axis", 1))], "Log" in op.node.kind),
        ),
        ("MatMul", _ir_matmul),
        ("MVN NormalizeL2", _ir_normalization),
        (
            "ScaledDotProductAttention",
            lambda op: attention.scaled_dot_product(op, openvino.flag(op, "causal"), plain=[4]),
        ),
    ),
}

ATEN: dict[str, PaddingRule] = {
    **ONNX,
    "Across": _tame,
    "Pointwise": elementwise(lambda *_: bounds.ANY),
    "Spread": with_parameters(lambda x: bounds.tame(x, result=Bounds.of(0, bounds.LARGE))),
    "SDPA": ONNX["Attention"],
    "Sizes": lambda op: Padded.like(op.shapes()[0], (), bounds.ORDINARY),
}

BY_FORMAT: Mapping[str, Mapping[str, PaddingRule]] = {
    "aten": ATEN,
    "onnx": ONNX,
    "openvino": OPENVINO,
}
