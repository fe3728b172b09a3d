"""A model of one operator for each of TFLite's rules, with rows to give it."""

import numpy as np

from support import tflite_models

random = np.random.default_rng(0)
_STRIDES = {"strideW": 1, "strideH": 1}
_DILATIONS = {"dilationWFactor": 1, "dilationHFactor": 1, **_STRIDES}


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


class Rows:
    """An input or output with these sizes after its batch axis. Integers are 0, 1 or 2."""

    def __init__(self, *sizes, dtype=np.float32):
        self.sizes, self.dtype = sizes, dtype

    def row(self):
        if self.dtype == np.float32:
            return normal(1, *self.sizes)
        return random.integers(0, 2 if self.dtype is bool else 3, (1, *self.sizes)).astype(
            self.dtype
        )


class Case:
    """The results are like the first operand that has rows, unless they are given."""

    def __init__(self, kind, *operands, results=None, options=None, **fields):
        graph, self.kind = tflite_models.Graph(), kind
        self.inputs = [each for each in operands if isinstance(each, Rows)]

        def tensor(make, name, each):
            if isinstance(each, Rows):
                return make(name, (None, *each.sizes), each.dtype)
            return graph.constant(np.asarray(each))

        sources = [tensor(graph.input, f"x{i}", each) for i, each in enumerate(operands)]
        results = enumerate(results or self.inputs[:1])
        targets = [tensor(graph.output, f"y{i}", each) for i, each in results]
        graph.op(kind, sources, targets, options and f"{options}Options", **fields)
        self.model = tflite_models.build(graph)
        for each in graph.tensors:
            each.shape[:1] = [3] if each.shapeSignature else each.shape[:1]
        self.stored_for_three_rows = tflite_models.build(graph)

    def rows(self):
        return [[each.row() for each in self.inputs] for _ in range(4)]


X, IMAGE, FLAGS = Rows(3, 5), Rows(4, 4, 4), Rows(3, 5, dtype=bool)
INDICES, ONE = Rows(3, dtype=np.int32), np.int32(1)
_UNARY = """
    ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH ZEROS_LIKE
"""
_BINARY = "ADD_N ATAN2 FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE"
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_POOL = {"options": "Pool2D", "filterWidth": 3, "filterHeight": 3, **_STRIDES}

CASES = [
    *(Case(kind, X) for kind in _UNARY.split()),
    *(Case(kind, X, X) for kind in _BINARY.split()),
    *(Case(kind, X, X, results=[FLAGS]) for kind in _COMPARISONS.split()),
    *(
        Case(kind, X, other, options=kind.title())
        for kind in ("ADD", "DIV", "MUL", "SUB")
        for other in (X, Rows(1, 5), normal(5))
    ),
    *(Case(f"LOGICAL_{kind}", FLAGS, FLAGS) for kind in ("AND", "OR")),
    *(Case(kind, FLAGS, X, X, results=[X]) for kind in ("SELECT", "SELECT_V2")),
    *(
        Case(kind, X, ints(axis), results=[Rows(size)], options="Reducer")
        for kind in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")
        for axis, size in ((1, 5), (2, 3))
    ),
    *(
        Case(f"REDUCE_{kind}", FLAGS, ints(1), results=[Rows(5, dtype=bool)], options="Reducer")
        for kind in ("ALL", "ANY")
    ),
    *(
        Case(
            f"ARG_{kind}",
            X,
            np.int32(2),
            results=[INDICES],
            options=f"Arg{kind.title()}",
            outputType=2,
        )
        for kind in ("MAX", "MIN")
    ),
    *(Case(f"{kind}_POOL_2D", IMAGE, **_POOL) for kind in ("AVERAGE", "L2", "MAX")),
    *(
        Case(
            "RESIZE_BILINEAR",
            IMAGE,
            ints(size, size),
            results=[Rows(size, size, 4)],
            options="ResizeBilinear",
            **how,
        )
        for size in (3, 8)
        for how in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
    Case(
        "RESIZE_NEAREST_NEIGHBOR",
        IMAGE,
        ints(7, 7),
        results=[Rows(7, 7, 4)],
        options="ResizeNearestNeighbor",
    ),
    Case("SELECT", Rows(dtype=bool), X, X, results=[X]),
    Case(
        "SPLIT_V",
        X,
        ints(1, -1),
        ONE,
        results=[Rows(1, 5), Rows(2, 5)],
        options="SplitV",
        numSplits=2,
    ),
    Case("PAD", IMAGE, ints((0, 0), (1, 1), (0, 2), (0, 0)), results=[Rows(6, 6, 4)]),
    Case("LOGICAL_NOT", FLAGS),
    Case("LEAKY_RELU", X, options="LeakyRelu", alpha=0.1),
    Case("PRELU", IMAGE, normal(1, 1, 4)),
    Case("CAST", X, results=[FLAGS]),
    Case("SOFTMAX", X, options="Softmax", beta=1),
    Case("L2_NORMALIZATION", IMAGE, options="L2Norm"),
    Case(
        "LOCAL_RESPONSE_NORMALIZATION",
        IMAGE,
        options="LocalResponseNormalization",
        radius=1,
        bias=1,
        alpha=1,
        beta=0.5,
    ),
    Case("CONV_2D", IMAGE, normal(4, 3, 3, 4), normal(4), options="Conv2D", **_DILATIONS),
    Case(
        "DEPTHWISE_CONV_2D",
        IMAGE,
        normal(1, 3, 3, 4),
        normal(4),
        options="DepthwiseConv2D",
        depthMultiplier=1,
        **_DILATIONS,
    ),
    Case(
        "CONV_3D",
        Rows(3, 3, 3, 2),
        normal(3, 3, 3, 2, 2),
        normal(2),
        options="Conv3D",
        strideD=1,
        dilationDFactor=1,
        **_DILATIONS,
    ),
    Case("FULLY_CONNECTED", Rows(5), normal(5, 5), normal(5), options="FullyConnected"),
    Case("FULLY_CONNECTED", X, normal(5, 5), normal(5), options="FullyConnected", keepNumDims=True),
    Case("BATCH_MATMUL", X, X, results=[Rows(3, 3)], options="BatchMatMul", adjY=True),
    Case("BATCH_MATMUL", X, normal(5, 5), options="BatchMatMul"),
    Case("TOPK_V2", X, np.int32(2), results=[Rows(3, 2), Rows(3, 2, dtype=np.int32)]),
    Case("CUMSUM", X, ONE, options="Cumsum"),
    Case("REVERSE_V2", X, ints(1)),
    Case("REVERSE_SEQUENCE", X, Rows(dtype=np.int32), options="ReverseSequence", seqDim=1),
    Case("MATRIX_DIAG", X, results=[Rows(3, 5, 5)]),
    Case("MATRIX_SET_DIAG", X, Rows(3)),
    Case("RESHAPE", X, ints(-1, 15), results=[Rows(15)]),
    Case("SQUEEZE", Rows(1, 5), results=[Rows(5)], options="Squeeze", squeezeDims=[1]),
    Case("EXPAND_DIMS", X, ONE, results=[Rows(1, 3, 5)]),
    Case("TRANSPOSE", X, ints(0, 2, 1), results=[Rows(5, 3)]),
    Case("TILE", X, ints(1, 2, 1), results=[Rows(6, 5)]),
    Case("CONCATENATION", X, X, results=[Rows(6, 5)], options="Concatenation", axis=1),
    Case("PACK", X, X, results=[Rows(2, 3, 5)], options="Pack", valuesCount=2, axis=1),
    Case("UNPACK", X, results=[Rows(5)] * 3, options="Unpack", num=3, axis=1),
    Case("SPLIT", ONE, X, results=[Rows(1, 5)] * 3, options="Split", numSplits=3),
    Case(
        "SPLIT_V",
        X,
        ints(1, 2),
        ONE,
        results=[Rows(1, 5), Rows(2, 5)],
        options="SplitV",
        numSplits=2,
    ),
    Case("SLICE", X, ints(0, 1, 0), ints(-1, 2, 5), results=[Rows(2, 5)]),
    Case(
        "STRIDED_SLICE",
        X,
        ints(0, 0, 0),
        ints(0, 3, 5),
        ints(1, 2, 1),
        results=[Rows(2, 5)],
        options="StridedSlice",
        beginMask=1,
        endMask=1,
    ),
    Case("PAD", X, ints((0, 0), (1, 1), (0, 2)), results=[Rows(5, 7)]),
    Case("PADV2", X, ints((0, 0), (1, 1), (0, 2)), np.float32(7), results=[Rows(5, 7)]),
    Case("MIRROR_PAD", X, ints((0, 0), (1, 1), (0, 2)), results=[Rows(5, 7)], options="MirrorPad"),
    Case("DEPTH_TO_SPACE", IMAGE, results=[Rows(8, 8, 1)], options="DepthToSpace", blockSize=2),
    Case("SPACE_TO_DEPTH", IMAGE, results=[Rows(2, 2, 16)], options="SpaceToDepth", blockSize=2),
    Case("GATHER", normal(3, 5), INDICES, results=[X], options="Gather"),
    Case("GATHER", X, ints(2, 0, 1), options="Gather", axis=1),
    Case("GATHER", X, INDICES, options="Gather", axis=1, batchDims=1),
    Case("GATHER_ND", normal(3, 3, 3), INDICES, results=[Rows()]),
    Case("EMBEDDING_LOOKUP", Rows(dtype=np.int32), normal(3, 5), results=[Rows(5)]),
    Case(
        "ONE_HOT",
        INDICES,
        np.int32(5),
        np.float32(1),
        np.float32(0),
        results=[X],
        options="OneHot",
        axis=-1,
    ),
]
