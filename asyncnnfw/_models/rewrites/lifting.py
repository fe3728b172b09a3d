"""Rewrites an ONNX model that is fixed at one row, so that it takes any number.

Every edit multiplies or repeats something by the number of rows. So with one row the new graph
computes just what the old one did. The numbers are those of the fields in onnx.proto.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import Part
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, GraphField
from asyncnnfw._models.source import ModelSource, mapped, private_copy

_PREFIX = "asyncnnfw/"
_BATCH_NAME = f"{_PREFIX}rows"

How = Literal["multiply", "repeat", "number", "replace"]
"""Multiply one entry by the number of rows, repeat along one axis, repeat coordinates with each
row's number as the first, or replace with other values."""


class Edit(NamedTuple):
    """A change to one operand of a node, so that a model fixed at one row takes any number."""

    node: int  # Its place in the main graph.
    operand: int
    how: How
    position: int  # That entry or axis, out of `length`.
    length: int
    values: tuple[int, ...] = ()


def lift(
    source: ModelSource,
    input_axes: Sequence[int | None],
    output_axes: Mapping[int, int],
    edits: Sequence[Edit],
) -> ModelSource:
    graph = read_graph(source, "").main
    pairs = zip(graph.inputs, input_axes, strict=True)
    axes = {name: axis for name, axis in pairs if axis is not None}  # An input comes first.
    axes |= {name: output_axes.get(i, 0) for i, name in enumerate(graph.outputs)}
    by_node: dict[int, list[Edit]] = {}
    for edit in edits:
        by_node.setdefault(edit.node, []).append(edit)

    def new_graph(old: Message) -> Iterator[Part]:
        if edits:
            name, axis = next(iter(axes.items()))
            yield from encoding.node("Shape", [name], f"{_PREFIX}shape")
            yield from encoding.constant(f"{_PREFIX}axis", [axis])
            yield from encoding.node("Gather", [f"{_PREFIX}shape", f"{_PREFIX}axis"], _BATCH_NAME)
        for number, field, whole, place in encoding.graph_fields(old):
            if place in by_node:
                yield from _edited(field, f"{_PREFIX}{place}", by_node[place])
            elif number in (GraphField.INPUT, GraphField.OUTPUT) and field.text(1) in axes:
                yield from encoding.field(number, _with_dynamic_axis(field, axes[field.text(1)]))
            elif number != GraphField.VALUE_INFO:  # Those shapes were inferred for one row.
                yield whole

    file = Message(mapped(source.blob))
    parts = encoding.changed(file, MODEL_GRAPH, lambda _, old: list(new_graph(old)))
    return replace(source, blob=private_copy(parts, "onnx"))


def _edited(node: Message, prefix: str, edits: Sequence[Edit]) -> Iterator[Part]:
    operands = list(node.texts(1))
    for i, edit in enumerate(dict.fromkeys(edits)):
        name = f"{prefix}/{i}"
        if edit.how == "replace":
            yield from encoding.constant(name, edit.values)
        else:
            yield from encoding.constant(one := f"{name}/one", [1])
            factors = [_BATCH_NAME if k == edit.position else one for k in range(edit.length)]
            axis = encoding.integer_attribute("axis", 0)
            yield from encoding.node("Concat", factors, f"{name}/factors", axis)
            kind = "Mul" if edit.how == "multiply" else "Tile"
            yield from encoding.node(kind, [operands[edit.operand], f"{name}/factors"], name)
        if edit.how == "number":
            yield from _numbered(name, edit.length)
        operands[edit.operand] = f"{name}/numbered" if edit.how == "number" else name
    yield from encoding.field(
        GraphField.NODE, encoding.changed(node, 1, lambda i, _: [encoding.encode(operands[i])])
    )


def _numbered(name: str, rank: int) -> Iterator[Part]:
    """Makes a copy of some coordinates, in which the first of each is the number of its row."""

    def node(kind: str, operands: str, result: str, *attributes: Any) -> Iterator[Part]:
        names = (f"{name}/{each}".removesuffix("/x") for each in operands.split())
        yield from encoding.node(kind, list(names), f"{name}/{result}", *attributes)

    column = [-1, *[1] * (rank - 1)]
    for key, values in ("0", [0]), ("1", [1]), ("last", [-1]), ("end", [2**31]), ("column", column):
        yield from encoding.constant(f"{name}/{key}", values)
    yield from encoding.node("Squeeze", [_BATCH_NAME], f"{name}/count")
    yield from node("Squeeze", "0", "start")
    yield from node("Squeeze", "1", "step")
    yield from node("Range", "start count step", "rows")
    yield from node("Reshape", "rows column", "upright")
    yield from node("Slice", "x 0 1 last", "old")
    yield from node("Shape", "old", "shape")
    yield from node("Expand", "upright shape", "first")
    yield from node("Slice", "x 1 end last", "others")
    yield from node(
        "Concat", "first others", "numbered", encoding.integer_attribute("axis", rank - 1)
    )


def _with_dynamic_axis(info: Message, axis: int) -> list[Part]:
    def dimension(i: int, old: Message) -> list[Part]:
        return encoding.text(2, _BATCH_NAME) if i == axis else [old.data]

    def down(message: Message, path: Sequence[int]) -> list[Part]:
        if not path:
            return encoding.changed(message, 1, dimension)
        return encoding.changed(message, path[0], lambda _, inner: down(inner, path[1:]))

    return down(info, (2, 1, 2))  # Its type, which is a tensor's, and that type's shape.
