"""Writes each of PyTorch's operators as ONNX operators that move and combine elements likewise.

They need compute the same values only where the proofs follow values: in arithmetic and masks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from asyncnnfw._proof.follow import table
from asyncnnfw._proof.rules.slicing import WHOLE

# ONNX's numbers for the types that the proofs tell apart.
_TYPES = {
    "float32": 1,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}


class Writer(Protocol):
    def emit(self, kind: str, inputs: Sequence[str], count: int = 1, **attributes: Any) -> Any:
        """Adds a node. Returns the name of its result, or a list if it has several."""

    def tensor(self, value: Any) -> str:
        """Names an operand, which may be a step's result, a number, an array or None."""

    def sizes(self, values: Sequence[Any]) -> str:
        """Names a vector of numbers, which may be symbolic."""


class Call:
    """One step, whose arguments are indexed by position or by name."""

    def __init__(self, writer: Writer, step: torch.fx.Node) -> None:
        self.emit, self.sizes, self._tensor = writer.emit, writer.sizes, writer.tensor
        self.name, self.value = _name(step.target), step.meta["val"]
        self.results = list(self.value) if isinstance(self.value, list | tuple) else [self.value]
        self.inputs = [
            x for x in tree_leaves((step.args, step.kwargs)) if isinstance(x, torch.fx.Node)
        ]
        self.arguments = {
            each.name: step.args[i]
            if i < len(step.args)
            else step.kwargs.get(each.name, each.default_value)
            for i, each in enumerate(step.target._schema.arguments)
        }

    def __getitem__(self, key: int | str) -> Any:
        return (
            list(self.arguments.values())[key] if isinstance(key, int) else self.arguments.get(key)
        )

    def operand(self, value: Any) -> str:
        is_half = self.results[0].dtype == torch.float16 and isinstance(value, float)
        return self._tensor(np.float16(value) if is_half and value == -65504 else value)

    def on(self, kind: str, *operands: Any, **attributes: Any) -> Any:
        """Adds a node. Its operands are arguments, or the names of earlier results."""
        names = [each if isinstance(each, str) else self.operand(each) for each in operands]
        return self.emit(kind, names, **attributes)

    def shape(self, key: int | str = 0) -> Sequence[Any]:
        return list(self[key].meta["val"].shape)

    @property
    def rank(self) -> int:
        return len(self.shape())

    def shaped(self, kind: str, x: Any) -> Any:
        return self.on(kind, x, self.sizes(self.value.shape), allowzero=1)

    def cast(self, x: Any) -> Any:
        return self.on("Cast", x, to=_TYPES.get(str(self.value.dtype).removeprefix("torch."), 0))

    def cut(self, x: Any, axis: int, start: Any, end: Any, step: Any = 1) -> Any:
        ends = start or 0, WHOLE if end is None else end, axis, step
        return self.on("Slice", x, *(self.sizes([each]) for each in ends))


Translation = Callable[[Call], Any]


def _name(target: Any) -> str:
    """Gives an operator that works in place the name of the one that does not."""
    name: str = target._schema.name.removeprefix("aten::")
    return name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")


def translation(target: Any) -> Translation | None:
    if not hasattr(target, "_schema"):
        return None
    if found := _TRANSLATIONS.get(_name(target)):
        return found
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return _pointwise if torch.Tag.pointwise in target.tags and not is_random else None


def translate(writer: Writer, step: torch.fx.Node) -> Any:
    """Returns the name of its result, or of each. Raises NotImplementedError if it is not known."""
    if not (how := translation(step.target)):
        raise NotImplementedError
    return how(Call(writer, step))


def _require(holds: object) -> None:
    if not holds:
        raise NotImplementedError


def _pointwise(c: Call, kind: str = "Pointwise") -> Any:
    _require(len(c.results) == 1)
    return c.on(kind, *c.inputs)


def _plain(kind: str, count: int) -> Translation:
    return lambda c: c.on(kind, *(c[i] for i in range(count)))


def _sum(c: Call) -> Any:
    a, b = (c[1], c[0]) if c.name == "rsub" else (c[0], c[1])
    kind = "Or" if c.value.dtype == torch.bool else "Add" if c.name == "add" else "Sub"
    return c.on(kind, a, b if c["alpha"] in (1, None) else c.on("Mul", b, c["alpha"]))


def _divide(c: Call) -> Any:
    quotient = c.on("Div", c.on("Cast", c[0], to=1), c[1])
    rounds = c["rounding_mode"] or c.name == "floor_divide"
    return c.on("Round", quotient) if rounds else quotient


def _logical(kind: str, count: int) -> Translation:
    return lambda c: _plain(kind, count)(c) if c.value.dtype == torch.bool else _pointwise(c)


def _where(c: Call) -> Any:
    _require(len(c.arguments) == 3)
    return c.cast(c.on("Where", c[0], c[1], c[2]))


def _convert(c: Call) -> Any:
    return c.cast(c[0]) if c.value.dtype != c[0].meta["val"].dtype else c.on("Identity", c[0])


def _dropout(c: Call) -> Any:
    _require(not c["train"] or c["p"] == 0)
    return c.on("Identity", c[0])


def _reshape(c: Call) -> Any:
    _require(c.value.dtype == c[0].meta["val"].dtype)
    if c.name == "squeeze":  # With a size of 1, a dynamic axis would be dropped too.
        _require(all(isinstance(c.shape()[axis], int) for axis in _listed("dim")(c) if c.rank))
    return c.shaped("Reshape", c[0])


def _transpose(c: Call) -> Any:
    order = list(range(c.rank))
    if c.name == "permute":
        order = c[1]
    elif c.rank > 1:
        a, b = (c[1], c[2]) if len(c.arguments) == 3 else (-1, -2)
        order[a], order[b] = order[b], order[a]
    return c.on("Transpose", c[0], perm=order)


def _filled(number: Callable[[Call], Any]) -> Translation:
    return lambda c: c.shaped("Expand", c.cast(number(c)))


def _count_up(c: Call) -> Any:
    start, step = c.arguments.get("start", 0), c.arguments.get("step", 1)
    return c.cast(c.on("Range", *(c.sizes([each]) for each in (start, c["end"], step))))


def _split(c: Call) -> Any:
    lengths = c.sizes([part.shape[c["dim"]] for part in c.results])
    return c.on("Split", c[0], lengths, count=len(c.results), axis=c["dim"])


def _concatenate(c: Call) -> Any:
    if c.name == "stack":
        parts = [c.on("Unsqueeze", part, axes=[c["dim"]]) for part in c[0]]
    else:  # An empty vector may join tensors of any rank, as where a cache begins.
        parts = [part for part in c[0] if part.meta["val"].dim() == c.value.dim()]
    return c.on("Concat", *parts, axis=c["dim"])


def _repeat(c: Call) -> Any:
    added = list(range(len(c[1]) - c.rank))
    return c.on("Tile", c.on("Unsqueeze", c[0], axes=added), c.sizes(c[1]))


def _index(c: Call) -> Any:
    axes = [axis for axis, each in enumerate(c[1]) if each is not None]
    given = [c[1][axis] for axis in axes]
    _require(not any(each.meta["val"].dtype in (torch.bool, torch.uint8) for each in given))
    if len(axes) == 1:
        return c.on("Gather", c[0], given[0], axis=axes[0])
    _require(axes == list(range(len(axes))))
    shape = c.sizes(c.value.shape[: c.value.dim() - c.rank + len(axes)])
    columns = [c.on("Unsqueeze", c.on("Expand", each, shape), axes=[-1]) for each in given]
    return c.on("GatherND", c[0], c.on("Concat", *columns, axis=-1))


def _put(c: Call) -> Any:
    """Follows x[mask] = number."""
    (mask, *others), number = c[1], c[2].meta["val"]
    _require(mask and not (others or c[3] or number.dim()) and mask.meta["val"].dtype == torch.bool)
    spread = c.on("Unsqueeze", mask, axes=list(range(mask.meta["val"].dim(), c.rank)))
    return c.cast(c.on("Where", spread, c[2], c[0]))


def _replace_slice(c: Call) -> Any:
    axis, part, start, end = c["dim"], c["src"], c["start"] or 0, c["end"]
    if c.name == "select_scatter":
        part, start = c.on("Unsqueeze", part, axes=[axis]), c["index"]
        _require(isinstance(start, int))
        end = start + 1 or None
    elif str(c.shape("src")) == str(c.shape()):
        return c.cast(part)
    _require(c["step"] in (1, None))
    before = [c.cut(c[0], axis, 0, start)] if start != 0 else []
    to_end = end is None or (isinstance(end, int) and end >= WHOLE)
    after = [] if to_end else [c.cut(c[0], axis, end, None)]
    return c.on("Concat", *before, part, *after, axis=axis)


def _product(c: Call) -> Any:
    """Follows addmm and baddbmm."""
    product = c.on("Mul", c.on("MatMul", c[1], c[2]), c["alpha"])
    return c.on("Add", product, c.on("Mul", c[0], c["beta"])) if c["beta"] != 0 else product


def _linear(c: Call) -> Any:
    product = c.on("MatMul", c[0], c.on("Transpose", c[1]))
    return product if c[2] is None else c.on("Add", product, c[2])


def _attention(c: Call) -> Any:
    _require(c["dropout_p"] == 0)
    kind = "Attention" if c["enable_gqa"] and c.rank == 4 else "SDPA"
    return c.on(kind, c[0], c[1], c[2], c["attn_mask"], is_causal=c["is_causal"])


def _layer_norm(c: Call) -> Any:
    _require(len(c.results) == 1)
    scale = 1.0 if c["weight"] is None else c["weight"]
    epsilon = 1e-7 if c["eps"] is None else c["eps"]
    return c.on("LayerNormalization", c[0], scale, c["bias"], axis=-len(c[1]), epsilon=epsilon)


def _batch_norm(c: Call) -> Any:
    operands = c[0], *(c[name] for name in ("weight", "bias", "running_mean", "running_var"))
    return c.on("BatchNormalization", *operands, training_mode=c["training"])


def _reduce(kind: str, c: Call) -> Any:
    axes = [c["dim"]] if isinstance(c["dim"], int) else c["dim"]
    return c.on(kind, c[0], axes=axes, keepdims=bool(c["keepdim"]))


def _reduction(kind: str) -> Translation:
    return lambda c: c.cast(_reduce(kind, c))


def _find_extreme(kind: str, c: Call) -> Any:
    _require(c["dim"] is not None)
    return c.on(kind, c[0], axis=c["dim"], keepdims=c["keepdim"])


def _extreme(c: Call) -> Any:
    kind = c.name.title()
    if "other" in c.arguments:
        return c.on(kind, c[0], c[1])
    value = _reduce(f"Reduce{kind}", c)
    return [value, _find_extreme(f"Arg{kind}", c)] if len(c.results) == 2 else value


def _any_or_all(c: Call) -> Any:
    axes = [c["dim"]] if isinstance(c["dim"], int) else c["dim"]
    kind = "ReduceMax" if c.name == "any" else "ReduceMin"
    return c.on(kind, c.on("Cast", c[0], to=9), axes=axes, keepdims=bool(c["keepdim"]))


def _norm(c: Call) -> Any:
    order = c.arguments.get("ord", c["p"])
    return _reduce("ReduceL2" if order is None or order in (1, 2) else "Reduce", c)


def _across(axes: Callable[[Call], Sequence[int]]) -> Translation:
    def how(c: Call) -> Any:
        own = list(axes(c))
        _require(all(result.dim() == c.rank for result in c.results) and len(c.results) <= 2)
        new = c.sizes([c.results[0].shape[axis] for axis in own])
        return c.on("Across", c[0], new, *c.inputs[1:], count=len(c.results), axes=own)

    return how


def _listed(key: str) -> Callable[[Call], Sequence[int]]:
    return lambda c: [c[key]] if isinstance(c[key], int) else c[key] or range(c.rank)


def _spatial(c: Call) -> range:
    """Reads the number of axes from a name such as max_pool2d."""
    return range(-int(next(letter for letter in c.name if letter.isdigit())), 0)


def _padded_axes(c: Call) -> list[int]:
    return sorted({-1 - i // 2 for i, amount in enumerate(c[1]) if amount != 0})


def _instance_norm(c: Call) -> Sequence[int]:
    _require(c["running_mean"] is None or not c["use_input_stats"])
    return range(1, c.rank)


def _recurrent(c: Call) -> Any:
    _require("batch_first" in c.arguments and c.rank == 3)
    states = c["hx"] if c.name == "lstm" else [c["hx"], None]
    axis, width = int(not c["batch_first"]), c.results[0].shape[2]
    return c.on(
        "Recurrent", c[0], *states, *c["params"], count=len(c.results), axis=axis, width=width
    )


_UNARY = "Abs Ceil Cos Erf Exp Floor IsNaN Log Neg Reciprocal Relu Sigmoid Sign Sin Sqrt Tanh"
_BINARY = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "maximum": "Max",
    "minimum": "Min",
    "mul": "Mul",
    "pow": "Pow",
    **dict.fromkeys(("bmm", "matmul", "mm"), "MatMul"),
}
_POOLS = " ".join(
    f"{kind}_pool{n}d" for kind in ("adaptive_avg", "adaptive_max", "avg", "max") for n in (1, 2, 3)
)
_RESIZES = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact2d upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""
_VIEWS = "_unsafe_view flatten reshape reshape_as squeeze unflatten unsqueeze view view_as"
_CONVOLUTIONS = (
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
)

_TRANSLATIONS: dict[str, Translation] = {
    **{kind.lower(): _plain(kind, 1) for kind in _UNARY.split()},
    **{name: _plain(kind, 2) for name, kind in _BINARY.items()},
    **table(
        ("add rsub sub", _sum),
        ("div floor_divide true_divide", _divide),
        ("ne", lambda c: c.on("Not", c.on("Equal", c[0], c[1]))),
        ("rsqrt", lambda c: c.on("Reciprocal", c.on("Sqrt", c[0]))),
        ("log1p", lambda c: c.on("Log", c.on("Add", c[0], 1.0))),
        ("square", lambda c: c.on("Pow", c[0], 2)),
        ("celu elu gelu hardswish leaky_relu mish selu silu", lambda c: _pointwise(c, "Gelu")),
        ("hardsigmoid relu6 softplus", lambda c: _pointwise(c, "Softplus")),
        ("__and__ bitwise_and logical_and", _logical("And", 2)),
        ("__or__ bitwise_or logical_or", _logical("Or", 2)),
        ("bitwise_not logical_not", _logical("Not", 1)),
        ("clamp clip hardtanh", _plain("Clip", 3)),
        ("clamp_min", _plain("Max", 2)),
        ("clamp_max", _plain("Min", 2)),
        ("where", _where),
        ("masked_fill", lambda c: c.cast(c.on("Where", c[1], c[2], c[0]))),
        ("_to_copy to type_as", _convert),
        ("alias clone contiguous detach lift_fresh_copy", _plain("Identity", 1)),
        ("alpha_dropout dropout feature_dropout", _dropout),
        (_VIEWS, _reshape),
        ("broadcast_to expand expand_as", lambda c: c.shaped("Expand", c[0])),
        ("mT permute swapaxes t transpose", _transpose),
        ("new_zeros zero zeros zeros_like", _filled(lambda _: 0)),
        ("new_ones ones ones_like", _filled(lambda _: 1)),
        ("full full_like new_full", _filled(lambda c: c["fill_value"])),
        ("copy fill", _filled(lambda c: c[1])),
        ("scalar_tensor", _filled(lambda c: c[0])),
        ("arange", _count_up),
        ("slice", lambda c: c.cut(c[0], c["dim"], c["start"], c["end"], c["step"])),
        ("select", lambda c: c.on("Gather", c[0], c["index"], axis=c["dim"])),
        (
            "unbind",
            lambda c: [c.on("Gather", c[0], i, axis=c["dim"]) for i in range(len(c.results))],
        ),
        ("chunk split split_with_sizes", _split),
        ("cat concat stack", _concatenate),
        ("repeat", _repeat),
        ("select_scatter slice_scatter", _replace_slice),
        ("embedding", _plain("Gather", 2)),
        ("index_select", lambda c: c.on("Gather", c[0], c["index"], axis=c["dim"])),
        ("gather", lambda c: c.on("GatherElements", c[0], c["index"], axis=c["dim"])),
        ("index", _index),
        ("index_put", _put),
        ("tril triu", lambda c: c.on("Trilu", c[0], c[1], upper=int(c.name == "triu"))),
        ("addmm baddbmm", _product),
        ("linear", _linear),
        ("einsum", lambda c: c.on("Einsum", *c[1], equation=c[0])),
        ("scaled_dot_product_attention", _attention),
        ("_softmax softmax", lambda c: c.on("Softmax", c[0], axis=c["dim"])),
        ("_log_softmax log_softmax", lambda c: c.on("LogSoftmax", c[0], axis=c["dim"])),
        ("layer_norm rms_norm", _layer_norm),
        ("batch_norm", _batch_norm),
        ("cumsum", lambda c: c.on("CumSum", c[0], c["dim"])),
        ("sum", _reduction("ReduceSum")),
        ("mean", _reduction("ReduceMean")),
        ("amax", _reduction("ReduceMax")),
        ("amin", _reduction("ReduceMin")),
        ("logsumexp", _reduction("ReduceLogSumExp")),
        ("prod", _reduction("Reduce")),
        ("std var", _reduction("Spread")),
        ("linalg_vector_norm norm", _norm),
        ("max min", _extreme),
        ("argmax", lambda c: _find_extreme("ArgMax", c)),
        ("argmin", lambda c: _find_extreme("ArgMin", c)),
        ("all any", _any_or_all),
        (_CONVOLUTIONS, _across(lambda c: range(1 - len(c.shape("weight")), 0))),
        (f"{_POOLS} {_RESIZES}", _across(_spatial)),
        ("group_norm prelu", _across(lambda c: range(1, c.rank))),
        ("instance_norm", _across(_instance_norm)),
        ("pixel_shuffle pixel_unshuffle", _across(lambda _: range(-3, 0))),
        ("constant_pad_nd pad", _across(_padded_axes)),
        ("argsort cumprod glu sort topk", _across(_listed("dim"))),
        ("flip roll", _across(_listed("dims"))),
        ("gru lstm rnn_relu rnn_tanh", _recurrent),
    ),
}
