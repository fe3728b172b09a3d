"""Guards the lookups of OpenVINO IR. A tensor is the ids of its layer and of its port."""

import itertools
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from asyncnnfw._models.graph import Graph, ModelGraph, Node
from asyncnnfw._models.readers.ir import ir_bodies
from asyncnnfw._models.rewrites.guarding.lookups import Lookup
from asyncnnfw._models.rewrites.guarding.writer import PREFIX, GuardWriter, Kind
from asyncnnfw._models.source import ModelSource, mapped, private_copy

Tensor = tuple[str, str]

_KINDS = {"add": "Add", "multiply": "Multiply", "less": "Less"}
_KINDS |= {"and": "LogicalAnd", "not": "LogicalNot"}
_STACKED = {"axis": "0", "start": "0", "end": "-1", "stride": "1", "part_size": "1"}


class Writer(GuardWriter[Tensor]):
    def rewrite(self, source: ModelSource, model: ModelGraph, _: str) -> ModelSource:
        self._net = root = ElementTree.fromstring(bytes(mapped(source.blob)))
        last = max(int(layer.attrib["id"]) for layer in root.iter("layer"))
        self._ids = map(str, itertools.count(last + 1))
        weights = mapped(source.weights)
        self._offset, self._constants = len(weights), bytearray(-len(weights) % 8)
        self._graph(root, model.main)
        return replace(
            source,
            blob=private_copy([ElementTree.tostring(root)], "ir"),
            weights=private_copy([weights, self._constants], "ir"),
        )

    def _graph(self, net: Element, graph: Graph) -> str:
        """Returns the id of the new Result."""
        outer, self._net, counts = self._net, net, []
        layers = {layer.get("id"): layer for layer in net.iterfind("layers/layer")}
        edges = {(e.get("to-layer"), e.get("to-port")): e for e in net.iterfind("edges/edge")}
        for node in filter(self._holds_lookup, graph.nodes):
            layer = layers[number := node.outputs[0].partition(":")[0]]
            into = [edges[number, port.get("id")] for port in layer.iterfind("input/port")]
            operands = [(edge.attrib["from-layer"], edge.attrib["from-port"]) for edge in into]
            counts += self.guard(node, operands) + self._bodies(layer, node)
            for edge, (source, port) in zip(into, operands, strict=True):
                edge.attrib |= {"from-layer": source, "from-port": port}
        result, self._net = self._add("Result", self.add_up(counts))[0], outer
        return result

    def _holds_lookup(self, node: Node) -> bool:
        inner = (each for body in ir_bodies(node) for each in body.nodes)
        return node in self.unguarded or any(map(self._holds_lookup, inner))

    def _bodies(self, layer: Element, node: Node) -> list[Tensor]:
        """Gives a branch or a loop one more result. A loop stacks that of each turn."""
        prefixes = [p for p in ("", "then_", "else_") if f"{p}body" in node.attributes]
        if not prefixes:
            return []
        port = str(len(node.inputs) + len(node.outputs))
        SubElement(layer.findall("output")[0], "port", id=port, precision="FP32")
        for prefix in prefixes:
            (net,), (ports,) = layer.findall(f"{prefix}body"), layer.findall(f"{prefix}port_map")
            result = self._graph(net, node.attributes[f"{prefix}body"].graph)
            ends = {"external_port_id": port, "internal_layer_id": result}
            SubElement(ports, "output", ends if prefix else ends | _STACKED)
        return [self.total((layer.attrib["id"], port))]

    def _add(self, kind: str, *operands: Tensor, version: int = 1, **data: str) -> Tensor:
        (layers,), (edges,) = self._net.findall("layers"), self._net.findall("edges")
        number = next(self._ids)
        about = {"id": number, "name": PREFIX + number, "type": kind, "version": f"opset{version}"}
        SubElement(layer := SubElement(layers, "layer", about), "data", data)
        inputs = SubElement(layer, "input")
        for port, (source, source_port) in enumerate(operands):
            SubElement(inputs, "port", id=str(port))
            ends = {"from-layer": source, "from-port": source_port}
            SubElement(edges, "edge", ends | {"to-layer": number, "to-port": str(port)})
        own = str(len(operands))
        if kind != "Result":
            SubElement(SubElement(layer, "output"), "port", id=own, precision="UNSPECIFIED")
        return number, own

    def operator(self, kind: Kind, *operands: Tensor) -> Tensor:
        return self._add(_KINDS[kind], *operands, auto_broadcast="numpy")

    def cast(self, values: Tensor, like: Tensor) -> Tensor:
        return self._add("Convert", values, destination_type="i64")

    def integers(self, values: int | list[int], like: Tensor | None = None) -> Tensor:
        array, offset = np.array(values, "<i8"), self._offset + len(self._constants)
        self._constants += array.tobytes()
        where = {"offset": str(offset), "size": str(array.nbytes)}
        shape = ",".join(map(str, array.shape))
        return self._add("Const", version=1, element_type="i64", shape=shape, **where)

    def lengths(self, table: Tensor, indices: Tensor, lookup: Lookup) -> Tensor:
        def size(tensor: Tensor, axis: Tensor) -> Tensor:
            shape = self._add("ShapeOf", tensor, version=3, output_type="i64")
            return self._add("Gather", shape, axis, self.integers(0), version=8, batch_dims="0")

        axis = self.integers(lookup.axis or 0)
        if lookup.coordinates:
            end = self.operator("add", axis, size(indices, self.integers(-1)))
            axis = self._add("Range", axis, end, self.integers(1), version=4, output_type="i64")
        return size(table, axis)

    def total(self, values: Tensor | None) -> Tensor:
        floats = self._add("Convert", values or self.integers(0), destination_type="f32")
        flat = self._add("Reshape", floats, self.integers([-1]), special_zero="false")
        return self._add("ReduceSum", flat, self.integers([0]), keep_dims="true")
