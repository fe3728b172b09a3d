"""Adapts an ONNX file. The numbers are those of the fields in onnx.proto."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import Part
from asyncnnfw._models.graph import Declared, Graph, Node, reads
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers import onnx
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, GraphField
from asyncnnfw._models.rewrites.adapting.options import (
    Adapted,
    NewShapes,
    changes_tensors,
    chosen_outputs,
    new_shapes,
)
from asyncnnfw._options import Options
from asyncnnfw._tensors.interface import Interface

FROZEN_INPUTS = "asyncnnfw.frozen_inputs"  # Metadata that `quantize` writes: a name on each line.

_METADATA = 14
_ZIP_MAP = "ai.onnx.ml:ZipMap"


def adapt(file: memoryview, _: memoryview, options: Options) -> Adapted:
    old = Message(file).child(MODEL_GRAPH)
    outputs = old.children(GraphField.OUTPUT)
    metadata = {each.text(1): each for each in Message(file).children(_METADATA)}
    frozen = metadata[FROZEN_INPUTS].text(2).split("\n") if FROZEN_INPUTS in metadata else ()
    interface = Interface(frozen_inputs=frozenset(frozen))
    if not changes_tensors(options) and not any(map(_is_sequence, outputs)):
        return Adapted(None, interface)
    graph = onnx.read(file).main
    outputs = [outputs[i] for i in chosen_outputs(options.outputs, [[n] for n in graph.outputs])]
    declared = [graph.declared(name) for name in graph.inputs]
    new = new_shapes(options.input_shapes, [[name] for name in graph.inputs], declared)
    shapes = dict(_input_shapes(graph, declared, new))
    maps = {
        each.text(1): node
        for each in outputs
        if _is_sequence(each) and (node := _zip_map_behind(graph, each.text(1)))
    }
    # A ZipMap is slow, and its result cannot be split into rows. We make the dicts instead.
    keys = {name: _keys(node) for name, node in maps.items()}
    roots = [maps[n].inputs[0] if (n := each.text(1)) in maps else n for each in outputs]
    nodes, used = needed(graph, roots)
    # An initializer that is also an input stays, so that a request may still give it.
    used |= {each.text(1) for each in old.children(GraphField.INPUT)}

    def new_graph() -> Iterator[Part]:
        for number, field, whole, place in encoding.graph_fields(old):
            if number == GraphField.INPUT and field.text(1) in shapes:
                yield from encoding.value_info(
                    number, field.text(1), _element(field), shapes[field.text(1)]
                )
            elif not (
                number == GraphField.OUTPUT
                or (place is not None and place not in nodes)
                or (number == GraphField.INITIALIZER and field.text(8) not in used)
                or (
                    number == GraphField.VALUE_INFO and (_is_sequence(field) or not new.only_narrow)
                )
            ):
                yield whole
        for output in outputs:
            name = output.text(1)
            if name in maps:
                yield from encoding.node("Identity", maps[name].inputs, name)
                yield from encoding.value_info(GraphField.OUTPUT, name, encoding.FLOAT, None)
            elif new.only_narrow or not (sizes := graph.declared(name)):
                yield from encoding.field(GraphField.OUTPUT, [output.data])
            else:
                yield from encoding.value_info(
                    GraphField.OUTPUT, name, _element(output), (None,) * len(sizes)
                )

    parts = encoding.changed(Message(file), MODEL_GRAPH, lambda _, __: list(new_graph()))
    if maps and all(each.text(1) not in ("", "ai.onnx") for each in Message(file).children(8)):
        parts += encoding.field(8, encoding.number(2, 13))  # The operator set that has Identity.
    by_position = {
        i: keys[name] for i, each in enumerate(outputs) if (name := each.text(1)) in keys
    }
    return Adapted(b"".join(parts), replace(interface, map_keys=by_position, bounds=new.bounds))


def _is_sequence(info: Message) -> bool:
    return bool(info.child(2).children(4))


def _element(info: Message) -> int:
    return info.child(2).child(1).number(1)


def _keys(zip_map: Node) -> list[int | str]:
    attributes = zip_map.attributes
    return list(attributes.get("classlabels_strings") or attributes["classlabels_int64s"])


def _zip_map_behind(graph: Graph, name: str) -> Node | None:
    for node in reversed(graph.order):
        if name in node.outputs:
            if node.kind != "Identity":
                return node if node.kind == _ZIP_MAP else None
            name = node.inputs[0]
    return None


def needed(graph: Graph, roots: Sequence[str]) -> tuple[set[int], set[str]]:
    """Finds the places of the nodes, and the names of the tensors, that these are made from."""
    nodes, tensors = set(), set(roots)
    for node in reversed(graph.order):
        if tensors.intersection(filter(None, node.outputs)):
            nodes.add(node.place)
            tensors.update(reads(node))
    return nodes, tensors


def _input_shapes(
    graph: Graph, declared: Sequence[Declared | None], new: NewShapes
) -> Iterator[tuple[str, Declared]]:
    """A size that stays dynamic keeps its name, which may tie it to another input's."""
    for i, shape in new.shapes.items():
        pairs = zip(declared[i] or shape, shape, strict=True)
        yield graph.inputs[i], tuple(a if isinstance(a, str) and b is None else b for a, b in pairs)
