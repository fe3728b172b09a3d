"""The operators of `ai.onnx.ml`, and those that ONNX Runtime's optimizers and quantizers write."""

from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Rule, table
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules import combining, indexing, layers, moving
from asyncnnfw._proof.rules import onnx_layers as network
from asyncnnfw._proof.sizes import Size
from asyncnnfw._proof.values import Value


def _each_sample(op: Operation, *rest: Size, position: int = 0) -> Value:
    """Follows an operator that takes a matrix of samples, or else one sample as a vector."""
    x = op.data(position)
    return layers.each_row(op, x if x.rank > 1 else moving.unsqueeze(op, x, [0]), *rest)


def _count(op: Operation, *names: str) -> Size:
    return next((len(found) for name in names if (found := op.attribute(name))), sizes.unknown())


def _classifier(op: Operation) -> list[Value]:
    classes = _count(op, "classlabels_ints", "classlabels_int64s", "classlabels_strings")
    if classes == 1 or op.node.kind.endswith("SVMClassifier"):
        classes = sizes.unknown()
    return [_each_sample(op), _each_sample(op, classes)]


def _regressor(op: Operation) -> Value:
    return _each_sample(op, op.attribute("n_targets") or op.attribute("targets", 1))


def _per_feature(op: Operation) -> Value:
    x = op.data(0)
    names = "scale", "offset", "imputed_value_floats", "imputed_value_int64s"
    if any(len(op.attribute(name, ())) > 1 for name in names):
        _each_sample(op)
    return Value(x.shape, x.rows)


def _normalizer(op: Operation) -> Value:
    _each_sample(op)
    return combining.unary(op)


def _extract_features(op: Operation) -> Value:
    x, indices = op.data(0), op.data(1)
    flat = moving.reshape(op, Value(indices.shape, indices.rows), [sizes.product(*indices.shape)])
    result = indexing.gather(op, x, flat, -1)
    return moving.unsqueeze(op, result, [0]) if x.rank == 1 else result


def _one_hot_encoder(op: Operation) -> Value:
    x = op.data(0)
    return Value((*x.shape, _count(op, "cats_int64s", "cats_strings")), x.rows)


def _feature_vectorizer(op: Operation) -> Value:
    for position, value in enumerate(op.all_data()):
        if value.rank < 2:
            return _each_sample(op, sizes.unknown(), position=position)
    batch = layers.batched(op, dict.fromkeys(range(len(op.inputs)), 0))
    return layers.around(batch, (), [sum(op.attribute("inputdimensions"))])


def _fused_convolution(op: Operation) -> Value:
    return combining.broadcast(op, [network.convolution(op), *op.all_data(3)])


def _fused_matmul(op: Operation) -> Value:
    def operand(position: int, name: str) -> Value:
        value = op.data(position)
        order = [*range(1, value.rank - 1), 0, value.rank - 1]
        return moving.transpose(op, value, order) if op.attribute(f"transBatch{name}") else value

    flips = op.attribute("transA"), op.attribute("transB")
    return combining.matmul(op, operand(0, "A"), operand(1, "B"), *flips)


def _packed_matmul(op: Operation) -> Value:
    return combining.reduce(op, op.data(0), [-1], True, op.attribute("N"))


def _integer_matmul(op: Operation) -> Value:
    return combining.broadcast(op, [network.matmul(op, 1, [2, 4]), *op.all_data(6)])


def _dynamic_matmul(op: Operation) -> Value:
    layers.quantizes_dynamically(op)
    return network.matmul(op)


def _dynamic_recurrent(op: Operation) -> Value:
    layers.quantizes_dynamically(op)
    raise UnfollowedError


def _skip_normalization(op: Operation) -> list[Value]:
    total = combining.across(op, combining.broadcast(op, op.all_data(0, 1)), [-1])
    statistics = combining.reduce(op, total, [-1], True)
    return [total, statistics, statistics, total]


def _embed_and_normalize(op: Operation) -> list[Value]:
    batch = layers.batched(op, {0: 0, 1: 0, 7: 0, 8: 0}, may_share=[8])
    embedded = layers.around(batch, (), (op.data(0).shape[1], op.parameter(2).shape[1]))
    return [embedded, batch, embedded]


def _attention(op: Operation) -> list[Value]:
    quantized = op.node.kind.endswith("QAttention")
    axes = {0: 0, 5: 0, 8: 1} if quantized else {0: 0, 3: 0, 4: 1, 5: 0}
    batch = layers.batched(op, axes, may_share=[] if quantized else [5])
    widths = op.attribute("qkv_hidden_sizes") or [sizes.quotient(op.parameter(1).shape[1], 3)]
    output = layers.around(batch, (), (op.data(0).shape[1], widths[-1] or sizes.unknown()))
    return [output, layers.around(batch, [2], sizes.unknowns(3))]


def _multi_head_attention(op: Operation) -> list[Value]:
    batch = layers.batched(op, dict.fromkeys((0, 1, 2, 4, 5, 6, 7), 0), may_share=[5])
    if op.has(9):
        op.along(batch, [0], "reads its cache from among")
    plain = op.has(2) and op.data(2).rank == 3
    width = op.data(2).shape[2] if plain else sizes.unknown()
    return [layers.around(batch, (), (op.data(0).shape[1], width)), *network.caches(batch, 3)]


def _group_query_attention(op: Operation) -> list[Value]:
    batch = layers.batched(op, dict.fromkeys((0, 1, 2, 3, 4, 5, 9, 10), 0), may_share=[10])
    positions = op.has(9) and op.data(9).rows
    if positions and not positions.uniform and op.attribute("do_rotary"):
        # ONNX Runtime 1.32 counts on from the very first of them, unless there is a past.
        op.mixes("gives every prompt the first row's positions", "export it without position_ids")
    _, length, width = op.data(0).shape
    if not op.has(1):  # The query, key and value are packed in one tensor.
        heads = op.attribute("num_heads")
        each = sizes.quotient(width, heads + 2 * op.attribute("kv_num_heads"))
        width = sizes.product(each or sizes.unknown(), heads)
    return [layers.around(batch, (), (length, width)), *network.caches(batch, 3)]


def _rotary_embedding(op: Operation) -> Value:
    if op.attribute("is_packed_batching"):
        raise UnfollowedError
    batch = layers.batched(op, {0: 0, 1: 0}, may_share=[1])
    return layers.around(batch, (), op.data(0).shape[1:])


def _gather_blocks(op: Operation) -> Value:
    result = indexing.gather(op, op.parameter(0), op.data(1), op.attribute("gather_axis", 0))
    # Bytes may each hold several of the table's entries.
    return combining.reduce(op, result, [-1], True, sizes.unknown())


def _quantized_concat(op: Operation) -> Value:
    parts = op.all_data(*range(2, len(op.inputs), 3))
    return moving.concatenate(op, parts, op.attribute("axis"))


def _reorder_channels(op: Operation) -> Value:
    x = op.data(0)
    if op.attribute("channels_last"):
        return layers.of_unknown_sizes(op)
    return layers.each_row(op, x, op.attribute("channels") or sizes.unknown(), *x.shape[2:])


RULES: dict[str, Rule] = {
    **table(
        ("Binarizer CategoryMapper LabelEncoder", combining.unary),
        ("Imputer Scaler", _per_feature),
        ("Normalizer", _normalizer),
        ("LinearClassifier SVMClassifier TreeEnsembleClassifier", _classifier),
        ("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", _regressor),
        ("ArrayFeatureExtractor", _extract_features),
        ("OneHotEncoder", _one_hot_encoder),
        ("FeatureVectorizer", _feature_vectorizer),
        ("ZipMap", _each_sample),
        prefix="ai.onnx.ml:",
    ),
    **table(
        ("Gelu MurmurHash3 QuickGelu QLinearLeakyRelu QLinearSigmoid", combining.unary),
        ("BiasAdd BiasGelu FastGelu", combining.elementwise),
        ("QLinearAdd QLinearMul", combining.on_operands(0, 3)),
        ("QLinearWhere", combining.on_operands(0, 1, 4)),
        ("DequantizeLinear QuantizeLinear", network.quantize),
        ("QLinearConcat", _quantized_concat),
        ("QLinearSoftmax", lambda op: network.softmax(op, op.attribute("opset"))),
        ("FusedConv", _fused_convolution),
        ("QLinearConv", lambda op: network.convolution(op, 3)),
        ("NhwcMaxPool QLinearAveragePool", network.pool),
        ("QLinearGlobalAveragePool", network.global_pool),
        ("FusedGemm", network.gemm),
        ("QGemm", lambda op: network.gemm(op, 3, 6)),
        ("FusedMatMul TransposeMatMul", _fused_matmul),
        ("MatMulBnb4 MatMulNBits", _packed_matmul),
        ("MatMulIntegerToFloat", _integer_matmul),
        ("DynamicQuantizeMatMul", _dynamic_matmul),
        ("DynamicQuantizeLSTM", _dynamic_recurrent),
        ("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_normalization),
        ("EmbedLayerNormalization", _embed_and_normalize),
        ("GroupNorm", network.across_features),
        ("Attention QAttention", _attention),
        ("MultiHeadAttention", _multi_head_attention),
        ("GroupQueryAttention", _group_query_attention),
        ("RotaryEmbedding", _rotary_embedding),
        ("GatherBlockQuantized", _gather_blocks),
        ("CDist", lambda op: combining.matmul(op, op.data(0), op.data(1), False, True)),
        ("MatMulInteger16", network.matmul),
        ("Inverse Trilu", combining.across_matrix),
        ("ExpandDims", lambda op: moving.unsqueeze(op, op.data(0), op.integers(1))),
        ("GatherND", lambda op: indexing.gather_nd(op, op.data(0), op.data(1))),
        ("GridSample", layers.grid_sample),
        ("Range", moving.count_up),
        ("CropAndResize", layers.refuses("picks among the rows")),
        ("Unique", layers.sized_by_values),
        prefix="com.microsoft:",
    ),
    **table(
        ("Conv", _fused_convolution),
        ("AveragePool MaxPool", network.pool),
        ("GlobalAveragePool GlobalMaxPool", network.global_pool),
        ("ReorderInput ReorderOutput", _reorder_channels),
        ("Upsample", network.resample),
        prefix="com.microsoft.nchwc:",
    ),
}
