"""The main graph of OpenVINO IR, as XML that can be changed."""

import re
from xml.etree.ElementTree import Element, SubElement

from asyncnnfw._tensors.interface import Sizes

Layer = Element


def attributes(layer: Layer) -> dict[str, str]:
    data = layer.find("data")
    return {} if data is None else data.attrib


def sizes_of(shape: str) -> Sizes | None:
    """None if the rank is unknown."""
    sizes = [size.strip() for size in shape.split(",") if size.strip()]
    return None if sizes == ["..."] else tuple(int(n) if n.isdecimal() else None for n in sizes)


class EditedNet:
    """Inputs and outputs come in the order of their layers."""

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
        """Those of a Parameter's or a Result's tensor, with OpenVINO's own choice first."""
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
        """Makes a layer of one output another operator, and moves it to the end."""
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
