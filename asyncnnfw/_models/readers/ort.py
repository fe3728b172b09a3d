"""Reads the graph of a file in ONNX Runtime's own format. Its operators are ONNX's.

The numbers are those of the fields in ort.fbs. ONNX Runtime's wheel has a reader, but importing it
would start the whole engine.
"""

from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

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
from asyncnnfw._models.readers.onnx import NUMBER_TYPES, AttributeType, operator_kind


class _Table:
    """A FlatBuffers table whose fields go by number. An absent field is empty."""

    def __init__(self, file: memoryview, reference: int) -> None:
        self._table = Table(file, Table(file, 0).Indirect(reference))

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def _references(self, field: int) -> range:
        offset = self._offset(field)
        start = self._table.Vector(offset) if offset else 0
        return range(start, start + 4 * self._table.VectorLen(offset) if offset else 0, 4)

    def number(self, field: int, kind: Any = number_types.Int32Flags) -> Any:
        return self._table.GetSlot(4 + 2 * field, 0, kind)

    def array(self, field: int, kind: Any) -> Any:
        offset = self._offset(field)
        return self._table.GetVectorAsNumpy(kind, offset) if offset else np.zeros(0)

    def text(self, field: int) -> str:
        offset = self._offset(field)
        return self._text(self._table.Pos + offset) if offset else ""

    def texts(self, field: int) -> list[str]:
        return [self._text(reference) for reference in self._references(field)]

    def child(self, field: int) -> "_Table | None":
        offset = self._offset(field)
        return _Table(self._table.Bytes, self._table.Pos + offset) if offset else None

    def children(self, field: int) -> list["_Table"]:
        return [_Table(self._table.Bytes, reference) for reference in self._references(field)]

    def _text(self, reference: int) -> str:
        return str(self._table.String(reference), "utf-8", "surrogateescape")


def read(file: memoryview) -> ModelGraph:
    model = _Table(file, 0).child(1)
    return ModelGraph("onnx", _graph(model and model.child(7), 0))


def _graph(graph: _Table | None, depth: int) -> Graph:
    if graph is None or depth > MAX_NESTING:
        raise ModelError("it holds no graph, or graphs that are nested too deeply")
    constants = {tensor.text(0): _constant(tensor) for tensor in graph.children(0)}
    described = {value.text(0): value for value in graph.children(1)}
    return Graph(
        [name for name in graph.texts(5) if name not in constants],
        graph.texts(6),
        [_node(node, depth) for node in graph.children(2)],
        constants,
        lambda name: _declared(described.get(name)),
    )


def _declared(value: _Table | None) -> Declared | None:
    kind = value and value.child(2)
    tensor = kind.child(2) if kind and kind.number(1, number_types.Uint8Flags) == 1 else None
    if not (shape := tensor and tensor.child(1)):
        return None

    def size(dimension: _Table | None) -> int | str | None:
        if dimension and dimension.number(0, number_types.Int8Flags) == 1:
            return int(dimension.number(1, number_types.Int64Flags))
        return (dimension and dimension.text(2)) or None

    return tuple(size(dimension.child(0)) for dimension in shape.children(0))


def _node(node: _Table, depth: int) -> Node:
    attributes = {each.text(0): _attribute(each, depth) for each in node.children(10)}
    bodies = [value for value in attributes.values() if isinstance(value, Graph)]
    kind = operator_kind(node.text(2), node.text(5))
    return Node(
        kind, node.text(0), node.texts(8), node.texts(9), attributes, node.number(3), bodies
    )


def _attribute(attribute: _Table, depth: int) -> Any:
    match attribute.number(2):
        case AttributeType.FLOAT:
            return attribute.number(3, number_types.Float32Flags)
        case AttributeType.INT:
            return attribute.number(4, number_types.Int64Flags)
        case AttributeType.STRING:
            return attribute.text(5)
        case AttributeType.TENSOR if tensor := attribute.child(6):
            return _constant(tensor)
        case AttributeType.GRAPH:
            return _graph(attribute.child(7), depth + 1)
        case AttributeType.FLOATS:
            return attribute.array(8, number_types.Float32Flags).tolist()
        case AttributeType.INTS:
            return attribute.array(9, number_types.Int64Flags).tolist()
        case AttributeType.STRINGS:
            return attribute.texts(10)
    return None


def _constant(tensor: _Table) -> Constant:
    shape = tuple(tensor.array(2, number_types.Int64Flags).tolist())
    dtype, raw = NUMBER_TYPES.get(tensor.number(3)), tensor.array(4, number_types.Uint8Flags).data
    return Constant(shape, lambda: values_of(raw, dtype, shape) if dtype else None)
