"""Small TFLite models, as bytes. `Graph` and `build` make any other."""

from itertools import pairwise

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support.dense_reference import dense_layers, dense_reference

__all__ = ["dense_reference"]

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
"""The rows that `gather` picks from."""


def tensor_type(dtype):
    return getattr(schema.TensorType, "STRING" if dtype is str else np.dtype(dtype).name.upper())


class Graph:
    """One subgraph. Tensors are indices, and None in a shape is a dynamic dimension.

    With a signature, `input("x", ...)` is called "x" there, and its tensor "<signature>_x:0".
    """

    def __init__(self, signature="serving_default"):
        self.signature = signature
        self.tensors, self.operators, self.constants = [], [], {}
        self.inputs, self.outputs = {}, {}

    def tensor(self, shape, dtype=np.float32, *, name=None, quantization=None, variable=False):
        """`quantization` is (scale, zero point)."""
        tensor = schema.TensorT(
            shape=[1 if size is None else size for size in shape],
            type=tensor_type(dtype),
            name=name or f"t{len(self.tensors)}",
            isVariable=variable,
            hasRank=True,
        )
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        if quantization:
            scale, zero_point = quantization
            tensor.quantization = schema.QuantizationParametersT(
                scale=[scale], zeroPoint=[zero_point]
            )
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, array, **details):
        index = self.tensor(array.shape, array.dtype, **details)
        self.constants[index] = array
        return index

    def input(self, name, shape, dtype=np.float32, **details):
        return self._port(self.inputs, name, shape, dtype, details)

    def output(self, name, shape, dtype=np.float32, **details):
        return self._port(self.outputs, name, shape, dtype, details)

    def op(self, code, inputs, outputs, options=None, **fields):
        """As in op("ADD", [a, b], [y], "AddOptions", fusedActivationFunction=1)."""
        operator = schema.OperatorT(inputs=inputs, outputs=outputs)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")(**fields)
        self.operators.append((getattr(schema.BuiltinOperator, code), operator))

    def _port(self, ports, name, shape, dtype, details):
        own_name = f"{self.signature}_{name}:0" if self.signature else name
        ports[name] = self.tensor(shape, dtype, name=own_name, **details)
        return ports[name]


def hybrid(model, per_channel=False, asymmetric=False):
    """Gives a model int8 weights, so that its operators quantize their inputs as they run."""
    model = schema.ModelT.InitFromPackedBuf(model)
    graph = model.subgraphs[0]
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex].builtinCode
        is_depthwise = code == schema.BuiltinOperator.DEPTHWISE_CONV_2D
        if hasattr(operator.builtinOptions, "asymmetricQuantizeInputs"):
            operator.builtinOptions.asymmetricQuantizeInputs = asymmetric
        for tensor in (graph.tensors[i] for i in operator.inputs if i >= 0):
            data = model.buffers[tensor.buffer].data
            if data is None or len(tensor.shape) < 2 or tensor.type != tensor_type(np.float32):
                continue
            weights, axis = (
                np.frombuffer(bytes(data), np.float32),
                -is_depthwise % len(tensor.shape),
            )
            scale, count = np.abs(weights).max() / 127, tensor.shape[axis] if per_channel else 1
            tensor.type = tensor_type(np.int8)
            tensor.quantization = schema.QuantizationParametersT(
                scale=[scale] * count, zeroPoint=[0] * count, quantizedDimension=axis
            )
            model.buffers[tensor.buffer].data = np.rint(weights / scale).astype(np.int8).view("u1")
    model.buffers = [b if b.data is None else _AlignedBuffer(b.data) for b in model.buffers]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder):
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


def _signature(graph, index):
    def tensor_map(ports):
        # Sorted by name, as converters write it, which need not be the graph's order.
        return [schema.TensorMapT(name, tensor) for name, tensor in sorted(ports.items())]

    return schema.SignatureDefT(
        tensor_map(graph.inputs), tensor_map(graph.outputs), graph.signature, index
    )


def build(*graphs, custom=None):
    """`custom` is the name of the CUSTOM operator, if there is one."""
    codes = sorted({code for graph in graphs for code, _ in graph.operators})
    model = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
            for code in codes
        ],
        subgraphs=[],
        buffers=[schema.BufferT()],
        signatureDefs=[_signature(g, i) for i, g in enumerate(graphs) if g.signature] or None,
    )
    if custom:
        model.operatorCodes[codes.index(schema.BuiltinOperator.CUSTOM)].customCode = custom
    for graph in graphs:
        for index, array in graph.constants.items():
            graph.tensors[index].buffer = len(model.buffers)
            model.buffers.append(_AlignedBuffer(np.frombuffer(array.tobytes(), np.uint8)))
        for code, operator in graph.operators:
            operator.opcodeIndex = codes.index(code)
        model.subgraphs.append(
            schema.SubGraphT(
                tensors=graph.tensors,
                inputs=list(graph.inputs.values()),
                outputs=list(graph.outputs.values()),
                operators=[operator for _, operator in graph.operators],
                name=graph.signature or "main",
            )
        )
    weights = sum(array.nbytes for graph in graphs for array in graph.constants.values())
    builder = flatbuffers.Builder(weights + 65536)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def apart(data, name="weights.bin"):
    """The model with its constants moved to a file of that name, and that file's contents."""
    model, weights = schema.ModelT.InitFromPackedBuf(data, 0), b""
    model.externalBufferGroups = [schema.ExternalBufferGroupT(each) for each in ("", name)]
    model.externalBuffers = []
    for tensor in (t for graph in model.subgraphs for t in graph.tensors if t.buffer):
        stored = model.buffers[tensor.buffer].data.tobytes()
        tensor.buffer, tensor.externalBuffer = 0, 0x80000001 + len(model.externalBuffers)
        entry = schema.ExternalBufferT(tensor.externalBuffer, 1, len(weights), len(stored), "")
        model.externalBuffers.append(entry)
        weights += stored + bytes(-len(stored) % 64)
    model.buffers = model.buffers[:1]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output()), weights


def dense(width=16, depth=2, batch=1, *, seed=0, signature="serving_default"):
    """x (batch, width) to y (batch, width), as `dense_reference`. batch=None is dynamic.

    width=2048, depth=6 is 100 MB.
    """
    graph = Graph(signature)
    shape = (batch, width)
    values = [graph.input("x", shape), *(graph.tensor(shape) for _ in range(depth - 1))]
    values.append(graph.output("y", shape))
    for (x, y), (weights, bias) in zip(
        pairwise(values), dense_layers(width, depth, seed), strict=True
    ):
        graph.op(
            "FULLY_CONNECTED",
            [x, graph.constant(weights), graph.constant(bias)],
            [y],
            "FullyConnectedOptions",
            fusedActivationFunction=int(y != values[-1]),
        )
    return build(graph)


def _binary(code, shape, dtype, signature):
    graph = Graph(signature)
    inputs = [graph.input(name, shape, dtype) for name in "ab"]
    graph.op(code, inputs, [graph.output("y", shape, dtype)], f"{code.title()}Options")
    return graph


def add(shape=(1, 4), dtype=np.float32, *, signature="serving_default"):
    """y = a + b."""
    return build(_binary("ADD", shape, dtype, signature))


def two_signatures(shape=(1, 4)):
    """Signatures "sub" (the first; y = a - b) and "add" (y = a + b)."""
    return build(*(_binary(code, shape, np.float32, code.lower()) for code in ("SUB", "ADD")))


def fan_out(shape=(1, 4), *, signature="serving_default"):
    """Inputs (b, a) to outputs (sum, difference, product): b + a, b - a and b * a.

    The order of neither is that of the names, of the signature or of the operators.
    """
    graph = Graph(signature)
    inputs = [graph.input(name, shape) for name in "ba"]
    total, difference, product = (
        graph.output(name, shape) for name in ("sum", "difference", "product")
    )
    for code, output in (("MUL", product), ("ADD", total), ("SUB", difference)):
        graph.op(code, inputs, [output], f"{code.title()}Options")
    return build(graph)


def quantized(shape=(1, 4), dtype=np.int8):
    """y = 2 x in real values. x has scale 0.05, zero point 3; y has 0.125, 5 (uint8: +128)."""
    offset = 128 if np.dtype(dtype) == np.uint8 else 0
    graph = Graph()
    x = graph.input("x", shape, dtype, quantization=(0.05, 3 + offset))
    y = graph.output("y", shape, dtype, quantization=(0.125, 5 + offset))
    graph.op("ADD", [x, x], [y], "AddOptions")
    return build(graph)


def gather(batch=1, dtype=np.int32):
    """ids (batch,) to y = TABLE[ids]."""
    graph = Graph()
    ids = graph.input("ids", (batch,), dtype)
    y = graph.output("y", (batch, TABLE.shape[1]))
    graph.op("GATHER", [graph.constant(TABLE), ids], [y], "GatherOptions")
    return build(graph)


def elementwise(code="NEG", shape=(1, 4), dtype=np.float32):
    """y = code(x), for an operator that needs no options."""
    graph = Graph()
    graph.op(code, [graph.input("x", shape, dtype)], [graph.output("y", shape, dtype)])
    return build(graph)


def cast(source, target, shape=(1, 4)):
    """y = x.astype(target)."""
    graph = Graph()
    x, y = graph.input("x", shape, source), graph.output("y", shape, target)
    types = {"inDataType": tensor_type(source), "outDataType": tensor_type(target)}
    graph.op("CAST", [x], [y], "CastOptions", **types)
    return build(graph)


def identity(dtype=np.float32, shape=(1, 4)):
    """y = x, through a Reshape, which takes any dtype. At most one dimension may be dynamic."""
    graph = Graph()
    target = [-1 if size is None else size for size in shape]
    inputs = [graph.input("x", shape, dtype), graph.constant(np.array(target, np.int32))]
    y = graph.output("y", shape, dtype)
    graph.op("RESHAPE", inputs, [y], "ReshapeOptions", newShape=target)
    return build(graph)


def string_input():
    return identity(str, (1,))


def where(shape=(6,)):
    """y = np.argwhere(x), for boolean x: a shape that depends on the data."""
    graph = Graph()
    x, y = graph.input("x", shape, bool), graph.output("y", (None, len(shape)), np.int64)
    graph.op("WHERE", [x], [y], "WhereOptions")
    return build(graph)


def hidden_variable(width=4):
    """A recurrent cell that keeps its state in a variable tensor."""
    graph = Graph()
    (weights, bias), (recurrent, _) = dense_layers(width, 2, 0)
    inputs = [
        graph.input("x", (1, width)),
        *(graph.constant(array) for array in (weights, recurrent, bias)),
        graph.tensor((1, width), name="state", variable=True),
    ]
    graph.op("RNN", inputs, [graph.output("y", (1, width))], "RNNOptions")
    return build(graph)
