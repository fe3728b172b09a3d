"""The operators of TFLite and circle. Attributes have the names of the schema's option fields.

An operator that quantizes its input as it runs needs no rule of its own. Each engine finds a scale
for each place on the first axis of a convolution, and for each vector of a matrix product.
"""

from collections.abc import Callable, Sequence
from typing import Any

from asyncnnfw._models.graph import Graph
from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Paths, Rule, table
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules import combining, control, indexing, layers, moving, slicing
from asyncnnfw._proof.rules.arithmetic import arithmetic, cast
from asyncnnfw._proof.sizes import Size
from asyncnnfw._proof.values import Value, objects

_VALID = 1  # The other kind of padding keeps the size.


def _layer(op: Operation, kernel: Sequence[Size], channels: Size) -> Value:
    x = op.data(0)
    padding = 0 if op.attribute("padding") == _VALID else None
    spatial = [
        layers.window(
            size, k, op.attribute(f"stride{d}"), op.attribute(f"dilation{d}Factor") or 1, padding
        )
        for size, k, d in zip(x.shape[1:-1], kernel, "DHW"[-len(kernel) :], strict=True)
    ]
    return layers.each_row(op, x, *spatial, channels)


def _convolution(kernel: slice, channels: int) -> Rule:
    def rule(op: Operation) -> Value:
        shape = op.parameter(1).shape
        return _layer(op, shape[kernel], shape[channels])

    return rule


def _pool(op: Operation) -> Value:
    kernel = op.attribute("filterHeight"), op.attribute("filterWidth")
    return _layer(op, kernel, op.data(0).shape[-1])


def _transposed_convolution(op: Operation) -> Value:
    x, (batch, *rest) = op.data(2), op.sizes(0)
    if batch != x.shape[0] and not isinstance(batch, int):
        raise UnfollowedError
    if x.rows and not moving.spells_rows(op, x.rows, batch, 0, 0):
        op.doubts("has a fixed number of rows, which only some engines overlook")
    return layers.each_row(op, x, *rest)


def _fully_connected(op: Operation) -> Value:
    x, (units, width) = op.data(0), op.parameter(1).shape
    if not op.attribute("keepNumDims"):
        x = moving.reshape(op, x, [-1, width])
    return combining.reduce(op, x, [-1], True, units)


def _batch_matmul(op: Operation) -> Value:
    return combining.matmul(op, op.data(0), op.data(1), op.attribute("adjX"), op.attribute("adjY"))


def _recurrent(*states: int) -> Rule:
    """The reader makes each variable operand, at these positions, a further result."""

    def rule(op: Operation) -> list[Value]:
        if len(op.node.outputs) != 1 + len(states):
            raise UnfollowedError
        x, axis = op.data(0), int(op.attribute("timeMajor", False))
        batch = layers.batched(op, {0: axis} | dict.fromkeys(states, 0))
        after = [layers.around(batch, (), op.data(i).shape[1:]) for i in states]
        width = after[0].shape[1]
        if op.node.kind == "SVDF":
            width = op.parameter(1).shape[0] // op.attribute("rank")
        return [layers.around(batch, x.shape[:axis], (*x.shape[axis + 1 : -1], width)), *after]

    return rule


def _reshape(op: Operation) -> Value:
    x = op.data(0)
    by_operand = op.has(1) and op.parameter(1).rank == 1
    target = op.sizes(1) if by_operand else list(op.attribute("newShape", []))
    # Given more rows than the file declares, onert stretches a leading 1. Other engines refuse.
    spelled = target[:1] == [1] and all(isinstance(n, int) and n > 0 for n in target)
    if x.rows and spelled and op.around.fixed_rows == 1:
        target[0] = -1
    return moving.reshape(op, x, target)


def _reduce(how: Callable[..., Value]) -> Rule:
    return lambda op: how(op, op.data(0), op.integers(1), op.attribute("keepDims"))


def _select(op: Operation) -> Value:
    condition, *choices = op.all_data()
    if condition.rank == 1 < choices[0].rank:
        condition = moving.unsqueeze(op, condition, range(1, choices[0].rank))
        return combining.broadcast(op, [condition, *choices])
    return arithmetic("where")(op)


def _pack(op: Operation) -> Value:
    axis = op.attribute("axis", 0)
    return moving.concatenate(op, [moving.unsqueeze(op, x, [axis]) for x in op.all_data()], axis)


def _unpack(op: Operation) -> list[Value]:
    x, axis = op.data(0), op.attribute("axis", 0)
    op.along(x, [axis], "picks among")
    return [moving.squeeze(op, part, [axis]) for part in slicing.split(op, x, axis, None)]


def _slice(op: Operation) -> Value:
    x = op.data(0)
    for axis, (start, size) in enumerate(zip(op.sizes(1), op.sizes(2), strict=True)):
        end = slicing.WHOLE if size == -1 else sizes.total(start, size)
        x = slicing.cut(op, x, axis, start, slicing.slice_end(op, x, axis, end))
    return x


def _strided_slice(op: Operation) -> Value:
    if op.attribute("offset"):
        raise UnfollowedError
    names = "beginMask", "endMask", "ellipsisMask", "newAxisMask", "shrinkAxisMask"
    return slicing.strided_slice(op, [op.attribute(name, 0) for name in names])


def _pad(op: Operation) -> Value:
    amounts = op.sizes(1)
    return slicing.pad(op, op.data(0), list(zip(amounts[::2], amounts[1::2], strict=True)))


def _resize(op: Operation) -> Value:
    x = op.data(0)
    return layers.each_row(op, x, *op.sizes(1), x.shape[3])


def _rearrange_blocks(op: Operation) -> Value:
    x, block = op.data(0), op.attribute("blockSize")
    _, *spatial, channels = x.shape
    grows, shrinks = sizes.product, sizes.quotient
    space, depth = (grows, shrinks) if op.node.kind == "DEPTH_TO_SPACE" else (shrinks, grows)
    rest = [*(space(size, block) for size in spatial), depth(channels, block**2)]
    return layers.each_row(op, x, *(size or sizes.unknown() for size in rest))


def _blocks_and_batch(op: Operation) -> Value:
    """Dilated convolutions are written by moving blocks into the batch, and back again."""
    x, blocks, edges = op.data(0), op.integers(1), op.integers(2)
    count, into_batch = sizes.product(*blocks), op.node.kind == "SPACE_TO_BATCH_ND"
    op.along(x, range(1, x.rank), "works across")
    shape: list[Any] = list(x.shape)
    for i, block in enumerate(blocks):
        size, edge = shape[i + 1], edges[2 * i] + edges[2 * i + 1]
        if into_batch:
            shape[i + 1] = sizes.quotient(sizes.total(size, edge), block) or sizes.unknown()
        else:
            shape[i + 1] = sizes.total(sizes.product(size, block), -edge)
    scale = sizes.product if into_batch else sizes.quotient
    shape[0], rows = scale(shape[0], count) or sizes.unknown(), None
    if x.rows and (outer := scale(x.rows.outer, count)):
        rows = x.rows._replace(outer=outer, uniform=False)
    return Value(tuple(shape), rows)


def _broadcast_shapes(op: Operation) -> Value:
    a, b = op.sizes(0), op.sizes(1)
    padded = ([1] * (max(len(a), len(b)) - len(shape)) + shape for shape in (a, b))
    return Value.of(objects([sizes.common(m, n) for m, n in zip(*padded, strict=True)]))


def _gather(op: Operation) -> Value:
    axis, batch_axes = op.attribute("axis", 0), op.attribute("batchDims", 0)
    return indexing.gather(op, op.data(0), op.data(1), axis, batch_axes)


def _fourier(op: Operation) -> Value:
    x = combining.reduce(op, op.data(0), [-2], True, op.sizes(1)[0])
    return combining.reduce(op, x, [-1], True, sizes.unknown())


def _reverse_sequence(op: Operation) -> Value:
    return indexing.reverse_sequence(op, op.attribute("seqDim", 0), op.attribute("batchDim", 0))


def _diagonal_matrix(op: Operation) -> Value:
    x = combining.across(op, op.data(0), [-1], "works across")
    return Value((*x.shape, x.shape[-1]), x.rows)


def _set_diagonal(op: Operation) -> Value:
    x = combining.across_matrix(op)
    labels = range(x.rank)
    operands = [(x, labels), (op.data(1), [*labels[:-2], "diagonal"])]
    return combining.combine(op, operands, labels, broadcasts=False)


def _update_slice(op: Operation) -> Value:
    """An update that is as long as its axis starts at 0 there, whatever start it is given."""
    x, update = op.all_data(0, 1)
    labels = range(x.rank)
    operands = [(x, labels), (update, labels)]
    rows = combining.combine(op, operands, labels, broadcasts=False).rows
    return Value(x.shape, rows and rows._replace(uniform=False))


def _subgraph(op: Operation, attribute: str) -> Graph:
    if (graph := op.around.function(str(op.attribute(attribute, 0)))) is None:
        raise UnfollowedError
    return graph


def _if(op: Operation) -> Paths:
    arguments = [op.use(position, "passed") for position in range(1, len(op.inputs))]
    branches = _subgraph(op, "thenSubgraphIndex"), _subgraph(op, "elseSubgraphIndex")
    return control.branch(op, *branches, arguments)


def _while(op: Operation) -> list[Value]:
    def turn(state: list[Value]) -> list[Value]:
        control.decide(op, *control.run_once(op, _subgraph(op, "condSubgraphIndex"), state))
        return control.run_once(op, _subgraph(op, "bodySubgraphIndex"), state)

    return control.loop(op, [op.use(i, "passed") for i in range(len(op.inputs))], turn)


_UNARY = """
    COMPLEX_ABS COS DENSIFY DEQUANTIZE ELU EXP FAKE_QUANT GELU HARD_SWISH IMAG LEAKY_RELU LOG
    LOGISTIC QUANTIZE REAL RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH
    BUCKETIZE ZEROS_LIKE
"""
_ELEMENTWISE = "ADD_N ATAN2 BITWISE_XOR POW PRELU RIGHT_SHIFT SQUARED_DIFFERENCE"
_ARITHMETIC = {
    **{name: name.lower() for name in ["ABS", "ADD", "CEIL", "DIV", "FLOOR", "MUL", "NEG", "SUB"]},
    **{f"LOGICAL_{name}": name.lower() for name in ("AND", "NOT", "OR")},
    "FLOOR_DIV": "floordiv",
    "FLOOR_MOD": "mod",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
    "SELECT_V2": "where",
}
_SEGMENTS = " ".join(f"UNSORTED_SEGMENT_{name}" for name in ("MAX", "MIN", "PROD", "SUM"))
_NORMALIZATIONS = "SOFTMAX LOG_SOFTMAX L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION"
_SUPPRESSION = "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 custom:TFLite_Detection_PostProcess"


def _unless_fused(rule: Rule) -> Rule:
    """A fused activation would change the numbers that the rule follows."""
    plain = combining.elementwise
    return lambda op: plain(op) if op.attribute("fusedActivationFunction") else rule(op)


RULES: dict[str, Rule] = {
    **{kind: _unless_fused(arithmetic(name)) for kind, name in _ARITHMETIC.items()},
    **table(
        (_UNARY, combining.unary),
        (_ELEMENTWISE, combining.elementwise),
        ("SELECT", _select),
        ("CAST", lambda op: cast(op, op.attribute("kind"))),
        ("CONV_2D", _convolution(slice(1, 3), 0)),
        ("DEPTHWISE_CONV_2D", _convolution(slice(1, 3), 3)),
        ("CONV_3D", _convolution(slice(0, 3), 4)),
        ("TRANSPOSE_CONV CONV_3D_TRANSPOSE", _transposed_convolution),
        ("AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D", _pool),
        ("FULLY_CONNECTED", _fully_connected),
        ("BATCH_MATMUL", _batch_matmul),
        (_NORMALIZATIONS, lambda op: combining.across(op, op.data(0), [-1])),
        ("INSTANCE_NORM", lambda op: layers.each_row(op, op.data(0), *op.data(0).shape[1:])),
        ("MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN SUM", _reduce(combining.reduce)),
        ("REDUCE_PROD", _reduce(combining.multiply_all)),
        (
            "ARG_MAX ARG_MIN",
            lambda op: combining.find_extreme(op, op.data(0), op.integers(1)[0], False),
        ),
        ("TOPK_V2", lambda op: combining.top(op, op.data(0), -1, *op.sizes(1))),
        ("CUMSUM", combining.accumulate),
        ("REVERSE_V2", lambda op: combining.across(op, op.data(0), op.integers(1), "reverses")),
        ("REVERSE_SEQUENCE", _reverse_sequence),
        ("MATRIX_DIAG", _diagonal_matrix),
        ("MATRIX_SET_DIAG", _set_diagonal),
        ("DYNAMIC_UPDATE_SLICE", _update_slice),
        ("RFFT2D", _fourier),
        ("SHAPE", moving.shape_of),
        ("RANK", lambda op: Value.of(op.use(0, "shape").rank)),
        ("FILL", lambda op: moving.fill(op.sizes(0))),
        ("RANGE", moving.count_up),
        ("RESHAPE", _reshape),
        ("SQUEEZE", lambda op: moving.squeeze(op, op.data(0), op.attribute("squeezeDims"))),
        ("EXPAND_DIMS", lambda op: moving.unsqueeze(op, op.data(0), op.integers(1))),
        ("TRANSPOSE", lambda op: moving.transpose(op, op.data(0), op.integers(1))),
        ("BROADCAST_TO", lambda op: moving.expand(op, op.data(0), op.sizes(1))),
        ("BROADCAST_ARGS", _broadcast_shapes),
        ("TILE", lambda op: moving.tile(op, op.data(0), op.sizes(1))),
        (
            "CONCATENATION",
            lambda op: moving.concatenate(op, op.all_data(), op.attribute("axis", 0)),
        ),
        ("PACK", _pack),
        ("UNPACK", _unpack),
        ("SPLIT", lambda op: slicing.split(op, op.data(1), op.integers(0)[0], None)),
        ("SPLIT_V", lambda op: slicing.split(op, op.data(0), op.integers(2)[0], op.sizes(1))),
        ("SLICE", _slice),
        ("STRIDED_SLICE", _strided_slice),
        ("PAD PADV2 MIRROR_PAD", _pad),
        ("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", _resize),
        ("DEPTH_TO_SPACE SPACE_TO_DEPTH", _rearrange_blocks),
        ("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", _blocks_and_batch),
        ("GATHER", _gather),
        ("GATHER_ND", lambda op: indexing.gather_nd(op, op.data(0), op.data(1))),
        ("EMBEDDING_LOOKUP", lambda op: indexing.gather(op, op.data(1), op.data(0), 0)),
        ("ONE_HOT", lambda op: indexing.one_hot(op, op.data(0), op.attribute("axis", 0))),
        ("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", _recurrent(18, 19)),
        ("RNN UNIDIRECTIONAL_SEQUENCE_RNN SVDF", _recurrent(4)),
        ("IF", _if),
        ("WHILE", _while),
        ("UNIQUE WHERE", layers.sized_by_values),
        (_SUPPRESSION, layers.refuses("compares boxes across the rows, or in the first row only")),
        (
            f"SEGMENT_SUM SCATTER_ND SPARSE_TO_DENSE {_SEGMENTS}",
            layers.refuses("lets one row write to another's place"),
        ),
    ),
}
