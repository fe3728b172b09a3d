"""Gives a decoder's graph the inputs and outputs that csrc/generation/decoder.h expects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from asyncnnfw._generation.folder import ModelFolder
from asyncnnfw._generation.graph import ATTENTION, BLOCK_MATMUL, count_readers, graph_of
from asyncnnfw._generation.layout import Names
from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import Part
from asyncnnfw._models.graph import Graph, Node, reads
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, AttributeType, GraphField
from asyncnnfw._models.source import ModelSource, mapped, private_copy

_LAST, _CUT, _RESULT = "asyncnnfw.last", "asyncnnfw.cut", "asyncnnfw.logits"
_PROJECTIONS = {"MatMul", BLOCK_MATMUL}
_ELEMENTWISE = {"Add", "Cast", "Div", "Identity", "Mul", "Tanh"}
_ATTRIBUTE = 5  # Its field in a node.
_WINDOW, _SHORT_CACHE = "local_window_size", "sliding_window_cache"


@dataclass(frozen=True)
class Rewrite:
    """It holds all that the result depends on, besides the model."""

    names: Names
    window: int | None

    @classmethod
    def of(cls, folder: ModelFolder) -> Self:
        return cls(Names.of(folder), folder.window())

    def applied(self, source: ModelSource) -> ModelSource:
        """The result gives logits for the last position alone, and then the presents."""
        graph, file = graph_of(source), Message(mapped(source.blob))
        presents = self.names.presents(graph.inputs, graph.outputs, source.label)
        parts = list(self._graph(graph, file.child(MODEL_GRAPH), presents))
        whole = encoding.changed(file, MODEL_GRAPH, lambda *_: parts)
        return replace(source, blob=private_copy(whole, "onnx"))

    def _graph(self, graph: Graph, old: Message, presents: Mapping[str, str]) -> Iterator[Part]:
        logits = self.names.logits
        head = _head(graph, logits)
        resized = {node.outputs[0] for node in head}
        stacked = {past for past in presents if len(graph.declared(past) or ()) == 5}

        def on_the_cut(place: int, name: Message) -> list[Part]:
            return [name.data if place else encoding.encode(_CUT)]

        for key, field, whole, place in encoding.graph_fields(old):
            if head and place == head[0].place:
                yield from _cut(head[0].inputs[0])
                yield from encoding.field(key, encoding.changed(field, 1, on_the_cut))
            elif place is not None and graph.nodes[place].kind == ATTENTION:
                yield from encoding.field(key, self._attention(graph.nodes[place], field))
            elif key == GraphField.INPUT and field.text(1) in stacked:
                yield from _from_halves(graph, field)
            elif key != GraphField.OUTPUT and not (
                key == GraphField.VALUE_INFO and field.text(1) in resized
            ):
                yield whole
        if not head:
            yield from _cut(logits)
        to_float = encoding.integer_attribute("to", encoding.FLOAT)
        yield from encoding.node("Cast", [logits if head else _CUT], _RESULT, to_float)
        yield from encoding.value_info(GraphField.OUTPUT, _RESULT, encoding.FLOAT, (None,) * 3)
        outputs = {each.text(1): each for each in old.children(GraphField.OUTPUT)}
        for past, present in presents.items():
            if past in stacked:
                yield from _into_halves(outputs[present])
            else:
                yield from encoding.field(GraphField.OUTPUT, [outputs[present].data])

    def _attention(self, node: Node, old: Message) -> list[Part]:
        """A layer with a window keeps all its tokens, as streams may go back to reuse them.

        Version 0.18 of the builder also leaves out the window of a model that has it in all layers.
        """
        lacks_window = self.window and node.attributes.get(_WINDOW, -1) < 0
        dropped = (_SHORT_CACHE, _WINDOW) if lacks_window else (_SHORT_CACHE,)
        parts: list[Part] = [
            whole
            for key, inner, whole in old.fields()
            if key != _ATTRIBUTE or inner.text(1) not in dropped
        ]
        if self.window and lacks_window:
            parts += encoding.field(_ATTRIBUTE, encoding.integer_attribute(_WINDOW, self.window))
        return parts


def _cut(name: str) -> list[Part]:
    axis = encoding.integer_attribute("axis", 1)
    return [*encoding.constant(_LAST, [-1]), *encoding.node("Gather", [name, _LAST], _CUT, axis)]


def _from_halves(graph: Graph, past: Message) -> Iterator[Part]:
    """Replaces an input that stacks a layer's keys and values with one input for each."""
    name, version = past.text(1), max(node.version for node in graph.nodes)
    halves, shape = _halves(name), (graph.declared(name) or ())[1:]
    axes = [*encoding.text(1, "axes"), *encoding.number(8, 0)]
    axes += encoding.number(20, AttributeType.INTS)
    for half in halves:
        yield from encoding.value_info(GraphField.INPUT, half, _element(past), shape)
        if version < 13:
            yield from encoding.node("Unsqueeze", [half], f"{half}.wide", axes)
        else:
            yield from encoding.constant(f"{half}.axes", [0])
            yield from encoding.node("Unsqueeze", [half, f"{half}.axes"], f"{half}.wide")
    axis = encoding.integer_attribute("axis", 0)
    yield from encoding.node("Concat", [f"{half}.wide" for half in halves], name, axis)


def _into_halves(present: Message) -> Iterator[Part]:
    for index, half in enumerate(_halves(name := present.text(1))):
        yield from encoding.constant(f"{half}.index", index)
        yield from encoding.node("Gather", [name, f"{half}.index"], half)
        yield from encoding.value_info(GraphField.OUTPUT, half, _element(present), (None,) * 4)


def _halves(name: str) -> tuple[str, str]:
    return f"asyncnnfw.{name}.key", f"asyncnnfw.{name}.value"


def _element(value_info: Message) -> int:
    return value_info.child(2).child(1).number(1)


def _head(graph: Graph, logits: str) -> list[Node]:
    """Finds the nodes from the projection onto the vocabulary to the logits, or none if unclear.

    Each of them treats positions apart, so the first may as well be given only the last.
    """
    varying = set(graph.inputs)
    for node in graph.order:
        if varying.intersection(reads(node)):
            varying.update(filter(None, node.outputs))
    chain: list[Node] = []
    name, readers = logits, count_readers(graph)
    while (maker := graph.makers.get(name)) and readers[name] == bool(chain):
        operands = [each for each in maker.inputs if each in varying]
        chain.insert(0, maker)
        if maker.kind in _PROJECTIONS and operands == [maker.inputs[0]]:
            return chain
        if maker.kind not in _ELEMENTWISE or len(operands) != 1:
            break
        name = operands[0]
    return []
