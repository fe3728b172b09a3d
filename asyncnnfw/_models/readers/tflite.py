"""Reads a TFLite or circle file's graph, with LiteRT's schema. They agree on all that is read."""

import functools
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from asyncnnfw._models.graph import Constant, Declared, Graph, ModelGraph, Node, values_of

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_CIRCLE_KINDS = {-2: "INSTANCE_NORM"}
_TYPES = schema.TensorType
_NUMBER_TYPES = {_TYPES.FLOAT32: "f4", _TYPES.INT32: "i4", _TYPES.INT64: "i8", _TYPES.BOOL: "?"}
_CAST_KINDS = {_TYPES.FLOAT32: "f", _TYPES.INT32: "i", _TYPES.INT64: "i", _TYPES.BOOL: "b"}


def read(file: memoryview, signature: str) -> ModelGraph:
    """Reads the signature's graph, or the file's first. The file must have been checked."""
    model = schema.Model.GetRootAs(file)
    kinds = [_kind(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]

    @functools.cache
    def subgraph(number: str) -> Graph | None:
        known = number.isdecimal() and int(number) < model.SubgraphsLength()
        return _graph(model, model.Subgraphs(int(number)), kinds) if known else None

    signatures = map(model.SignatureDefs, range(model.SignatureDefsLength()))
    chosen = (s for s in signatures if signature in ("", _text(s.SignatureKey())))
    main = subgraph(str(next((each.SubgraphIndex() for each in chosen), 0)))
    assert main is not None
    return ModelGraph("tflite", main, subgraph)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _listed(vector: Any) -> list[int]:
    return vector.tolist() if isinstance(vector, np.ndarray) else []  # An absent one is 0.


def _kind(code: Any) -> str:
    if (small := code.DeprecatedBuiltinCode()) < 0:
        return _CIRCLE_KINDS.get(small, f"circle operator {small}")
    kind = _KINDS.get(number := max(small, code.BuiltinCode()), f"operator {number}")
    return f"custom:{_text(code.CustomCode())}" if kind == "CUSTOM" else kind


def _names(indices: Any) -> list[str]:
    return [str(index) if index >= 0 else "" for index in _listed(indices)]


def _graph(model: Any, graph: Any, kinds: list[str]) -> Graph:
    tensors = [graph.Tensors(i) for i in range(graph.TensorsLength())]
    nodes = [_node(graph.Operators(i), kinds, tensors) for i in range(graph.OperatorsLength())]
    inputs = _names(graph.InputsAsNumpy())
    latest = _follow_variables(nodes, [name for name in inputs if tensors[int(name)].IsVariable()])
    outputs = [latest.get(name, name) for name in _names(graph.OutputsAsNumpy())]
    made = {*inputs, *(name for node in nodes for name in node.outputs)}
    constants = {
        str(i): _constant(model, each) for i, each in enumerate(tensors) if str(i) not in made
    }

    def declared(name: str) -> Declared:
        tensor = tensors[int(name.rstrip("'"))]
        shape = _listed(tensor.ShapeSignatureAsNumpy()) or _listed(tensor.ShapeAsNumpy())
        return tuple(size if size >= 0 else None for size in shape)

    return Graph(inputs, outputs, nodes, constants, declared)


def _follow_variables(nodes: list[Node], variables: list[str]) -> dict[str, str]:
    """An operator may overwrite a variable operand, so each is made a further result of it.

    Returns the name of each variable's last value.
    """
    latest = {name: name for name in variables}
    for node in nodes if variables else ():
        used = [name for name in node.inputs if name in latest]
        node.inputs = [latest.get(name, name) for name in node.inputs]
        for name in used:
            latest[name] += "'"
            node.outputs = [*node.outputs, latest[name]]
    return latest


def _constant(model: Any, tensor: Any) -> Constant:
    shape = tuple(_listed(tensor.ShapeAsNumpy()))

    def read() -> Any:
        dtype, scales = _NUMBER_TYPES.get(tensor.Type()), tensor.Quantization()
        if not dtype or tensor.Sparsity() or (scales and scales.ScaleLength()):
            return None
        raw = model.Buffers(tensor.Buffer()).DataAsNumpy()
        return values_of(raw.data if isinstance(raw, np.ndarray) else b"", dtype, shape)

    return Constant(shape, read)


def _node(operator: Any, kinds: list[str], tensors: list[Any]) -> Node:
    kind = kinds[operator.OpcodeIndex()]
    inputs, outputs = _names(operator.InputsAsNumpy()), _names(operator.OutputsAsNumpy())
    options = schema.BuiltinOptionsCreator(operator.BuiltinOptionsType(), operator.BuiltinOptions())
    attributes = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in (vars(options) if options else {}).items()
    }
    result = tensors[int(outputs[0])] if outputs else None
    if kind == "CAST" and result:
        attributes["kind"] = _CAST_KINDS.get(result.Type(), "other")
    return Node(kind, _text(result.Name()) if result else "", inputs, outputs, attributes)
