"""Adapts OpenVINO IR. OpenVINO infers every shape again as it reads the file."""

import functools
import re
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from asyncnnfw._models.rewrites.adapting.options import (
    Adapted,
    changes_tensors,
    chosen_outputs,
    new_shapes,
    unexposable,
)
from asyncnnfw._options import Options
from asyncnnfw._tensors.dtypes import Array, dtype_named
from asyncnnfw._tensors.interface import Interface, Sizes, Variable, filled

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
Layer = Element


def attributes(layer: Layer) -> dict[str, str]:
    data = layer.find("data")
    return {} if data is None else data.attrib


def sizes_of(shape: str) -> Sizes | None:
    sizes = [size.strip() for size in shape.split(",") if size.strip()]
    return None if sizes == ["..."] else tuple(int(n) if n.isdecimal() else None for n in sizes)


class EditedNet:
    """Its inputs and outputs come in the order of their layers."""

    def __init__(self, root: Element) -> None:
        self.root = root
        (self.layers,), (self._edges,) = root.findall("layers"), root.findall("edges")
        self._by_id = {layer.get("id"): layer for layer in self.layers}
        self._edge_to = {(edge.get("to-layer"), edge.get("to-port")): edge for edge in self._edges}

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.get("type") == kind]

    def _edges_into(self, layer: Layer) -> list[Element]:
        return [self._edge_to[layer.get("id"), p.get("id")] for p in layer.iterfind("input/port")]

    def sources(self, layer: Layer) -> list[Layer]:
        return [self._by_id[edge.get("from-layer")] for edge in self._edges_into(layer)]

    def names(self, layer: Layer) -> list[str]:
        """Lists the names of a Parameter's or a Result's tensor, with OpenVINO's choice first."""
        ports = layer.findall("output/port")
        for edge, source in zip(self._edges_into(layer), self.sources(layer), strict=True):
            ports = [
                p for p in source.iterfind("output/port") if p.get("id") == edge.get("from-port")
            ]
        listed = layer.get("output_names") or ports[0].get("names", "")
        return sorted(name.replace("\\,", ",") for name in re.split(r"(?<!\\),", listed) if name)

    def disconnect(self, layer: Layer) -> None:
        for edge in self._edges_into(layer):
            self._edges.remove(edge)
        for ports in layer.findall("input"):
            layer.remove(ports)

    def replace(self, layer: Layer, kind: str, tensor_name: str, **data: str) -> None:
        layer.attrib |= {"type": kind, "version": "opset1"}
        for old in (*layer.findall("data"), *layer.findall("rt_info")):
            layer.remove(old)
        SubElement(layer, "data", data)
        if layer.find("output") is None:
            SubElement(SubElement(layer, "output"), "port", id="1")
        layer.findall("output/port")[0].set("names", tensor_name)
        self.layers.remove(layer)
        self.layers.append(layer)

    def add_result(self, layer: Layer) -> None:
        (port,) = layer.findall("output/port")
        number = str(1 + max(int(each or 0) for each in self._by_id))
        name = f"{port.get('names')}/result"
        result = SubElement(
            self.layers, "layer", id=number, name=name, type="Result", version="opset1"
        )
        self._by_id[number] = result
        SubElement(SubElement(result, "input"), "port", id="0")
        ends = {"from-layer": layer.attrib["id"], "from-port": port.attrib["id"]}
        SubElement(self._edges, "edge", ends | {"to-layer": number, "to-port": "0"})


def adapt(file: memoryview, weights: memoryview, options: Options) -> Adapted:
    text = bytes(file)
    if not changes_tensors(options) and b'type="Assign"' not in text:
        return Adapted(None, Interface())
    net = EditedNet(ElementTree.fromstring(text))
    parameters, results = net.of_kind("Parameter"), net.of_kind("Result")

    def names(kind: str, layers: list[Layer]) -> list[list[str]]:
        return [net.names(layer) or [f"{kind}{i}"] for i, layer in enumerate(layers)]

    chosen = chosen_outputs(options.outputs, names("output", results))
    declared = [sizes_of(attributes(layer)["shape"]) for layer in parameters]
    new = new_shapes(options.input_shapes, names("input", parameters), declared)
    for i, shape in new.shapes.items():
        attributes(parameters[i])["shape"] = ",".join("?" if n is None else str(n) for n in shape)
    for i, result in enumerate(results):
        if i not in chosen:
            net.disconnect(result)
        net.layers.remove(result)
    net.layers.extend(results[i] for i in chosen)
    state = expose_state(net, weights)
    return Adapted(ElementTree.tostring(net.root), Interface(state, bounds=new.bounds))


class _NotConstantError(Exception):
    """An initial value depends on more than constants and the inputs' shapes."""


def expose_state(net: EditedNet, weights: memoryview) -> list[Variable]:
    evaluator = _Evaluator(net, weights)
    reads = net.of_kind("ReadValue")
    found = []
    for assign in net.of_kind("Assign"):
        name = attributes(assign)["variable_id"]
        (read,) = (each for each in reads if attributes(each)["variable_id"] == name)
        try:
            found.append((read, assign, evaluator.variable(read)))
        except _NotConstantError:
            raise unexposable(name, "whose initial value is not a constant") from None
    for number, (read, assign, _) in enumerate(found):
        element, shape = _type_of(read)
        net.disconnect(read)
        net.replace(read, "Parameter", f"hidden state {number}", element_type=element, shape=shape)
        net.replace(assign, "Convert", f"next hidden state {number}", destination_type=element)
        net.add_result(assign)
    return [variable for _, _, variable in found]


def _type_of(layer: Layer) -> tuple[str, str]:
    (port,) = layer.findall("output/port")
    element = port.get("precision", "").lower().replace("fp", "f").replace("bool", "boolean")
    return element, ",".join(dim.text or "" for dim in port.iterfind("dim")).replace("-1", "?")


def _declared(layer: Layer) -> Sizes:
    if len(layer.findall("output/port")) != 1:
        raise _NotConstantError
    return sizes_of(_type_of(layer)[1]) or ()


def _dtype(element: str) -> np.dtype[Any]:
    letters = element.rstrip("0123456789")
    return dtype_named(_KINDS.get(letters, "bool") + element.removeprefix(letters))


class _Evaluator:
    """Computes initial values. A dynamic size stands as its input's position and its axis."""

    def __init__(self, net: EditedNet, weights: memoryview) -> None:
        self._net, self._weights = net, weights
        self._parameters = net.of_kind("Parameter")
        self._value = functools.cache(self._evaluate)

    def variable(self, read: Layer) -> Variable:
        dtype, sources = _dtype(_type_of(read)[0]), self._net.sources(read)
        declared = _declared(read)
        if not sources:  # OpenVINO starts with zeros, and with nothing on a dynamic axis.
            return Variable(filled([size or 0 for size in declared], 0, dtype))
        (source,) = sources
        sizes: Any = self._shape(source) if None in declared else declared
        follows = {axis: size for axis, size in enumerate(sizes) if isinstance(size, tuple)}
        least = [1 if axis in follows else size for axis, size in enumerate(sizes)]
        return Variable(filled(least, self._repeated(source), dtype), follows)

    def _repeated(self, layer: Layer) -> Array:
        sources = self._net.sources(layer)
        if layer.get("type") == "Convert":
            return self._repeated(sources[0]).astype(_dtype(attributes(layer)["destination_type"]))
        if layer.get("type") == "Broadcast" and len(sources) == 2:
            return self._repeated(sources[0])
        return self._numbers(layer)

    def _shape(self, layer: Layer) -> Array:
        declared, sources = _declared(layer), self._net.sources(layer)
        match layer.get("type"):
            case "Parameter":
                position = self._parameters.index(layer)
                return np.fromiter(((position, axis) for axis in range(len(declared))), object)
            case "Convert":
                return self._shape(sources[0])
            case "Transpose":
                return self._shape(sources[0])[self._numbers(sources[1])]
            case "Broadcast" if (
                None in declared and attributes(layer).get("mode") != "bidirectional"
            ):
                return self._value(sources[1])
        if None in declared:
            raise _NotConstantError
        return np.array(declared, np.int64)

    def _numbers(self, layer: Layer) -> Array:
        if (value := self._value(layer)).dtype == object:
            raise _NotConstantError
        return value

    def _evaluate(self, layer: Layer) -> Array:
        data, sources = attributes(layer), self._net.sources(layer)
        match layer.get("type"):
            case "Const":
                raw = self._weights[int(data["offset"]) :][: int(data["size"])]
                shape: Any = sizes_of(data["shape"])
                return np.frombuffer(raw, _dtype(data["element_type"])).reshape(shape).copy()
            case "Convert":
                value, dtype = self._value(sources[0]), data["destination_type"]
                return value if value.dtype == object else value.astype(_dtype(dtype))
            case "ShapeOf":
                return self._shape(sources[0])
            case "Gather" if (value := self._value(sources[0])).ndim == 1:
                indices = self._numbers(sources[1])
                return value[indices.ravel()].reshape(indices.shape)
            case "Concat" if all(v.ndim == 1 for v in map(self._value, sources)):
                return np.concatenate([self._value(source) for source in sources])
            case "Unsqueeze" | "Reshape" if (value := self._value(sources[0])).size == 1:
                return value.reshape([1] * len(layer.findall("output/port/dim")))
        raise _NotConstantError
