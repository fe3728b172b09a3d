"""Reads an ONNX file's graph. The numbers are those of the fields in onnx.proto."""

import functools
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from asyncnnfw._errors import ModelError
from asyncnnfw._models.graph import (
    ABSENT,
    MAX_NESTING,
    Constant,
    Declared,
    Graph,
    ModelGraph,
    Node,
    Reference,
    values_of,
)
from asyncnnfw._models.protobuf import Message
from asyncnnfw._tensors.dtypes import Array

MODEL_GRAPH = 7
NUMBER_TYPES = {1: "f4", 2: "u1", 3: "i1", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}


class GraphField(IntEnum):
    NODE, INITIALIZER, INPUT, OUTPUT, VALUE_INFO, SPARSE_INITIALIZER = 1, 5, 11, 12, 13, 15


class AttributeType(IntEnum):
    FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS = range(1, 9)
    SPARSE_TENSOR = 11


def operator_kind(domain: str, name: str) -> str:
    return name if domain in ("", "ai.onnx") else f"{domain}:{name}"


def read(file: memoryview) -> ModelGraph:
    model = Message(file)
    if len(graphs := model.children(MODEL_GRAPH)) != 1:
        raise ModelError("it does not hold exactly one graph")
    versions = _versions(model.children(8))
    functions = {
        operator_kind(function.text(10), function.text(1)) + function.text(13): function
        for function in model.children(25)
    }

    @functools.cache
    def function(kind: str) -> Graph | None:
        return _function(functions[kind], versions) if kind in functions else None

    return ModelGraph("onnx", _graph(graphs[0], versions, 0), function)


def _versions(imports: list[Message]) -> dict[str, int]:
    return {operator_kind(entry.text(1), ""): entry.number(2) for entry in imports}


def _function(function: Message, versions: Mapping[str, int]) -> Graph:
    versions = {**versions, **_versions(function.children(9))}
    nodes = [_node(node, versions, 0) for node in function.children(7)]
    defaults = _Attributes(function.children(11), versions, 0)
    return Graph(function.texts(4), function.texts(5), nodes, defaults=defaults)


def _graph(graph: Message, versions: Mapping[str, int], depth: int) -> Graph:
    if depth > MAX_NESTING:
        raise ModelError("its graphs are nested too deeply")
    constants = {each.text(8): _constant(each) for each in graph.children(GraphField.INITIALIZER)}
    for sparse in graph.children(GraphField.SPARSE_INITIALIZER):
        constants[sparse.child(1).text(8)] = _sparse_constant(sparse)
    inputs, outputs = graph.children(GraphField.INPUT), graph.children(GraphField.OUTPUT)
    if depth == 0:
        optional = (each.text(1) for each in inputs if each.child(2).children(9))
        constants = dict.fromkeys(optional, ABSENT) | constants

    @functools.cache
    def described() -> dict[str, Message]:
        return {
            each.text(1): each
            for each in (*graph.children(GraphField.VALUE_INFO), *outputs, *inputs)
        }

    return Graph(
        [name for each in inputs if (name := each.text(1)) not in constants],
        [each.text(1) for each in outputs],
        [_node(node, versions, depth) for node in graph.children(GraphField.NODE)],
        constants,
        lambda name: _declared(described()[name]) if name in described() else None,
    )


def _declared(info: Message) -> Declared | None:
    for shape in info.child(2).child(1).children(2):
        dims = shape.children(1)
        return tuple(n if (n := dim.number(1, -1)) >= 0 else dim.text(2) or None for dim in dims)
    return None


def _node(node: Message, versions: Mapping[str, int], depth: int) -> Node:
    domain, listed = node.text(7), node.children(5)
    attributes = _Attributes(listed, versions, depth) if listed else {}
    bodies = [attributes[each.text(1)] for each in listed if each.child(6).data]
    kind = operator_kind(domain, node.text(4)) + node.text(8)
    if "broadcast" in attributes:  # Before version 7, operands were lined up in another way.
        kind = f"old:{kind}"
    version = versions.get(operator_kind(domain, ""), 0)
    return Node(kind, node.text(3), node.texts(1), node.texts(2), attributes, version, bodies)


class _Attributes(Mapping[str, Any]):
    """Decodes each on first use, because a forest has millions of numbers that no rule needs."""

    def __init__(self, listed: list[Message], versions: Mapping[str, int], depth: int) -> None:
        self._listed = {each.text(1): each for each in listed}
        self._decoded: dict[str, Any] = {}
        self._versions, self._depth = versions, depth

    def __getitem__(self, name: str) -> Any:
        if name not in self._decoded:
            self._decoded[name] = self._decode(self._listed[name])
        return self._decoded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def _decode(self, attribute: Message) -> Any:
        if reference := attribute.text(21):
            return Reference(reference)
        if attribute.child(6).data:
            return _graph(attribute.child(6), self._versions, self._depth + 1)
        match attribute.number(20):
            case AttributeType.FLOAT:
                return float(np.frombuffer(attribute.fixed(2), "<f4")[-1:].sum())
            case AttributeType.INT:
                return attribute.number(3)
            case AttributeType.STRING:
                return attribute.text(4)
            case AttributeType.TENSOR:
                return _constant(attribute.child(5))
            case AttributeType.FLOATS:
                return np.frombuffer(attribute.fixed(7), "<f4").tolist()
            case AttributeType.INTS:
                return attribute.numbers(8)
            case AttributeType.STRINGS:
                return list(attribute.texts(9))
            case AttributeType.SPARSE_TENSOR:
                return _sparse_constant(attribute.child(22))
        raise ValueError("an attribute has an unknown type")


def _sparse_constant(sparse: Message) -> Constant:
    return Constant(tuple(sparse.numbers(3)), lambda: None)


def _constant(tensor: Message) -> Constant:
    shape = tuple(tensor.numbers(1))

    def read() -> Array | None:
        dtype = NUMBER_TYPES.get(tensor.number(2))
        if dtype is None:
            return None
        if raw := tensor.child(9).data or tensor.fixed(4) or tensor.fixed(10):
            return values_of(raw, dtype, shape)
        numbers = np.array(tensor.numbers(5) + tensor.numbers(7))
        # A float16 is stored as its bits.
        return values_of(numbers.astype("u2" if dtype == "f2" else dtype).data, dtype, shape)

    return Constant(shape, read)
