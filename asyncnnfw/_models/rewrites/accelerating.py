"""Fits an ONNX graph to ONNX Runtime's accelerators, and says which nodes the CPU may keep.

ONNX Runtime leaves arithmetic on shapes to the CPU on purpose. That is no fall back, because it
never sees a request's values. csrc/engines/onnxruntime/session.cc refuses any other node there.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import FLOAT, Part
from asyncnnfw._models.graph import Graph, Node, reads
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, GraphField
from asyncnnfw._models.source import ModelSource, mapped, private_copy

_PREFIX = "asyncnnfw/device/"
_BOOL = 9  # ONNX's number for the type.
# ONNX Runtime adds nodes of this name when it moves a Transpose past a Shape.
_ADDED = "Gather (Gather)"


def accelerate(source: ModelSource, lacking: Collection[str]) -> ModelSource:
    """Replaces what it can of the operators that the provider is `lacking`."""
    try:
        if source.file_kind == "onnx":
            source = _rewritten(source, lacking)
        work = dict(_on_values(read_graph(source, "").main))
    except MemoryError:
        raise
    except Exception:  # If the file is damaged, the engine says how.
        return source
    on_values = [node for node, is_work in work.items() if is_work]
    on_shapes = {_ADDED, *map(_as_logged, work)} - set(map(_as_logged, on_values))
    settings = {
        "shape_nodes": "".join(f"\n{name}\n" for name in sorted(on_shapes)),
        "operators": ", ".join(sorted({_operator(node) for node in on_values})),
    }
    return replace(source, settings={**source.settings, **settings})


def _operator(node: Node) -> str:
    return node.kind.rpartition(":")[2]


def _as_logged(node: Node) -> str:
    return f"{_operator(node)} ({node.name})"


def _on_values(graph: Graph, outer: Collection[str] = ()) -> Iterator[tuple[Node, bool]]:
    """Yields every node, and whether it reads anything that a request's values can change."""
    values = {*graph.inputs, *outer}
    for node in graph.order:
        is_work = node.kind not in ("Shape", "Size") and not values.isdisjoint(reads(node))
        yield node, is_work
        for body in node.bodies:
            yield from ((inner, is_work and own) for inner, own in _on_values(body, values))
        if is_work:
            values.update(node.outputs)


def _rewritten(source: ModelSource, lacking: Collection[str]) -> ModelSource:
    graph = read_graph(source, "").main
    work = dict(_on_values(graph))
    on_values = {_as_logged(node) for node, is_work in work.items() if is_work}
    replaced: dict[int, list[Part]] = {}
    # The log tells nodes apart only by their names, which a file may leave out.
    unnamed = {n.place for n in graph.nodes if not work[n] and _as_logged(n) in on_values}
    for node in graph.nodes:
        if node.kind not in lacking or not work[node]:
            continue
        if node.kind == "IsNaN":
            replaced[node.place] = _not_equal_to_itself(node)
        elif node.kind == "GatherND" and _spreads_a_mask(node, graph, work):
            replaced[node.place] = _flat_gather(node)
    if not (replaced or unnamed):
        return source

    def new_graph(old: Message) -> Iterator[Part]:
        for _, field, whole, place in encoding.graph_fields(old):
            if place in replaced:
                yield from replaced[place]
            elif place in unnamed:
                name = encoding.text(3, f"{_PREFIX}{place}")  # Of two values, the last one counts.
                yield from encoding.field(GraphField.NODE, [field.data, *name])
            else:
                yield whole

    file = Message(mapped(source.blob))
    parts = encoding.changed(file, MODEL_GRAPH, lambda _, old: list(new_graph(old)))
    return replace(source, blob=private_copy(parts, "onnx"))


def _spreads_a_mask(node: Node, graph: Graph, work: Mapping[Node, bool]) -> bool:
    """Whether it reads a matrix of booleans at places that depend on shapes alone.

    That is how `transformers` 5 brings an attention mask to four axes.
    """
    table, places = node.inputs
    cast, maker = graph.makers.get(table), graph.makers.get(places)
    if not cast or cast.kind != "Cast" or cast.attributes.get("to") != _BOOL:
        return False
    shape = graph.declared(cast.inputs[0]) or graph.declared(table) or ()
    is_fixed = not work[maker] if maker else places in graph.constants
    is_plain = node.version >= 13 and not node.attributes.get("batch_dims")
    return len(shape) == 2 and is_fixed and is_plain


def _writer(node: Node, parts: list[Part]) -> Callable[..., str]:
    """Returns a function that adds a node to `parts`. A list among its operands is a constant."""

    def fresh() -> str:
        return f"{_PREFIX}{node.place}/{len(parts)}"

    def add(kind: str, *operands: str | list[int], result: str = "", **attribute: int) -> str:
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else fresh())
            parts.extend(() if isinstance(operand, str) else encoding.constant(names[-1], operand))
        setting = [part for item in attribute.items() for part in encoding.integer_attribute(*item)]
        parts.extend(encoding.node(kind, names, result := result or fresh(), setting))
        return result

    return add


def _not_equal_to_itself(node: Node) -> list[Part]:
    """PyTorch exports an IsNaN after the softmax of every attention layer."""
    parts: list[Part] = []
    add, (values,) = _writer(node, parts), node.inputs
    add("Not", add("Equal", values, values), result=node.outputs[0])
    return parts


def _flat_gather(node: Node) -> list[Part]:
    """Turns the coordinates, one or two for each place, into positions in the flattened matrix."""
    parts: list[Part] = []
    add, (table, places), end = _writer(node, parts), node.inputs, [2**31]
    shape = add("Shape", table)
    count = add("Slice", add("Shape", places), [-1], end)
    strides = add("Concat", add("Slice", shape, [1], end), [1], axis=0)
    strides = add("Slice", strides, add("Sub", [2], count), end)
    from_start = add("Mod", places, add("Slice", shape, [0], count))
    positions = add("ReduceSum", add("Mul", from_start, strides), [-1], keepdims=0)
    flat_shape = add("Concat", [-1], add("Slice", shape, count, end), axis=0)
    flat = add("Reshape", add("Cast", table, to=FLOAT), flat_shape)  # QNN gathers no booleans.
    add("Cast", add("Gather", flat, positions), to=_BOOL, result=node.outputs[0])
    return parts
