"""ONNX's layers: convolutions, pools, products, normalizations, recurrence and quantization."""

from collections.abc import Sequence

from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Rule, table
from asyncnnfw._proof.operation import ImpossibleError, Operation, UnfollowedError
from asyncnnfw._proof.rules import combining, layers, moving
from asyncnnfw._proof.sizes import Size
from asyncnnfw._proof.values import Value


def _windows(op: Operation, spatial: Sequence[Size], kernel: Sequence[Size]) -> list[Size]:
    count = len(spatial)
    strides, dilations = (op.attribute(name) or [1] * count for name in ("strides", "dilations"))
    mode, pads = op.attribute("auto_pad", "NOTSET"), op.attribute("pads") or [0] * 2 * count
    totals = [None if mode.startswith("SAME") else pads[i] + pads[count + i] for i in range(count)]
    each = zip(spatial, kernel, strides, dilations, totals, strict=True)
    return [layers.window(*settings, op.attribute("ceil_mode")) for settings in each]


def _layer(op: Operation, x: Value, channels: Size | None, kernel: Sequence[Size]) -> Value:
    if op.attribute("channels_last") or op.node.kind.endswith("NhwcMaxPool"):
        spatial = _windows(op, x.shape[1:-1], kernel)
        return layers.each_row(op, x, *spatial, channels or x.shape[-1])
    return layers.each_row(op, x, channels or x.shape[1], *_windows(op, x.shape[2:], kernel))


def convolution(op: Operation, weights_at: int = 1) -> Value:
    x, weights = op.data(0), op.parameter(weights_at)
    if x.rank != weights.rank:
        raise ImpossibleError
    if not op.attribute("channels_last"):
        channels, needed = x.shape[1], sizes.product(weights.shape[1], op.attribute("group", 1))
        if not isinstance(channels, int) and isinstance(needed, int):
            op.around.wanted_sizes[channels] = needed
    return _layer(op, x, weights.shape[0], weights.shape[2:])


def _transposed_convolution(op: Operation) -> Value:
    x, weights = op.data(0), op.parameter(1)
    count = x.rank - 2
    strides, dilations = (op.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads = op.attribute("pads") or [0] * 2 * count
    extra = op.attribute("output_padding") or [0] * count
    spatial: list[Size] = []
    for i, (size, kernel) in enumerate(zip(x.shape[2:], weights.shape[2:], strict=True)):
        if op.attribute("output_shape") or op.attribute("auto_pad", "NOTSET").startswith("SAME"):
            spatial.append(sizes.unknown())
        else:
            rest = 1 + extra[i] - strides[i] - dilations[i] - pads[i] - pads[count + i]
            terms = sizes.product(size, strides[i]), sizes.product(kernel, dilations[i]), rest
            spatial.append(sizes.total(*terms))
    channels = sizes.product(weights.shape[1], op.attribute("group", 1))
    return layers.each_row(op, x, channels, *spatial)


def pool(op: Operation) -> list[Value]:
    return layers.with_indices(op, _layer(op, op.data(0), None, op.attribute("kernel_shape")))


def global_pool(op: Operation) -> Value:
    x = op.data(0)
    first = 1 if op.attribute("channels_last") else 2
    return combining.reduce(op, x, range(first, first + x.rank - 2), True)


def _rearrange_blocks(op: Operation) -> Value:
    x, block = op.data(0), op.attribute("blocksize")
    _, channels, *spatial = x.shape

    def divided(size: Size, by: int) -> Size:
        return sizes.quotient(size, by) or sizes.derived("div", size, by)

    if op.node.kind == "DepthToSpace":
        grown = (sizes.product(size, block) for size in spatial)
        return layers.each_row(op, x, divided(channels, block**2), *grown)
    shrunk = (divided(size, block) for size in spatial)
    return layers.each_row(op, x, sizes.product(channels, block**2), *shrunk)


def _affine_grid(op: Operation) -> Value:
    x, (batch, _, *spatial) = op.data(0), op.sizes(1)
    if x.rows and not moving.spells_rows(op, x.rows, batch, 1, 0):
        op.misaligns("has a fixed number of rows")
    elif batch != x.shape[0] and not x.rows:
        raise UnfollowedError
    return layers.each_row(op, x, *spatial, len(spatial))


def resample(op: Operation) -> Value:
    """Follows a layer that gives an image a new height and width."""
    return layers.each_row(op, op.data(0), op.data(0).shape[1], *sizes.unknowns(2))


def _columns_to_image(op: Operation) -> Value:
    channels = sizes.quotient(op.data(0).shape[1], sizes.product(*op.integers(2)))
    return layers.each_row(op, op.data(0), channels or sizes.unknown(), *op.sizes(1))


def _deformable_convolution(op: Operation) -> Value:
    batch = layers.batched(op, {0: 0, 2: 0, 4: 0})
    return layers.around(batch, (), (op.parameter(1).shape[0], *op.data(2).shape[2:]))


def _crop_or_pad(op: Operation) -> Value:
    x = op.data(0)
    for axis, size in zip(op.attribute("axes", range(x.rank)), op.sizes(1), strict=True):
        if size != x.shape[axis]:
            x = combining.reduce(op, x, [axis], True, size)
    return Value(x.shape, x.rows)


def gemm(op: Operation, b: int = 1, c: int = 2) -> Value:
    flips = op.attribute("transA"), op.attribute("transB")
    result = combining.matmul(op, op.data(0), op.data(b), *flips)
    result = combining.broadcast(op, [result, *op.all_data(c)])
    _doubt_scales(op, (), b)
    return result


def matmul(op: Operation, b: int = 1, scales_of_a: Sequence[int] = ()) -> Value:
    """`scales_of_a` are the operands that may have one entry for each row of the matrix."""
    _doubt_scales(op, scales_of_a, b)
    return combining.matmul(op, op.data(0), op.data(b))


def _doubt_scales(op: Operation, scales_of_a: Sequence[int], b: int) -> None:
    """Scales that go by a matrix's rows or columns may go by the places in the batch."""
    others = (i for i in range(1, len(op.inputs)) if i not in op.uses and i != b)
    for position in filter(op.has, others if op.parameter(b).rows else scales_of_a):
        if sizes.product(*op.parameter(position).shape) != 1:
            op.doubts("has a scale for each place in the batch")


def softmax(op: Operation, version: int | None = None) -> Value:
    x = op.data(0)
    if (version or op.node.version) >= 13:
        return combining.across(op, x, [op.attribute("axis", -1)])
    return combining.across(op, x, range(x.axis(op.attribute("axis", 1)), x.rank))


def _batch_normalization(op: Operation) -> list[Value]:
    x = op.data(0)
    if op.attribute("training_mode") or any(op.node.outputs[1:]):
        op.along(x, [0, *range(2, x.rank)], "takes its statistics from")
    if not op.attribute("spatial", 1):
        op.along(x, range(1, x.rank), "has its own parameters for each of")
    result = combining.per_channel(op, x, 1) if x.rank > 1 else Value(x.shape, x.rows)
    return [result, *[Value(x.shape[1:2])] * (len(op.node.outputs) - 1)]


def layer_normalization(op: Operation) -> list[Value]:
    x = op.data(0)
    axes = range(x.axis(op.attribute("axis", -1)), x.rank)
    op.along(x, axes, "normalizes across")
    statistics = combining.reduce(op, x, axes, True)
    return [combining.elementwise(op), statistics, statistics]


def across_features(op: Operation) -> Value:
    x = op.data(0)
    return combining.across(op, x, range(1, x.rank))


def _recurrent(op: Operation) -> list[Value]:
    x, weights = op.data(0), op.parameter(2)
    if x.rank != 3:
        raise ImpossibleError
    axis = 0 if op.attribute("layout") else 1
    batch = layers.batched(op, {0: axis, 4: 0, 5: axis, 6: axis})
    directions, hidden, length = weights.shape[0], weights.shape[2], x.shape[1 - axis]
    if axis == 0:
        state = layers.around(batch, (), (directions, hidden))
        return [layers.around(batch, (), (length, directions, hidden)), state, state]
    state = layers.around(batch, (directions,), (hidden,))
    return [layers.around(batch, (length, directions), (hidden,)), state, state]


def _attention(op: Operation) -> list[Value]:
    query, value = op.data(0), op.data(2)
    axes = {0: 0, 1: 0, 2: 0, 4: 0, 5: 0, 6: 0}
    if op.has(3) and op.parameter(3).rank == 4:
        axes[3] = 0
    batch = layers.batched(op, axes, may_share=[3])
    width = value.shape[-1]
    if query.rank == 3:
        all_heads = sizes.product(width, op.attribute("q_num_heads"))
        width = sizes.quotient(all_heads, op.attribute("kv_num_heads")) or sizes.unknown()
    return [layers.around(batch, (), (*query.shape[1:-1], width)), *caches(batch, 3)]


def caches(batch: Value, count: int) -> list[Value]:
    return [layers.around(batch, (), sizes.unknowns(3)) for _ in range(count)]


def _rotary_embedding(op: Operation) -> Value:
    axes = {0: 0, 3: 0} if op.has(3) else {0: 0, 1: 0, 2: 0}
    return layers.around(layers.batched(op, axes, may_share=[1, 2, 3]), (), op.data(0).shape[1:])


def quantize(op: Operation) -> Value:
    x = op.data(0)
    labels = range(x.rank)
    operands: list[tuple[Value, combining.Labels]] = [(x, labels)]
    for parameter in op.all_data(1, 2):
        if op.attribute("block_size"):
            axis = x.axis(op.attribute("axis", 1))
            op.along(x, [axis], "shares a scale among")
            operands.append((parameter, ["blocks" if i == axis else i for i in labels]))
        elif parameter.shape not in ((), (1,)):
            operands.append((parameter, [x.axis(op.attribute("axis", 1))]))
    return combining.combine(op, operands, labels)


def _quantize_dynamically(op: Operation) -> list[Value]:
    layers.quantizes_dynamically(op)
    return [combining.unary(op), Value(()), Value(())]


def _mean_and_variance(op: Operation) -> Value:
    return combining.across(op, op.data(0), op.attribute("axes", [0, 2, 3]))


RULES: dict[str, Rule] = table(
    ("Conv ConvInteger", convolution),
    ("QLinearConv", lambda op: convolution(op, 3)),
    ("ConvTranspose", _transposed_convolution),
    ("AveragePool LpPool MaxPool", pool),
    ("GlobalAveragePool GlobalLpPool GlobalMaxPool", global_pool),
    ("DepthToSpace SpaceToDepth", _rearrange_blocks),
    ("GridSample", layers.grid_sample),
    ("AffineGrid", _affine_grid),
    ("Col2Im", _columns_to_image),
    ("DeformConv", _deformable_convolution),
    ("CenterCropPad", _crop_or_pad),
    ("Crop", resample),
    ("ImageScaler", lambda op: combining.per_channel(op, op.data(0), 1)),
    ("Affine ParametricSoftplus Scale ScaledTanh", combining.unary),
    ("STFT", lambda op: layers.each_row(op, op.data(0), *sizes.unknowns(2), 2)),
    ("BlackmanWindow HammingWindow HannWindow", lambda op: Value(tuple(op.sizes(0)))),
    ("MelWeightMatrix", lambda op: Value((sizes.unknown(), *op.sizes(0)))),
    ("Gemm", gemm),
    ("MatMul", matmul),
    ("MatMulInteger", lambda op: matmul(op, 1, [2])),
    ("QLinearMatMul", lambda op: matmul(op, 3, [1, 2, 6, 7])),
    ("Hardmax LogSoftmax Softmax", softmax),
    ("BatchNormalization", _batch_normalization),
    ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", layer_normalization),
    ("GroupNormalization InstanceNormalization LRN", across_features),
    ("LpNormalization", lambda op: combining.across(op, op.data(0), [op.attribute("axis", -1)])),
    ("MeanVarianceNormalization", _mean_and_variance),
    ("GRU LSTM RNN", _recurrent),
    ("Attention", _attention),
    ("RotaryEmbedding", _rotary_embedding),
    ("DequantizeLinear QuantizeLinear", quantize),
    ("DynamicQuantizeLinear", _quantize_dynamically),
)
