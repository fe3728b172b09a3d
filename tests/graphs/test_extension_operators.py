"""The rules for operators that ONNX's own test cases leave out, against the engines."""

import numpy as np
import pytest
from onnx import helper, load_from_string
from support import ml_models
from support.onnx_models import graph, node, tensor_type
from support.proofs import analysis_of, assert_rows_apart, count_apart, stock

random = np.random.default_rng(0)
OPSETS = [
    helper.make_opsetid(*each) for each in (("", 20), ("com.microsoft", 1), ("ai.onnx.ml", 3))
]


def normal(*shape):
    return random.standard_normal(shape, np.float32)


class Input:
    """Its rows are on the axis that is "n". Integers are drawn from `values`."""

    def __init__(self, *shape, dtype=np.float32, values=None):
        self.shape, self.dtype, self.values = shape, dtype, values
        self.axis = shape.index("n")

    def row(self, number):
        shape = [1 if size == "n" else size for size in self.shape]
        if self.values is None:
            return (normal(*shape) * (1 + number)).astype(self.dtype)
        if np.prod(shape) == 1:
            return np.full(shape, self.values[number % len(self.values)], self.dtype)
        return random.choice(self.values, shape).astype(self.dtype)


def integers(*shape, values=(0, 1, 1), dtype=np.int32):
    return Input(*shape, dtype=dtype, values=values)


class Case:
    """`results` has the name of each output, or its name and type."""

    def __init__(self, kind, *operands, results=("y",), **attributes):
        domain, _, self.kind = kind.rpartition(":")
        names = ["" if each is None else f"x{i}" for i, each in enumerate(operands)]
        given = {name: each for name, each in zip(names, operands, strict=True) if name}
        self.inputs = {name: each for name, each in given.items() if isinstance(each, Input)}
        constants = {name: each for name, each in given.items() if name not in self.inputs}
        domain = {"ms": "com.microsoft", "ml": "ai.onnx.ml"}.get(domain, domain)
        step = helper.make_node(self.kind, names, results, domain=domain, **attributes)
        inputs = {name: (each.dtype, each.shape) for name, each in self.inputs.items()}
        outputs = {name: helper.make_empty_tensor_value_info(name) for name in results if name}
        body = graph([step], inputs, outputs, constants)
        self.model = helper.make_model(body, ir_version=9, opset_imports=OPSETS).SerializeToString()

    def __str__(self):
        return self.kind

    def analysis(self, target=""):
        axes = dict(enumerate(each.axis for each in self.inputs.values()))
        return analysis_of(self.model, axes, engine=target)

    def typed(self):
        """The model with the types of its outputs, which OpenVINO needs."""
        model = load_from_string(self.model)
        for output, y in zip(model.graph.output, stock(self.model)(self.rows()[0]), strict=True):
            output.type.tensor_type.elem_type = tensor_type(y.dtype)
        return model.SerializeToString()

    def rows(self):
        return [[each.row(number) for each in self.inputs.values()] for number in range(4)]


X = Input("n", 3, 32)
PAST = Input("n", 2, 4, 16)
PROJECTION = normal(32, 96) / 4, normal(96)
ANGLES = np.cos(angles := normal(16, 8)), np.sin(angles)
NORM = normal(32), normal(32)
SCALE, ZERO = np.float32(0.05), np.uint8(128)
BYTES = integers("n", 3, 32, values=range(256), dtype=np.uint8)
WEIGHTS = random.integers(0, 256, (32, 96), np.uint8)
HEADS = {"num_heads": 2}
GROUPS = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, "results": ("y", "k", "v")}


def grouped(length, past, total, *more):
    """Attention in which each row has a length of its own."""
    x, cache = Input("n", length, 32), PAST if past else None
    lengths = integers("n", values=range(total))
    operands = x, x, x, cache, cache, lengths, np.int32(total), *ANGLES, *more
    return Case("ms:GroupQueryAttention", *operands, **GROUPS)


def four_bits(accuracy):
    packed, scales = random.integers(0, 256, (8, 1, 16), np.uint8), normal(8)
    sizes = {"K": 32, "N": 8, "bits": 4, "block_size": 32}
    return Case("ms:MatMulNBits", X, packed, scales, accuracy_level=accuracy, **sizes)


def resize(mode, *scales):
    return Case("Resize", Input("n", *[3] * len(scales)), None, np.float32([1, *scales]), mode=mode)


TEXTS = Input("n", dtype=object, values=["good film", "", " ", "Ü"])
APART = [
    *(
        resize(mode, *scales)
        for mode in ("nearest", "linear", "cubic")
        for scales in ((1, 2, 2), (2, 2, 1))
    ),
    resize("linear", 1, 2, 2, 2),
    Case("StringNormalizer", TEXTS, case_change_action="UPPER", locale="C.UTF-8"),
    Case("StringConcat", TEXTS, TEXTS),
    Case("RegexFullMatch", TEXTS, pattern=" ?"),
    Case("Equal", TEXTS, np.array("", object)),
    Case("ms:MurmurHash3", TEXTS),
    Case("ml:LabelEncoder", TEXTS, keys_strings=["", "Ü"], values_int64s=[1, 2]),
    Case("ml:CategoryMapper", TEXTS, cats_strings=["", "Ü"], cats_int64s=[1, 2]),
    Case("ml:OneHotEncoder", TEXTS, cats_strings=["", "Ü"]),
    *(
        Case("ms:Attention", X, *PROJECTION, mask, **HEADS)
        for mask in (None, integers("n", values=[0, 1, 3]), integers("n", 3), integers("n", 3, 3))
    ),
    Case(
        "ms:Attention", X, *PROJECTION, None, Input(2, "n", 2, 4, 16), results=("y", "p"), **HEADS
    ),
    Case("ms:Attention", X, *PROJECTION, None, None, normal(1, 2, 3, 3), unidirectional=1, **HEADS),
    Case(
        "ms:QAttention",
        BYTES,
        WEIGHTS,
        PROJECTION[1],
        SCALE,
        SCALE / 50,
        integers("n", 3),
        ZERO,
        ZERO,
        **HEADS,
    ),
    Case("ms:MultiHeadAttention", X, X, X, None, integers("n", values=[1, 2, 3]), **HEADS),
    Case(
        "ms:MultiHeadAttention",
        X,
        X,
        X,
        None,
        integers("n", 7),
        Input("n", 2, 3, 7),
        PAST,
        PAST,
        results=("y", "k", "v"),
        **HEADS,
    ),
    grouped(3, False, 3),
    grouped(1, True, 5),
    Case("ms:RotaryEmbedding", X, integers("n", 3, values=range(9), dtype=np.int64), *ANGLES),
    Case("ms:RotaryEmbedding", X, np.array([2]), *ANGLES),
    Case(
        "ms:EmbedLayerNormalization",
        integers("n", 3, values=range(9)),
        integers("n", 3),
        normal(9, 32),
        normal(9, 32),
        normal(2, 32),
        *NORM,
        integers("n", 3),
        integers("n", 3, values=range(9)),
        results=("y", "count"),
    ),
    Case("ms:SkipLayerNormalization", X, X, *NORM, results=("y", "", "", "sum")),
    Case("ms:SkipSimplifiedLayerNormalization", X, normal(3, 32), NORM[0]),
    Case("ms:BiasGelu", X, NORM[0]),
    *map(four_bits, range(5)),
    Case("ms:MatMulIntegerToFloat", BYTES, WEIGHTS, SCALE, np.abs(normal(96)), ZERO),
    Case("ms:QLinearAdd", BYTES, SCALE, ZERO, BYTES, SCALE, ZERO, 2 * SCALE, ZERO),
    Case(
        "ms:QLinearSoftmax", BYTES, SCALE, ZERO, np.float32(1 / 256), np.uint8(0), axis=1, opset=11
    ),
    Case("ms:FusedMatMul", Input(3, "n", 32), normal(1, 32, 4), transBatchA=1),
    Case("ms:CDist", Input("n", 32), normal(5, 32), metric="euclidean"),
    Case("ms:Inverse", Input("n", 2, 2)),
    Case("ms:Trilu", X),
    Case("ms:ExpandDims", X, np.int32(0)),
    Case("ms:GatherND", normal(5, 2), integers("n", 1, values=range(5))),
    Case("ms:GridSample", Input("n", 1, 3, 3), Input("n", 2, 2, 2)),
    Case("ms:MurmurHash3", integers("n", 3, values=range(99))),
    Case(
        "LSTM",
        Input(3, "n", 32),
        normal(2, 8, 32),
        normal(2, 8, 2),
        None,
        integers("n", values=[0, 3, 1, 2]),
        Input(2, "n", 2),
        Input(2, "n", 2),
        results=("y", "h", "c"),
        hidden_size=2,
        direction="bidirectional",
    ),
    Case(
        "GRU",
        Input(3, "n", 32),
        normal(1, 6, 32),
        normal(1, 6, 2),
        None,
        integers("n", values=[0, 3, 1, 2]),
        Input(1, "n", 2),
        results=("y", "h"),
        hidden_size=2,
    ),
    Case(
        "RNN",
        Input(3, "n", 32),
        normal(1, 2, 32),
        normal(1, 2, 2),
        None,
        integers("n", values=[0, 3, 1, 2]),
        Input(1, "n", 2),
        results=("y", "h"),
        hidden_size=2,
    ),
    Case("ms:MatMulInteger16", integers("n", 3, dtype=np.int16), np.ones((3, 2), np.int16)),
    Case("ml:Normalizer", Input("n", 4), norm="MAX"),
    Case("ml:Scaler", Input("n", 2, 3), scale=[1.0, 2.0], offset=[3.0, 4.0]),
    Case("ml:Imputer", Input("n", 2), imputed_value_floats=[1.0, 2.0], replaced_value_float=np.nan),
    Case("ml:ArrayFeatureExtractor", normal(5), integers("n", values=range(5), dtype=np.int64)),
    Case("ml:FeatureVectorizer", Input("n", 2), Input("n", 3), inputdimensions=[2, 3]),
    *(
        Case(
            "ml:LinearRegressor",
            Input("n", 2),
            coefficients=[0.5, 0.2] * count,
            targets=count,
            post_transform=after,
        )
        for count in (1, 2)
        for after in ("NONE", "SOFTMAX", "LOGISTIC")
    ),
    Case(
        "ml:LinearClassifier",
        Input("n", 2),
        coefficients=[0.5, 0.2],
        intercepts=[0.1],
        classlabels_ints=[0, 1],
        post_transform="LOGISTIC",
        results=("y", "scores"),
    ),
]

MIXED = [
    grouped(3, False, 3, integers("n", 3, values=range(9), dtype=np.int64)),
    Case("ms:DynamicQuantizeMatMul", X, WEIGHTS, SCALE),
    Case(
        "ms:DynamicQuantizeLSTM",
        Input(3, "n", 32),
        WEIGHTS[None, :, :8],
        WEIGHTS[None, :2, :8],
        *[None] * 5,
        *[SCALE[None], ZERO[None]] * 2,
        hidden_size=2,
    ),
    Case("ms:Attention", Input(1, "n", 32), *PROJECTION, **HEADS),
    Case("ms:MultiHeadAttention", X, normal(1, 3, 32), Input(1, "n", 32), **HEADS),
    Case("ms:CDist", Input("n", 32), Input("n", 32), metric="euclidean"),
    Case(
        "ms:QLinearSoftmax",
        integers(3, "n", 2, dtype=np.uint8),
        SCALE,
        ZERO,
        SCALE,
        ZERO,
        axis=0,
        opset=11,
    ),
    Case("ms:RotaryEmbedding", Input(1, "n", 32), np.array([2]), *ANGLES),
    Case("ms:Inverse", Input(2, "n", 2)),
    Case("ms:Trilu", Input("n", 32)),
    Case("ms:CropAndResize", Input("n", 1, 3, 3), normal(1, 4), np.int32([0]), np.int32([2, 2])),
    Case("ml:Normalizer", Input("n"), norm="L2"),
    Case("ml:ArrayFeatureExtractor", Input("n"), np.array([0])),
]


@pytest.mark.parametrize("case", APART, ids=str)
def test_rows_that_a_rule_keeps_apart_stay_apart(case):
    analysis = case.analysis()
    assert analysis.proves
    assert_rows_apart(stock(case.model), analysis, case.rows())


@pytest.mark.parametrize("case", MIXED, ids=str)
def test_an_operator_that_works_across_the_rows_is_named(case):
    assert case.analysis().fault.text.startswith(case.kind)


@pytest.mark.parametrize("target", ["openvino cpu", "onnxruntime gpu"])
def test_they_stay_apart_on_the_other_engines(target):
    analysed = ((case, case.analysis(target)) for case in APART)
    cases = (
        ((str(c), i), c.typed(), a, c.rows(), None) for i, (c, a) in enumerate(analysed) if a.proves
    )
    assert len(count_apart(target, cases)) > 15


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("openvino", resize("cubic", 1, 1, 2, 2)),
        ("openvino", resize("cubic", 2, 2, 1)),
        ("openvino", Case("DFT", Input(1, "n", 3, 1), None, np.int64(2))),
        ("openvino", Case("ms:FusedMatMul", Input(3, "n", 32), normal(1, 32, 4), transBatchA=1)),
        ("onnxruntime gpu", resize("linear", 2, 2, 1)),
    ],
    ids=str,
)
def test_a_rule_does_not_hold_on_an_engine_that_departs_from_it(target, case):
    assert case.analysis("onnxruntime cpu").proves
    assert case.analysis(target).fault.text.endswith(f"does not keep the rows apart on {target}")


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize("word", ["bad", "\x03"])
def test_counted_words_stay_apart_among_empty_texts(mark, word):
    splitting = {"mark": mark, "mincharnum": 1, "pad_value": "#", "separators": [" "]}
    counting = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TF"}
    counting |= {"ngram_counts": [0], "ngram_indexes": [0, 1], "pool_strings": ["good", word]}
    nodes = [
        node("Tokenizer", "x", "words", domain="com.microsoft", **splitting),
        node("TfIdfVectorizer", "words", "y", **counting),
    ]
    model = ml_models.build(nodes, {"x": (str, ["n"])}, {"y": ["n", 2]}, domains=["com.microsoft"])
    analysis = analysis_of(model)
    assert analysis.proves == (not mark or word == "bad")
    if analysis.proves:
        assert_rows_apart(stock(model), analysis, [[TEXTS.row(i)] for i in range(4)])
