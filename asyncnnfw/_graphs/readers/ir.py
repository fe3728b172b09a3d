"""Reads the main graph of OpenVINO IR."""

from collections.abc import Sequence
from xml.etree import ElementTree

from asyncnnfw._errors import ModelError
from asyncnnfw._graphs.graph import Constant, Declared, Graph, ModelGraph, Node, values_of
from asyncnnfw._tensors.dtypes import Array

_NUMBER_TYPES = {"f32": "f4", "f64": "f8", "i32": "i4", "i64": "i8", "boolean": "?", "u8": "u1"}


def read(
    file: memoryview, weights: memoryview, inputs: Sequence[str], outputs: Sequence[str]
) -> ModelGraph:
    """`inputs` and `outputs` are the engine's names for them, in its order."""
    net = ElementTree.fromstring(bytes(file))
    sources = {
        (
            edge.get("to-layer"),
            edge.get("to-port"),
        ): f"{edge.get('from-layer')}:{edge.get('from-port')}"
        for edge in net.iterfind("edges/edge")
    }
    nodes, constants, parameters, results = [], {}, [], []
    declared: dict[str, Declared] = {}
    names: dict[str, list[str]] = {}
    for layer in net.iterfind("layers/layer"):
        number, kind, data = layer.get("id"), layer.get("type", ""), layer.find("data")
        attributes = {} if data is None else data.attrib
        operands = [sources[number, port.get("id")] for port in layer.iterfind("input/port")]
        made = []
        for port in layer.iterfind("output/port"):
            made.append(name := f"{number}:{port.get('id')}")
            dims = [dim.text or "" for dim in port.iterfind("dim")]
            declared[name] = tuple(int(dim) if dim.isdecimal() else None for dim in dims)
            names[name] = port.get("names", "").split(",")
        if kind == "Parameter":
            parameters += made
        elif kind == "Result":
            results += operands
        elif kind == "Const":
            constants[made[0]] = _constant(weights, attributes)
        else:
            nodes.append(Node(kind, layer.get("name", ""), operands, made, attributes))

    def in_order(tensors: list[str], wanted: Sequence[str]) -> list[str]:
        by_name = {name: tensor for tensor in tensors for name in names[tensor]}
        if len(tensors) > 1 and not by_name.keys() >= set(wanted):
            raise ModelError("its inputs or outputs have no names")
        return [by_name[name] for name in wanted] if len(tensors) > 1 else tensors

    graph = Graph(
        in_order(parameters, inputs), in_order(results, outputs), nodes, constants, declared.get
    )
    return ModelGraph("openvino", graph)


def _constant(weights: memoryview, attributes: dict[str, str]) -> Constant:
    shape = tuple(int(size) for size in attributes["shape"].split(",") if size.strip())

    def read() -> Array | None:
        if not (dtype := _NUMBER_TYPES.get(attributes["element_type"])):
            return None
        start = int(attributes["offset"])
        return values_of(weights[start : start + int(attributes["size"])], dtype, shape)

    return Constant(shape, read)
