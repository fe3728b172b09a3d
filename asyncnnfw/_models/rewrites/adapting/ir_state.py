"""Turns the variables of OpenVINO IR into its last inputs and outputs."""

import functools
from typing import Any

import numpy as np

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._models.rewrites.adapting.ir_file import EditedNet, Layer, attributes, sizes_of
from asyncnnfw._tensors.dtypes import Array, dtype_named
from asyncnnfw._tensors.interface import Sizes, Variable, filled

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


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
            raise UnsupportedError(
                f"the model keeps state in the variable {name!r}, whose initial value is not a "
                "constant, so that each caller cannot be given its own; export the state as inputs "
                "and outputs, and carry it with open_session(..., state={output: input})"
            ) from None
    for number, (read, assign, _) in enumerate(found):
        element, shape = _type_of(read)
        net.disconnect(read)
        net.replace(read, "Parameter", f"hidden state {number}", element_type=element, shape=shape)
        net.replace(assign, "Convert", f"next hidden state {number}", destination_type=element)
        net.add_result(assign)
    return [variable for _, _, variable in found]


def _type_of(layer: Layer) -> tuple[str, str]:
    """The element type and shape of its only output, as a Parameter spells them."""
    (port,) = layer.findall("output/port")
    element = port.get("precision", "").lower().replace("fp", "f").replace("bool", "boolean")
    return element, ",".join(dim.text or "" for dim in port.iterfind("dim")).replace("-1", "?")


def _declared(layer: Layer) -> Sizes:
    """The shape that the file stores for a layer's only output."""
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
        """The constant that is broadcast to make a tensor."""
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
                value = self._value(sources[0])
                return (
                    value
                    if value.dtype == object
                    else value.astype(_dtype(data["destination_type"]))
                )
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
