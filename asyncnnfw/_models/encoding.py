"""Writes pieces of an ONNX file. A field's key is its number in onnx.proto."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from asyncnnfw._models.graph import Declared
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers.onnx import NUMBER_TYPES, AttributeType, GraphField

Part = bytes | memoryview

FLOAT, INT64 = 1, 7  # ONNX's numbers for these types.


def constant(name: str, values: ArrayLike, element: int = INT64) -> list[Part]:
    array = np.array(values, NUMBER_TYPES[element])
    shape = [part for size in array.shape for part in number(1, size)]
    tensor = [*shape, *number(2, element), *field(9, [array.tobytes()])]
    value = [*text(1, "value"), *field(5, tensor), *number(20, AttributeType.TENSOR)]
    return node("Constant", [], name, value)


def integer_attribute(name: str, value: int) -> list[Part]:
    return [*text(1, name), *number(3, value), *number(20, AttributeType.INT)]


def node(
    kind: str, inputs: Sequence[str], output: str, attribute: Sequence[Part] = (), domain: str = ""
) -> list[Part]:
    parts = [part for name in inputs for part in text(1, name)]
    parts += [*text(2, output), *text(3, output), *text(4, kind)]
    parts += text(7, domain) if domain else []
    return field(GraphField.NODE, parts + (field(5, attribute) if attribute else []))


def value_info(key: int, name: str, element: int, shape: Declared | None) -> list[Part]:
    def dimension(size: int | str | None) -> list[Part]:
        if size is None:
            return []
        return text(2, size) if isinstance(size, str) else number(1, size)

    dimensions = [part for size in shape or () for part in field(1, dimension(size))]
    tensor = [
        *number(1, element),
        *([] if shape is None else field(2, dimensions)),
    ]
    return field(key, [*text(1, name), *field(2, field(1, tensor))])


def changed(
    message: Message, key: int, change: Callable[[int, Message], Sequence[Part]]
) -> list[Part]:
    """Gives each field with that key new contents. `change` also gets its position among them."""
    parts: list[Part] = []
    seen = 0
    for found, inner, whole in message.fields():
        parts += field(key, change(seen, inner)) if found == key else [whole]
        seen += found == key
    return parts


def graph_fields(graph: Message) -> Iterator[tuple[int, Message, memoryview, int | None]]:
    """Yields what `Message.fields` does, and for a node also its place among the nodes."""
    places = itertools.count()
    for key, inner, whole in graph.fields():
        yield key, inner, whole, next(places) if key == GraphField.NODE else None


def field(key: int, parts: Sequence[Part]) -> list[Part]:
    return [_varint(key << 3 | 2) + _varint(sum(map(len, parts))), *parts]


def text(key: int, value: str) -> list[Part]:
    return field(key, [encode(value)])


def number(key: int, value: int) -> list[Part]:
    return [_varint(key << 3) + _varint(value)]


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
