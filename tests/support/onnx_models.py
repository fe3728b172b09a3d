"""Small ONNX models, as bytes. `node` and `build` make any other."""

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from support.dense_reference import dense_layers, dense_reference

__all__ = ["dense_reference"]

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
"""The rows that `embedding` picks from."""


def node(op, inputs, outputs, **attributes):
    """As in node("Add", "a b", "y")."""
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def tensor_type(dtype):
    return TensorProto.STRING if dtype is str else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value(name, spec):
    if isinstance(spec, ValueInfoProto):
        return spec
    dtype, shape = (np.float32, spec) if isinstance(spec, list) else spec
    return helper.make_tensor_value_info(name, tensor_type(dtype), shape)


def graph(nodes, inputs, outputs, initializers=None):
    """The body of a model, a Loop or an If; the arguments are those of `build`."""
    return helper.make_graph(
        nodes,
        "graph",
        [_value(*item) for item in inputs.items()],
        [_value(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), k) for k, v in (initializers or {}).items()],
    )


def build(nodes, inputs, outputs, initializers=None, *, opset=17):
    """As in build([node("Add", "x one", "y")], {"x": ["n", 4]}, {"y": ["n", 4]}, {"one": array}).

    An input or output is a list (the shape of a float32 tensor) or a tuple (dtype, shape).
    A string or None in a shape is a dynamic dimension.
    """
    body = graph(nodes, inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(body, ir_version=8, opset_imports=opsets).SerializeToString()


def save_apart(model, folder):
    """Writes model.onnx, with its larger weights in model.onnx_data, and returns its path."""
    folder.mkdir()
    path, parsed = folder / "model.onnx", onnx.load_from_string(model)
    onnx.save(parsed, path, save_as_external_data=True, location="model.onnx_data")
    return path


def dense(width=16, depth=2, batch="n", *, seed=0):
    """x (batch, width) to y (batch, width), as `dense_reference`. width=2048, depth=6 is 100 MB."""
    nodes, initializers, value = [], {}, "x"
    for i, (weights, bias) in enumerate(dense_layers(width, depth, seed)):
        initializers |= {f"w{i}": weights, f"b{i}": bias}
        last = i == depth - 1
        nodes.append(node("Gemm", f"{value} w{i} b{i}", "y" if last else f"z{i}", transB=1))
        if not last:
            nodes.append(node("Relu", f"z{i}", value := f"a{i}"))
    return build(nodes, {"x": [batch, width]}, {"y": [batch, width]}, initializers)


def identity(dtype=np.float32, shape=("n", 4)):
    return build([node("Identity", "x", "y")], {"x": (dtype, shape)}, {"y": (dtype, shape)})


def add(shape=("n", 4), dtype=np.float32):
    """y = a + b."""
    spec = (dtype, shape)
    return build([node("Add", "a b", "y")], {"a": spec, "b": spec}, {"y": spec})


def fan_out(shape=(1, 4)):
    """Inputs (b, a) to outputs (sum, difference, product): b + a, b - a and b * a."""
    nodes = [node("Mul", "b a", "product"), node("Add", "b a", "sum")]
    nodes.append(node("Sub", "b a", "difference"))
    outputs = {name: list(shape) for name in ("sum", "difference", "product")}
    return build(nodes, {"b": list(shape), "a": list(shape)}, outputs)


def nonzero(shape=("n",), dtype=np.float32):
    """y = np.array(np.nonzero(x)): a shape that depends on the data."""
    outputs = {"y": (np.int64, [len(shape), "found"])}
    return build([node("NonZero", "x", "y")], {"x": (dtype, shape)}, outputs)


def embedding(shape=("n", "length")):
    """y = TABLE[ids], for int64 ids. On ONNX Runtime an id past the table fails the run."""
    inputs, outputs = {"ids": (np.int64, shape)}, {"y": [*shape, TABLE.shape[1]]}
    return build([node("Gather", "table ids", "y")], inputs, outputs, {"table": TABLE})


def string_input():
    return identity(str, ["n"])


def sequence_input():
    inputs = {"x": helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, [4])}
    return build([node("SequenceLength", "x", "y")], inputs, {"y": (np.int64, [])})


def slow(batch="n"):
    """y = x, for x (batch, 1), after max(x) turns of a Loop.

    A turn takes a few microseconds, so 1e5 is a long run and 1e12 ends only if it is stopped.
    Values up to 1 take no time, so made-up inputs pass. It batches only with verify=False.
    """
    flag, shape = (bool, []), [batch, 1]
    body = graph(
        [node("Identity", "more", "again"), node("Neg", "old", "m"), node("Neg", "m", "new")],
        {"turn": (np.int64, []), "more": flag, "old": shape},
        {"again": flag, "new": shape},
    )
    nodes = [
        node("ReduceMax", "x", "largest", keepdims=0),
        node("Cast", "largest", "turns", to=TensorProto.INT64),
        node("Loop", "turns true x", "y", body=body),
    ]
    return build(nodes, {"x": shape}, {"y": shape}, {"true": True})
