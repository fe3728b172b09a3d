"""Guards an ONNX file's lookups. The numbers are those of the fields in onnx.proto."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import FLOAT, INT64, Part
from asyncnnfw._models.graph import Graph, ModelGraph, Node
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, GraphField
from asyncnnfw._models.rewrites.guarding.lookups import Lookup
from asyncnnfw._models.rewrites.guarding.writer import PREFIX, GuardWriter, Kind
from asyncnnfw._models.source import ModelSource, mapped, private_copy

_KINDS = {"add": "Add", "multiply": "Mul", "less": "Less", "and": "And", "not": "Not"}


class Writer(GuardWriter[str]):
    def __init__(self, lookups: Mapping[Node, Sequence[Lookup]]) -> None:
        super().__init__(lookups)
        self._names = (f"{PREFIX}{number}" for number in itertools.count())
        self._parts: list[Part] = []  # The pieces of the graph that is being written.

    def rewrite(self, source: ModelSource, model: ModelGraph, _: str) -> ModelSource:
        file = Message(mapped(source.blob))
        parts = encoding.changed(file, MODEL_GRAPH, lambda _, old: self._graph(old, model.main))
        return replace(source, blob=private_copy(parts, "onnx"))

    def _graph(self, old: Message, graph: Graph) -> list[Part]:
        outer, self._parts = self._parts, []
        nodes, counts = iter(graph.nodes), []
        for number, field, whole in old.fields():
            if number == GraphField.NODE and self._holds_lookup(node := next(nodes)):
                counts += self._node(field, node)
            else:
                self._parts.append(whole)
        output = encoding.value_info(GraphField.OUTPUT, self.add_up(counts), FLOAT, (1,))
        parts, self._parts = self._parts + output, outer
        return parts

    def _holds_lookup(self, node: Node) -> bool:
        # The bodies of other operators cannot simply be given one more result.
        is_open = node.kind in ("If", "Loop", "Scan") and not any(
            name.startswith("scan_output") for name in node.attributes
        )
        inner = (each for body in node.bodies if is_open for each in body.nodes)
        return node in self.unguarded or any(map(self._holds_lookup, inner))

    def _node(self, old: Message, node: Node) -> list[str]:
        def attribute(_: int, each: Message) -> list[Part]:
            body = node.attributes[each.text(1)]
            return encoding.changed(each, 6, lambda _, graph: self._graph(graph, body))

        if node.bodies:  # A loop stacks the new result of each turn.
            parts = encoding.changed(old, 5, attribute) + encoding.text(
                2, name := next(self._names)
            )
            self._parts += encoding.field(GraphField.NODE, parts)
            return [self.total(name)]
        counts = self.guard(node, operands := list(node.inputs))
        parts = encoding.changed(old, 1, lambda i, _: [encoding.encode(operands[i])])
        self._parts += encoding.field(GraphField.NODE, parts)
        return counts

    def _add(self, kind: str, *operands: str, **attribute: int) -> str:
        setting = [p for item in attribute.items() for p in encoding.integer_attribute(*item)]
        self._parts += encoding.node(kind, operands, name := next(self._names), setting)
        return name

    def operator(self, kind: Kind, *operands: str) -> str:
        return self._add(_KINDS[kind], *operands)

    def cast(self, values: str, like: str) -> str:
        return self._add("Cast", values, to=INT64)

    def integers(self, values: int | list[int], like: str = "") -> str:
        self._parts += encoding.constant(name := next(self._names), values)
        return name

    def lengths(self, table: str, indices: str, lookup: Lookup) -> str:
        assert lookup.axis is not None
        shape = self._add("Shape", table)
        if not lookup.coordinates:
            return self._add("Gather", shape, self.integers(lookup.axis))
        count = self._add("Gather", self._add("Shape", indices), self.integers([-1]))
        first = self.integers([lookup.axis])
        return self._add("Slice", shape, first, self._add("Add", first, count))

    def total(self, values: str | None) -> str:
        floats = self._add("Cast", values or self.integers(0), to=FLOAT)
        return self._add("ReduceSum", self._add("Reshape", floats, self.integers([-1])))
