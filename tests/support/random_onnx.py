"""Writes the steps of random_graphs.py as ONNX, and adds steps for operators that only it has."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

from support.onnx_models import graph, tensor_type
from support.random_graphs import END, RandomGraph, Tensor, changed, is_plain

OPSETS = [helper.make_opsetid(*each) for each in (("", 18), ("own", 1), ("com.microsoft", 1))]


class RandomOnnx(RandomGraph):
    integer = np.int64

    def __init__(self, seed, fixed):
        super().__init__(seed, fixed)
        self.nodes, self.inputs, self.functions = [], {}, []
        self.names = (f"t{i}" for i in itertools.count())

    def op(self, kind, inputs, shape, dtype=None, results=1, **attributes):
        outputs = [next(self.names) for _ in range(results)]
        operands = [each.id if each else "" for each in inputs]
        self.nodes.append(helper.make_node(kind, operands, outputs, **attributes))
        made = [Tensor(name, tuple(shape), dtype or inputs[0].dtype) for name in outputs]
        return made if results > 1 else made[0]

    def input(self, name, shape, dtype):
        self.inputs[name] = dtype, self.declared[-1][0]
        return Tensor(name, shape, dtype)

    def finish(self, y):
        y = self.op("Identity", [y], y.shape)
        body = graph(self.nodes, self.inputs, {y.id: (np.float32, [None] * y.rank)})
        model = helper.make_model(
            body, ir_version=8, opset_imports=OPSETS, functions=self.functions
        )
        return model.SerializeToString()

    def constant(self, array):
        value = numpy_helper.from_array(array)
        return self.op("Constant", [], array.shape, array.dtype.type, value=value)

    def elementwise(self, name, operands, shape):
        return self.op(name.title(), operands, shape)

    def greater(self, a, b):
        return self.op("Greater", [a, b], a.shape, bool)

    def to_float(self, x):
        return self.op("Cast", [x], x.shape, np.float32, to=tensor_type(np.float32))

    def shape_of(self, x):
        return self.op("Shape", [x], [x.rank], np.int64)

    def range(self, size):
        return self.op("Range", [self.integers(0), self.scalar(size), self.integers(1)], [size])

    def fill(self, shape):
        return self.op("ConstantOfShape", [self.sizes(shape)], shape, np.float32)

    def reshape_to(self, x, target, shape):
        return self.op("Reshape", [x, target], shape)

    def unsqueeze(self, x, axis):
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        return self.op("Unsqueeze", [x, self.integers([axis])], shape)

    def squeeze(self, x, axis):
        return self.op("Squeeze", [x, self.integers([axis])], changed(x.shape, axis))

    def expand(self, x, shape):
        return self.op("Expand", [x, self.sizes(shape)], shape)

    def tile(self, x, repeats):
        return self.op("Tile", [x, self.sizes(repeats)], np.multiply(x.shape, repeats).tolist())

    def pad(self, x, axis):
        pads = self.integers(changed([0] * 2 * x.rank, axis, 1))
        return self.op("Pad", [x, pads], x.shape, mode=self.pick("constant", "edge"))

    def slice(self, x, axis, start, end, length):
        bounds = [self.integers([start]), self.sizes([end]), self.integers([axis])]
        return self.op("Slice", [x, *bounds], changed(x.shape, axis, length))

    def reverse(self, x, axis):
        return self.op("Slice", [x, *(self.integers([n]) for n in (-1, -END, axis, -1))], x.shape)

    def split(self, x, axis):
        shape = changed(x.shape, axis, x.shape[axis] // 2)
        return self.op("Split", [x], shape, results=2, axis=axis, num_outputs=2)

    def softmax(self, x, axis):
        kind = self.pick("Softmax", "LogSoftmax", "LpNormalization")
        return self.op(kind, [x], x.shape, axis=axis - x.rank * self.chance(0.5))

    def cumsum(self, x, axis):
        return self.op("CumSum", [x, self.integers(axis)], x.shape)

    def argmax(self, x, axis):
        return self.op("ArgMax", [x], changed(x.shape, axis), np.int64, axis=axis, keepdims=0)

    def top(self, x, axis):
        shape = changed(x.shape, axis, 1)
        return self.op("TopK", [x, self.integers([1])], shape, results=2, axis=axis)[0]

    def matmul(self, a, b):
        return self.op("MatMul", [a, b], (*a.shape[:-1], b.shape[-1]))

    def gather_nd(self, x, places):
        return self.op("GatherND", [x, places], changed(x.shape, 1))

    def emit_transpose(self, x, order, shape):
        return self.op("Transpose", [x], shape, perm=order)

    def emit_reduce(self, name, x, axis, keep, shape):
        return self.op(f"Reduce{name.title()}", [x, self.integers([axis])], shape, keepdims=keep)

    def emit_concatenate(self, parts, axis, shape):
        return self.op("Concat", parts, shape, axis=axis)

    def emit_gather(self, x, places, axis, shape):
        return self.op("Gather", [x, places], shape, axis=axis)

    def body(self, inputs, make):
        """A graph of the outputs that `make` gives for these inputs."""
        around, self.nodes = self.nodes, []
        outputs = [self.op("Identity", [y], y.shape) for y in make(*inputs)]
        nodes, self.nodes = self.nodes, around
        ports = ({t.id: (t.dtype, [None] * t.rank) for t in each} for each in (inputs, outputs))
        return graph(nodes, *ports)

    def like(self, x):
        return x._replace(id=next(self.names))

    def branch(self, condition, x, then, otherwise):
        a, b = (self.body([], lambda step=step: [step(x)]) for step in (then, otherwise))
        return self.op("If", [condition], x.shape, x.dtype, then_branch=a, else_branch=b)

    def loop(self, turns, x, step):
        inputs = [self.like(each) for each in (Tensor("", (), np.int64), Tensor("", (), bool), x)]
        body = self.body(inputs, lambda _, more, old: [more, self.binary("add", step(old), x)])
        return self.op(
            "Loop", [turns, self.constant(np.array(True)), x], x.shape, x.dtype, body=body
        )

    def convolve(self, x):
        if x.rank < 3 or x.rank > 4 or not self.actual(x.shape[1]):
            return None
        window = {"kernel_shape": [3] * (x.rank - 2), "pads": [1] * 2 * (x.rank - 2)}
        if self.chance(0.4):
            return self.op(self.pick("MaxPool", "AveragePool"), [x], x.shape, **window)
        weights = self.weights((x.shape[1], x.shape[1], *window["kernel_shape"]))
        return self.op(self.pick("Conv", "ConvTranspose"), [x, weights], x.shape, **window)

    def steps(self):
        own = [self.call, self.scan, self.einsum, self.take_along, self.write_along, self.assign]
        own += [self.standardize, self.recur, self.resize, self.triangle, self.flatten]
        return [*super().steps(), *own, self.quantize, self.through_sequence, self.fused_product]

    def call(self, x):
        body = self.body([self.like(x)], lambda x: [self.random.choice(self.keeping_steps())(x)])
        name, ports = (
            next(self.names),
            ([each.name for each in p] for p in (body.input, body.output)),
        )
        self.functions.append(helper.make_function("own", name, *ports, body.node, OPSETS))
        return self.op(name, [x], x.shape, domain="own")

    def scan(self, x):
        if x.rank < 2:
            return None
        first = self.reduce(x, axis := self.axis(x), False)
        step = self.random.choice(self.keeping_steps())
        body = self.body(
            [self.like(first), self.like(first)],
            lambda state, item: [self.binary("add", step(state), item)] * 2,
        )
        axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
        return self.op(
            "Scan", [first, x], x.shape, results=2, body=body, num_scan_inputs=1, **axes
        )[1]

    def einsum(self, x):
        left = "abcde"[: x.rank]
        right = "".join(changed(left, axis := self.axis(x), self.pick("z", left[axis])))
        letters = sorted({*left, *right})
        result = self.random.sample(letters, self.random.randint(len(letters) - 1, len(letters)))
        shape = [x.shape[axis if letter == "z" else left.index(letter)] for letter in result]
        equation = f"{left},{right}->{''.join(result)}"
        return self.op("Einsum", [x, self.activate(x)], shape, equation=equation)

    def take_along(self, x):
        places = self.unsqueeze(self.argmax(x, axis := self.axis(x)), axis)
        return self.op("GatherElements", [x, places], places.shape, axis=axis)

    def write_along(self, x):
        places = self.unsqueeze(self.argmax(x, axis := self.axis(x)), axis)
        updates = self.reduce(x, axis, True)
        return self.op(
            "ScatterElements",
            [self.pick(x, self.fill(x.shape)), places, updates],
            x.shape,
            axis=axis,
        )

    def assign(self, x):
        """x[0] = ..., or x[:, 0] = ..., as PyTorch exports them."""
        if x.rank < 2 or self.chance(0.3):
            return self.op("ScatterND", [x, self.integers([[0]]), self.reduce(x, 0, True)], x.shape)
        rows = self.unsqueeze(self.range(x.shape[0]), 1)
        zeros = self.expand(self.integers(0), rows.shape)
        places = self.concatenate([rows, zeros], 1)
        return self.op("ScatterND", [x, places, self.reduce(x, 1, False)], x.shape)

    def standardize(self, x):
        axis = self.axis(x)
        if self.chance(0.5):
            scale = self.constant(np.ones(1, np.float32))
            return self.op("LayerNormalization", [x, scale], x.shape, axis=axis)
        if x.rank < 3 or not self.actual(x.shape[1]):
            return None
        scale, bias = self.weights(x.shape[1:2]), self.weights(x.shape[1:2])
        if self.chance(0.5):
            return self.op("InstanceNormalization", [x, scale, bias], x.shape, epsilon=0.1)
        operands = [x, scale, bias, bias, self.elementwise("abs", [scale], scale.shape)]
        if self.chance(0.5):
            return self.op("BatchNormalization", operands, x.shape)
        return self.op("BatchNormalization", operands, x.shape, results=3, training_mode=1)[0]

    def recur(self, x):
        if x.rank != 3 or not self.actual(x.shape[2]):
            return None
        kind, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        state = (1, x.shape[1], 2)
        first = self.pick(None, self.fill(state), self.actual(state[1]) and self.weights(state))
        weights = self.weights((1, 2 * gates, x.shape[2])), self.weights((1, 2 * gates, 2))
        y, last = self.op(kind, [x, *weights, None, None, first], state, results=2, hidden_size=2)
        return self.pick(last, y._replace(shape=(x.shape[0], *state)))

    def resize(self, x):
        scales = changed([1] * x.rank, self.axis(x), 2)
        shape = np.multiply(x.shape, scales).tolist()
        how = [self.constant(np.float32(scales))] if self.chance(0.5) else [None, self.sizes(shape)]
        return self.op("Resize", [x, None, *how], shape, mode=self.pick("nearest", "linear"))

    def triangle(self, x):
        return self.op("Trilu", [x], x.shape) if x.rank > 1 else None

    def flatten(self, x):
        axis = self.random.randint(0, x.rank)
        shape = [int(np.prod(part, dtype=object)) for part in (x.shape[:axis], x.shape[axis:])]
        return self.op("Flatten", [x], shape, axis=axis)

    def quantize(self, x):
        if self.chance(0.3):
            parts = self.op("DynamicQuantizeLinear", [x], x.shape, results=3)
            return self.op("DequantizeLinear", parts, x.shape)
        size = x.shape[axis := self.axis(x)]
        scale = self.constant(np.float32(self.values.uniform(0.1, 1, self.actual(size) or ())))
        whole = self.op("QuantizeLinear", [x, scale], x.shape, axis=axis)
        return self.op("DequantizeLinear", [whole, scale], x.shape, axis=axis)

    def through_sequence(self, x):
        items = self.op("SplitToSequence", [x], (), axis=(axis := self.axis(x)), keepdims=0)
        if x.rank > 1 and self.chance(0.5):
            step = self.random.choice(self.keeping_steps())
            item = self.like(x)._replace(shape=changed(x.shape, axis))
            body = self.body([item], lambda item: [step(item)])
            items = self.op("SequenceMap", [items], (), body=body)
        if self.chance(0.5):
            return self.op("SequenceAt", [items, self.integers(-1)], changed(x.shape, axis))
        shape = (x.shape[axis], *changed(x.shape, axis))
        return self.op("ConcatFromSequence", [items], shape, axis=0, new_axis=1)

    def fused_product(self, x):
        if x.rank != 2 or not is_plain(x.shape[flip := self.pick(0, 1)]):
            return None
        operands, shape = [x, self.weights((x.shape[flip], 3))], (x.shape[1 - flip], 3)
        if self.chance(0.5):
            return self.op("FusedMatMul", operands, shape, transA=1 - flip, domain="com.microsoft")
        bias = self.weights((shape[0] if self.actual(shape[0]) else 1, 3))
        return self.op("Gemm", [*operands, bias], shape, transA=1 - flip)
