"""Rewrites an ONNX model that is fixed at one row, so that it takes any number.

Every edit multiplies or repeats something by the number of rows. So with one row the new graph
computes just what the old one did. The numbers are those of the fields in onnx.proto.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from asyncnnfw._graphs.operation import Edit
from asyncnnfw._graphs.protobuf import Message
from asyncnnfw._graphs.readers.onnx import MODEL_GRAPH, AttributeType, GraphField

Part = bytes | memoryview

_PREFIX = "asyncnnfw/"
_BATCH_NAME = f"{_PREFIX}rows"
_INT64 = 7


def lift(file: memoryview, axes: Mapping[str, int], edits: Sequence[Edit]) -> bytes:
    """`axes` has the batch axis of each input and output that has one, with an input first."""
    by_node: dict[int, list[Edit]] = {}
    for edit in edits:
        by_node.setdefault(edit.node, []).append(edit)

    def new_graph(old: Message) -> Iterator[Part]:
        if edits:
            name, axis = next(iter(axes.items()))
            yield from _node("Shape", [name], f"{_PREFIX}shape")
            yield from _constant(f"{_PREFIX}axis", [axis])
            yield from _node("Gather", [f"{_PREFIX}shape", f"{_PREFIX}axis"], _BATCH_NAME)
        position = -1
        for number, field, whole in old.fields():
            position += number == GraphField.NODE
            if number == GraphField.NODE and position in by_node:
                yield from _edited(field, f"{_PREFIX}{position}", by_node[position])
            elif number in (GraphField.INPUT, GraphField.OUTPUT) and field.text(1) in axes:
                yield from _field(number, _with_dynamic_axis(field, axes[field.text(1)]))
            elif number != GraphField.VALUE_INFO:  # Those shapes were inferred for one row.
                yield whole

    return b"".join(_changed(Message(file), MODEL_GRAPH, lambda _, old: list(new_graph(old))))


def _edited(node: Message, prefix: str, edits: Sequence[Edit]) -> Iterator[Part]:
    """The nodes that make the new operands, and then the node itself."""
    operands = list(node.texts(1))
    for i, edit in enumerate(dict.fromkeys(edits)):
        name = f"{prefix}/{i}"
        if edit.how == "replace":
            yield from _constant(name, edit.values)
        else:
            yield from _constant(one := f"{name}/one", [1])
            factors = [_BATCH_NAME if k == edit.position else one for k in range(edit.length)]
            axis = [*_text(1, "axis"), *_number(3, 0), *_number(20, AttributeType.INT)]
            yield from _node("Concat", factors, f"{name}/factors", axis)
            kind = "Mul" if edit.how == "multiply" else "Tile"
            yield from _node(kind, [operands[edit.operand], f"{name}/factors"], name)
        operands[edit.operand] = name
    yield from _field(GraphField.NODE, _changed(node, 1, lambda i, _: [_encode(operands[i])]))


def _with_dynamic_axis(info: Message, axis: int) -> list[Part]:
    def dimension(i: int, old: Message) -> list[Part]:
        return _text(2, _BATCH_NAME) if i == axis else [old.data]

    def down(message: Message, path: Sequence[int]) -> list[Part]:
        if not path:
            return _changed(message, 1, dimension)
        return _changed(message, path[0], lambda _, inner: down(inner, path[1:]))

    return down(info, (2, 1, 2))  # Its type, which is a tensor's, and that type's shape.


def _constant(name: str, values: Sequence[int]) -> list[Part]:
    raw = np.array(values, "<i8").tobytes()
    tensor = [*_number(1, len(values)), *_number(2, _INT64), *_field(9, [raw])]
    value = [*_text(1, "value"), *_field(5, tensor), *_number(20, AttributeType.TENSOR)]
    return _node("Constant", [], name, value)


def _node(
    kind: str, inputs: Sequence[str], output: str, attribute: Sequence[Part] = ()
) -> list[Part]:
    parts = [part for name in inputs for part in _text(1, name)]
    parts += [*_text(2, output), *_text(3, output), *_text(4, kind)]
    return _field(GraphField.NODE, parts + (_field(5, attribute) if attribute else []))


def _changed(
    message: Message, number: int, change: Callable[[int, Message], Sequence[Part]]
) -> list[Part]:
    """The message, with new contents for each field of that number, given its place among them."""
    parts: list[Part] = []
    seen = 0
    for found, field, whole in message.fields():
        parts += _field(number, change(seen, field)) if found == number else [whole]
        seen += found == number
    return parts


def _field(number: int, parts: Sequence[Part]) -> list[Part]:
    return [_varint(number << 3 | 2) + _varint(sum(map(len, parts))), *parts]


def _text(number: int, text: str) -> list[Part]:
    return _field(number, [_encode(text)])


def _number(number: int, value: int) -> list[Part]:
    return [_varint(number << 3) + _varint(value)]


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
