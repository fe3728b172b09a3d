"""Reads what a decoder's graph tells about how it may be run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from asyncnnfw._errors import ModelError
from asyncnnfw._generation.folder import refusal
from asyncnnfw._models.graph import Graph, Node, reads
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.source import ModelSource

BLOCK_MATMUL = "com.microsoft:MatMulNBits"
ATTENTION = "com.microsoft:GroupQueryAttention"
_ROW_MATMUL = "com.microsoft:MatMulIntegerToFloat"
_IN_8_BITS = {"DequantizeLinear", "MatMulInteger", _ROW_MATMUL}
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
    rounds_rows: bool
    """Whether it rounds whole rows to 8 bits, so that a change in one bit can grow large."""
    most_tokens: int | None
    """Beyond this length it changes every position's encoding, which spoils its cache."""


def graph_of(source: ModelSource) -> Graph:
    if source.file_kind != "onnx":
        raise refusal(source.label, "is not an ONNX file")
    try:
        graph = read_graph(source, "").main
        list(_all_nodes(graph)), graph.order
    except MemoryError:
        raise
    except Exception as error:  # A damaged file raises errors of a dozen unrelated types.
        raise ModelError(f"{source.label} is truncated or corrupt: {error!s:.200}") from None
    return graph


def count_readers(graph: Graph) -> Counter[str]:
    return Counter(name for node in graph.order for name in reads(node))


def read_facts(source: ModelSource) -> GraphFacts:
    """The model must have been through `Rewrite`, so that its later outputs are the presents."""
    graph = graph_of(source)
    nodes, readers = list(_all_nodes(graph)), count_readers(graph)
    in_place = {
        past: present
        for node in graph.order
        if node.kind == ATTENTION
        for past, present in zip(node.inputs[3:5], node.outputs[1:3], strict=False)
        if readers[past] == 1 and not readers[present]
    }
    presents = [in_place[name] for name in graph.inputs if name in in_place]
    return GraphFacts(
        shares_buffers=presents == list(graph.outputs[1:]),
        is_quantized=any(map(_rounds, nodes)),
        rounds_rows=any(node.kind == _ROW_MATMUL for node in nodes),
        most_tokens=min(_switch_lengths(graph), default=None),
    )


def quantized_bits(source: ModelSource) -> int | None:
    """Returns the bits of the model's coarsest weights, or None if they are floats."""
    nodes = list(_all_nodes(graph_of(source)))
    bits = [node.attributes.get("bits", 4) for node in nodes if node.kind == BLOCK_MATMUL]
    return min(bits + [8 for node in nodes if node.kind in _ROUNDING | _IN_8_BITS], default=None)


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies:
            yield from _all_nodes(body)


def _rounds(node: Node) -> bool:
    if node.kind == BLOCK_MATMUL:  # Levels 0 and 1 compute in the input's own type.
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
