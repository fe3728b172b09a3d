from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree import ElementTree

from asyncnnfw._errors import ModelError
from asyncnnfw._models.graph import (
    MAX_NESTING,
    Constant,
    Declared,
    Graph,
    ModelGraph,
    Node,
    values_of,
)
from asyncnnfw._tensors.dtypes import Array

_NUMBER_TYPES = {"f32": "f4", "f64": "f8", "i32": "i4", "i64": "i8", "boolean": "?", "u8": "u1"}
_NUMBER_TYPES |= {"u32": "u4", "u64": "u8", "i8": "i1", "f16": "f2"}


class Port(NamedTuple):
    """Joins an operand or a result of a node to one of its body's."""

    outer: int
    inner: int
    axis: int | None
    """A loop cuts the operand, or joins the results of its turns, along this axis."""
    length: int  # The size of each cut.


class Body(NamedTuple):
    """An attribute of a branch or a loop. Numbers are positions among its inputs and outputs."""

    graph: Graph
    operands: Sequence[Port]
    results: Sequence[Port]
    carried: dict[int, int]
    """For an input, the output that takes its place in the next turn."""
    conditions: Sequence[int]
    """The output that says whether there is a next turn, if any does."""


def ir_bodies(node: Node) -> list[Graph]:
    return [each.graph for each in node.attributes.values() if isinstance(each, Body)]


def read(file: memoryview, weights: memoryview) -> ModelGraph:
    names: dict[str, list[str]] = {}
    graph, _ = _graph(ElementTree.fromstring(bytes(file)), weights, names, 0)
    return ModelGraph("openvino", graph, names=names)


def in_order(model: ModelGraph, inputs: Sequence[str], outputs: Sequence[str]) -> ModelGraph:
    """Puts them in the engine's order, which for those that have no names is the file's."""

    def ordered(tensors: Sequence[str], wanted: Sequence[str]) -> Sequence[str]:
        by_name = {name: tensor for tensor in tensors for name in model.names[tensor]}
        named = [by_name[name] for name in wanted if name in by_name]
        others = iter(tensor for tensor in tensors if tensor not in named)
        found = [by_name.get(name) or next(others, "") for name in wanted]
        if sorted(found) != sorted(tensors):
            raise ModelError("the engine gives it other inputs or outputs")
        return found

    main = model.main
    inputs, outputs = ordered(main.inputs, inputs), ordered(main.outputs, outputs)
    return replace(model, main=replace(main, inputs=inputs, outputs=outputs))


def _graph(
    net: Any, weights: memoryview, names: dict[str, list[str]], depth: int
) -> tuple[Graph, dict[str, int]]:
    """Also returns the position of each layer that is an input or output, and fills `names`."""
    if depth > MAX_NESTING:
        raise ModelError("its graphs are nested too deeply")
    sources = {
        (e.get("to-layer"), e.get("to-port")): f"{e.get('from-layer')}:{e.get('from-port')}"
        for e in net.iterfind("edges/edge")
    }
    nodes, constants, positions = [], {}, {}
    parameters: list[str] = []
    results: list[str] = []
    declared: dict[str, Declared] = {}
    for layer in net.iterfind("layers/layer"):
        number, kind, data = layer.get("id"), layer.get("type", ""), layer.find("data")
        attributes: dict[str, Any] = {} if data is None else data.attrib
        operands = [sources[number, port.get("id")] for port in layer.iterfind("input/port")]
        made = []
        for port in layer.iterfind("output/port"):
            made.append(name := f"{number}:{port.get('id')}")
            dims = [dim.text or "" for dim in port.iterfind("dim")]
            declared[name] = tuple(int(dim) if dim.isdecimal() else None for dim in dims)
            names[name] = port.get("names", "").split(",")
        if kind == "Parameter":
            positions[number] = len(parameters)
            parameters += made
        elif kind == "Result":
            positions[number] = len(results)
            results += operands
        elif kind == "Const":
            constants[made[0]] = _constant(weights, attributes)
        else:
            for prefix in "", "then_", "else_":
                if layer.find(f"{prefix}body") is not None:
                    attributes[f"{prefix}body"] = _body(layer, prefix, weights, depth + 1)
            opset = layer.get("version", "").removeprefix("opset")
            version = int(opset) if opset.isdecimal() else 0
            nodes.append(Node(kind, layer.get("name", ""), operands, made, attributes, version))
    return Graph(parameters, results, nodes, constants, declared.get), positions


def _body(layer: Any, prefix: str, weights: memoryview, depth: int) -> Body:
    graph, positions = _graph(layer.find(f"{prefix}body"), weights, {}, depth)

    def ports(side: str) -> list[Port]:
        """Sorts them in the node's own order. An `outer` of -1 is for the loop itself."""
        found = [
            Port(
                int(entry.get("external_port_id")),
                positions[entry.get("internal_layer_id")],
                int(entry.get("axis")) if entry.get("axis") else None,
                int(entry.get("part_size", 1)),
            )
            for entry in layer.iterfind(f"{prefix}port_map/{side}")
        ]
        return sorted(found, key=lambda port: port.outer)

    edges = layer.iterfind("back_edges/edge")
    return Body(
        graph,
        [port for port in ports("input") if port.outer >= 0],
        [port for port in ports("output") if port.outer >= 0],
        {positions[edge.get("to-layer")]: positions[edge.get("from-layer")] for edge in edges},
        [port.inner for port in ports("output") if port.outer < 0],
    )


def _constant(weights: memoryview, attributes: dict[str, str]) -> Constant:
    shape = tuple(int(size) for size in attributes["shape"].split(",") if size.strip())

    def read() -> Array | None:
        if not (dtype := _NUMBER_TYPES.get(attributes["element_type"])):
            return None
        start = int(attributes["offset"])
        return values_of(weights[start : start + int(attributes["size"])], dtype, shape)

    return Constant(shape, read)
