"""Writes the steps of random_graphs.py as TFLite, and adds steps for operators that only it has."""

import math

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support.random_graphs import END, RandomGraph, Tensor, changed, is_plain
from support.tflite_models import Graph, build, tensor_type

_NAMES = {"max": "MAXIMUM", "min": "MINIMUM", "div": "FLOOR_DIV"}
_STRIDES = {"strideW": 1, "strideH": 1}


class RandomTflite(RandomGraph):
    integer = np.int32

    def __init__(self, seed, fixed):
        super().__init__(seed, fixed)
        self.graphs = [Graph("")]
        self.graph = self.graphs[0]

    def tensor(self, shape, dtype):
        return Tensor(self.graph.tensor(list(map(self.actual, shape)), dtype), tuple(shape), dtype)

    def op(self, code, inputs, shape, options=None, dtype=None, **fields):
        y = self.tensor(shape, dtype or inputs[0].dtype)
        self.several(code, inputs, [y], options, **fields)
        return y

    def several(self, code, inputs, outputs, options=None, **fields):
        ids = ([each.id if each else -1 for each in tensors] for tensors in (inputs, outputs))
        self.graph.op(code, *ids, options and f"{options}Options", **fields)
        return outputs

    def input(self, name, shape, dtype):
        return Tensor(self.graph.input(name, list(map(self.actual, shape)), dtype), shape, dtype)

    def finish(self, y):
        self.graph.outputs["y"] = self.op("NEG", [y], y.shape).id
        model = schema.ModelT.InitFromPackedBuf(build(*self.graphs), 0)
        for code in model.operatorCodes:
            code.version += (
                code.builtinCode == schema.BuiltinOperator.BROADCAST_TO
            )  # Its first is 2.
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def constant(self, array):
        return Tensor(self.graph.constant(array), array.shape, array.dtype.type)

    def elementwise(self, name, operands, shape):
        options = name.title() if name in ("add", "sub", "mul") else None
        return self.op(_NAMES.get(name, name.upper()), operands, shape, options)

    def greater(self, a, b):
        return self.op("GREATER", [a, b], a.shape, dtype=bool)

    def to_float(self, x):
        return self.op("CAST", [x], x.shape, dtype=np.float32)

    def shape_of(self, x):
        return self.op("SHAPE", [x], [x.rank], "Shape", np.int32, outType=tensor_type(np.int32))

    def range(self, size):
        return self.op("RANGE", [self.integers(0), self.scalar(size), self.integers(1)], [size])

    def fill(self, shape):
        value = self.constant(np.array(0.5, np.float32))
        return self.op("FILL", [self.sizes(shape), value], shape, dtype=np.float32)

    def scalar(self, size):
        return self.squeeze(self.sizes([size]), 0)

    def reshape_to(self, x, target, shape):
        return self.op("RESHAPE", [x, target], shape)

    def unsqueeze(self, x, axis):
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        if self.chance(0.5):
            return self.op("PACK", [x], shape, "Pack", valuesCount=1, axis=axis)
        return self.op("EXPAND_DIMS", [x, self.integers(axis)], shape)

    def squeeze(self, x, axis):
        if self.chance(0.5):
            return self.op("UNPACK", [x], changed(x.shape, axis), "Unpack", num=1, axis=axis)
        return self.op("SQUEEZE", [x], changed(x.shape, axis), "Squeeze", squeezeDims=[axis])

    def expand(self, x, shape):
        return self.op("BROADCAST_TO", [x, self.sizes(shape)], shape)

    def tile(self, x, repeats):
        return self.op("TILE", [x, self.sizes(repeats)], np.multiply(x.shape, repeats).tolist())

    def pad(self, x, axis):
        pads = self.integers(changed([[0, 0]] * x.rank, axis, [1, 0]))
        return self.op("PAD", [x, pads], changed(x.shape, axis, x.shape[axis] + 1))

    def slice(self, x, axis, start, end, length):
        shape, starts = changed(x.shape, axis, length), changed([0] * x.rank, axis, start)
        if start >= 0 and end > 0 and self.chance(0.5):
            lengths = self.sizes(changed([-1] * x.rank, axis, -1 if end == END else length))
            return self.op("SLICE", [x, self.integers(starts), lengths], shape)
        ends = self.sizes(changed([0] * x.rank, axis, 0 if end == END else end))
        others = (1 << x.rank) - 1 - (1 << axis)
        masks = {"beginMask": others, "endMask": others | (end == END) << axis}
        operands = [x, self.integers(starts), ends, self.integers([1] * x.rank)]
        return self.op("STRIDED_SLICE", operands, shape, "StridedSlice", **masks)

    def reverse(self, x, axis):
        return self.op("REVERSE_V2", [x, self.integers([axis])], x.shape)

    def split(self, x, axis):
        shape = changed(x.shape, axis, x.shape[axis] // 2)
        halves = [self.tensor(shape, x.dtype) for _ in "ab"]
        if self.chance(0.5):
            return self.several("SPLIT", [self.integers(axis), x], halves, "Split", numSplits=2)
        operands = [x, self.sizes([shape[axis], -1]), self.integers(axis)]
        return self.several("SPLIT_V", operands, halves, "SplitV", numSplits=2)

    def on_last_axis(self, x, axis, step):
        order = [*changed(range(x.rank - 1), axis, x.rank - 1), axis][: x.rank]
        return self.transpose(step(self.transpose(x, order)), order)

    def softmax(self, x, axis):
        return self.on_last_axis(
            x, axis, lambda x: self.op("SOFTMAX", [x], x.shape, "Softmax", beta=1)
        )

    def cumsum(self, x, axis):
        return self.op("CUMSUM", [x, self.integers(axis)], x.shape, "Cumsum")

    def argmax(self, x, axis):
        operands, kind = [x, self.integers([axis])], tensor_type(np.int32)
        return self.op(
            "ARG_MAX", operands, changed(x.shape, axis), "ArgMax", np.int32, outputType=kind
        )

    def top(self, x, axis):
        def step(x):
            results = [self.tensor((*x.shape[:-1], 1), dtype) for dtype in (x.dtype, np.int32)]
            return self.several("TOPK_V2", [x, self.integers(1)], results)[0]

        return self.on_last_axis(x, axis, step)

    def matmul(self, a, b):
        return self.op("BATCH_MATMUL", [a, b], (*a.shape[:-1], b.shape[-1]), "BatchMatMul")

    def gather_nd(self, x, places):
        return self.op("GATHER_ND", [x, places], changed(x.shape, 1))

    def emit_transpose(self, x, order, shape):
        return self.op("TRANSPOSE", [x, self.integers(order)], shape)

    def emit_reduce(self, name, x, axis, keep, shape):
        code = "REDUCE_MAX" if name == "max" else name.upper()
        return self.op(code, [x, self.integers([axis])], shape, "Reducer", keepDims=keep)

    def emit_concatenate(self, parts, axis, shape):
        return self.op("CONCATENATION", parts, shape, "Concatenation", axis=axis)

    def emit_gather(self, x, places, axis, shape):
        return self.op("GATHER", [x, places], shape, "Gather", axis=axis)

    def body(self, inputs, make):
        """The number of a subgraph that has the outputs which `make` gives for such inputs."""
        around, self.graph = self.graph, Graph("")
        self.graphs.append(self.graph)
        own = [self.input(str(i), x.shape, x.dtype) for i, x in enumerate(inputs)]
        self.graph.outputs = {i: y.id for i, y in enumerate(make(*own))}
        self.graph = around
        return len(self.graphs) - 1

    def branch(self, condition, x, then, otherwise):
        a, b = (self.body([x], lambda x, step=step: [step(x)]) for step in (then, otherwise))
        bodies = {"thenSubgraphIndex": a, "elseSubgraphIndex": b}
        return self.op("IF", [condition, x], x.shape, "If", x.dtype, **bodies)

    def loop(self, turns, x, step):
        def turn(left, x):
            return self.binary("sub", left, self.integers([1])), step(x)

        more = self.body([turns, x], lambda left, _: [self.greater(left, self.integers([0]))])
        bodies = {"condSubgraphIndex": more, "bodySubgraphIndex": self.body([turns, x], turn)}
        results = [self.tensor(each.shape, each.dtype) for each in (turns, x)]
        return self.several("WHILE", [turns, x], results, "While", **bodies)[1]

    def convolve(self, x):
        if x.rank != 4 or not (channels := self.actual(x.shape[3])):
            return None
        if self.chance(0.4):
            window = {"filterWidth": 3, "filterHeight": 3, **_STRIDES}
            return self.op(
                self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), [x], x.shape, "Pool2D", **window
            )
        weights, bias = self.weights((channels, 3, 3, channels)), self.weights((channels,))
        if self.chance(0.5):
            return self.op("CONV_2D", [x, weights, bias], x.shape, "Conv2D", **_STRIDES)
        operands = [self.sizes(x.shape), weights, x]
        return self.op("TRANSPOSE_CONV", operands, x.shape, "TransposeConv", x.dtype, **_STRIDES)

    def steps(self):
        return [
            *super().steps(),
            self.connect,
            self.dilate,
            self.select,
            self.index_by_size,
            self.overwrite,
            self.diagonal,
            self.reverse_start,
        ]

    def connect(self, x):
        count = math.prod(x.shape)
        width = self.pick(x.shape[-1], math.prod(x.shape[-2:]), math.prod(x.shape[1:]))
        if not self.actual(width):
            return None
        keep = width == x.shape[-1] and self.chance(0.5)
        shape = (*x.shape[:-1], 2) if keep else (count // width, 2)
        operands = [x, self.weights((2, width)), None]
        return self.op("FULLY_CONNECTED", operands, shape, "FullyConnected", keepNumDims=keep)

    def dilate(self, x):
        if x.rank not in (3, 4) or x.shape[1] % 2:
            return None
        blocks = [self.integers([2, 1][: x.rank - 2]), self.integers([[0, 0]] * (x.rank - 2))]
        shape = (2 * x.shape[0], x.shape[1] // 2, *x.shape[2:])
        spread = self.op("SPACE_TO_BATCH_ND", [x, *blocks], shape)
        if self.chance(0.3):
            return spread
        return self.op("BATCH_TO_SPACE_ND", [self.accumulate(spread), *blocks], x.shape)

    def select(self, x):
        """A condition that is a vector lines up with the first axis, not with the last."""
        vector = x
        while vector.rank > 1:
            vector = self.reduce(vector, 1, False)
        condition = self.greater(vector, self.constant(np.array(0, np.float32)))
        return self.op("SELECT", [condition, x, self.activate(x)], x.shape, dtype=x.dtype)

    def overwrite(self, x):
        update = self.reduce(x, axis := self.axis(x), True)
        starts = self.integers(changed([0] * x.rank, axis, 1))
        return self.op("DYNAMIC_UPDATE_SLICE", [x, update, starts], x.shape)

    def diagonal(self, x):
        square = self.op("MATRIX_DIAG", [x], (*x.shape, x.shape[-1]))
        return self.op("MATRIX_SET_DIAG", [square, self.activate(x)], square.shape)

    def reverse_start(self, x):
        if x.rank != 2:
            return None
        lengths = self.argmax(x, axis := self.axis(x))
        axes = {"seqDim": axis, "batchDim": 1 - axis}
        return self.op("REVERSE_SEQUENCE", [x, lengths], x.shape, "ReverseSequence", **axes)

    def index_by_size(self, x):
        """x[:, min(size, limit) - 1], for the size of any axis."""
        if x.rank < 2 or not is_plain(x.shape[1]):
            return None
        size = self.binary(
            "min", self.size_of(x, x.shape[self.axis(x)]), self.integers([x.shape[1]])
        )
        place = self.binary("sub", size, self.integers([1]))
        starts, ends = (self.concatenate([self.integers([0]), n], 0) for n in (place, size))
        operands = [x, starts, ends, self.integers([1, 1])]
        masks = {"beginMask": 1, "endMask": 1, "shrinkAxisMask": 2}
        return self.op("STRIDED_SLICE", operands, changed(x.shape, 1), "StridedSlice", **masks)
