"""Reads a decoder's graph, and rewrites it to give logits for the last position alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from asyncnnfw._errors import ModelError
from asyncnnfw._generation.folder import refusal
from asyncnnfw._generation.layout import LOGITS, present_names
from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import Part
from asyncnnfw._models.graph import Graph, Node, reads
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, GraphField
from asyncnnfw._models.source import ModelSource, mapped, private_copy

_LAST, _CUT, _RESULT = "asyncnnfw.last", "asyncnnfw.cut", "asyncnnfw.logits"
_BLOCK_MATMUL = "com.microsoft:MatMulNBits"
_ATTENTION = "com.microsoft:GroupQueryAttention"
_PROJECTIONS = {"MatMul", _BLOCK_MATMUL}
_ELEMENTWISE = {"Add", "Cast", "Div", "Identity", "Mul", "Tanh"}
_ROUNDING = {
    "DynamicQuantizeLinear",
    "QuantizeLinear",
    "com.microsoft:DynamicQuantizeMatMul",
    "com.microsoft:QMoE",
}


@dataclass(frozen=True)
class GraphFacts:
    shares_buffers: bool
    """Whether each past goes straight into an operator that can write its present over it."""
    is_quantized: bool
    """Whether it may round activations to a few bits, so that the kernel used shows in logits."""
    most_tokens: int | None
    """Beyond this length it changes every position's encoding, which spoils its cache."""


def read_decoder(source: ModelSource) -> GraphFacts:
    if source.file_kind != "onnx":
        raise refusal(source.label, "is not an ONNX file")
    try:
        graph = read_graph(source, "").main
        nodes = list(_all_nodes(graph))
        order = graph.order
    except MemoryError:
        raise
    except Exception as error:  # A damaged file raises errors of a dozen unrelated types.
        raise ModelError(f"{source.label} is truncated or corrupt: {error!s:.200}") from None
    presents = present_names(graph.inputs, graph.outputs, source.label)
    readers = Counter(name for node in order for name in reads(node))
    in_place = {
        pair
        for node in order
        if node.kind == _ATTENTION
        for pair in zip(node.inputs[3:5], node.outputs[1:3], strict=False)
        if readers[pair[0]] == 1 and not readers[pair[1]]
    }
    return GraphFacts(
        shares_buffers=in_place >= presents.items(),
        is_quantized=any(map(_rounds, nodes)),
        most_tokens=min(_switch_lengths(graph), default=None),
    )


def keep_last_logits(source: ModelSource) -> ModelSource:
    """Gives the model the outputs that a native decoder expects."""
    graph = read_graph(source, "").main
    presents = present_names(graph.inputs, graph.outputs, source.label)
    readers = Counter(name for node in graph.order for name in reads(node))
    parts = _rewritten(mapped(source.blob), _head(graph, readers), list(presents.values()))
    return replace(source, blob=private_copy(parts, "onnx"))


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies:
            yield from _all_nodes(body)


def _rounds(node: Node) -> bool:
    if node.kind == _BLOCK_MATMUL:  # Levels 0 and 1 compute in the input's own type.
        return bool(node.attributes.get("accuracy_level", 0) > 1)
    return node.kind in _ROUNDING


def _switch_lengths(graph: Graph) -> Iterator[int]:
    """The builder exports Phi-3's long context as `If(length > n)`, choosing rotary tables."""
    for branch in (node for node in graph.nodes if node.kind == "If"):
        test = graph.makers.get(branch.inputs[0])
        if not test or test.kind != "Greater":
            continue
        limit = graph.constants.get(test.inputs[1])
        if (maker := graph.makers.get(test.inputs[1])) and maker.kind == "Constant":
            limit = maker.attributes.get("value")
        if limit and (value := limit.read()) is not None and value.size == 1 and value.item() > 1:
            yield int(value.item())


def _head(graph: Graph, readers: Counter[str]) -> list[Node]:
    """Finds the nodes from the projection onto the vocabulary to the logits, or none if unclear.

    Each of them treats positions apart, so the first may as well be given only the last.
    """
    varying = set(graph.inputs)
    for node in graph.order:
        if varying.intersection(reads(node)):
            varying.update(filter(None, node.outputs))
    chain: list[Node] = []
    name = LOGITS
    while (maker := graph.makers.get(name)) and readers[name] == bool(chain):
        operands = [each for each in maker.inputs if each in varying]
        chain.insert(0, maker)
        if maker.kind in _PROJECTIONS and operands == [maker.inputs[0]]:
            return chain
        if maker.kind not in _ELEMENTWISE or len(operands) != 1:
            break
        name = operands[0]
    return []


def _rewritten(file: memoryview, head: Sequence[Node], presents: Sequence[str]) -> list[Part]:
    old = Message(file).child(MODEL_GRAPH)
    outputs = {each.text(1): each for each in old.children(GraphField.OUTPUT)}
    resized = {node.outputs[0] for node in head}

    def cut(name: str) -> list[Part]:
        axis = encoding.integer_attribute("axis", 1)
        return [
            *encoding.constant(_LAST, [-1]),
            *encoding.node("Gather", [name, _LAST], _CUT, axis),
        ]

    def on_the_cut(place: int, name: Message) -> list[Part]:
        return [name.data if place else encoding.encode(_CUT)]

    def new_graph() -> Iterator[Part]:
        for key, field, whole, place in encoding.graph_fields(old):
            if head and place == head[0].place:
                yield from cut(head[0].inputs[0])
                yield from encoding.field(key, encoding.changed(field, 1, on_the_cut))
            elif key != GraphField.OUTPUT and not (
                key == GraphField.VALUE_INFO and field.text(1) in resized
            ):
                yield whole
        if not head:
            yield from cut(LOGITS)
        to_float = encoding.integer_attribute("to", encoding.FLOAT)
        yield from encoding.node("Cast", [LOGITS if head else _CUT], _RESULT, to_float)
        yield from encoding.value_info(GraphField.OUTPUT, _RESULT, encoding.FLOAT, (None,) * 3)
        for name in presents:
            yield from encoding.field(GraphField.OUTPUT, [outputs[name].data])

    return encoding.changed(Message(file), MODEL_GRAPH, lambda _, __: list(new_graph()))
