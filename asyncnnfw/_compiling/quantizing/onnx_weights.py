"""Reads and writes an ONNX model's weight files. The numbers are those of onnx.proto's fields."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import Part
from asyncnnfw._models.graph import Constant, values_of
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers.onnx import NUMBER_TYPES, GraphField

_RAW, _PLACE, _IS_APART = 9, 13, 14
_ALIGNMENT = 64
# For each kind of message, the fields that may lead to a tensor.
_HOLDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}

Store = Callable[[Part], list[Part]]
"""Takes a tensor's bytes, and gives the fields that hold them or say where they are."""


def inline(data: Part) -> list[Part]:
    return encoding.field(_RAW, [data])


def store_in(file: BinaryIO) -> Store:
    def store(data: Part) -> list[Part]:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = {"location": Path(file.name).name, "offset": file.tell(), "length": len(data)}
        file.write(data)
        parts = encoding.number(_IS_APART, 1)
        for key, value in place.items():
            parts += encoding.field(_PLACE, [*encoding.text(1, key), *encoding.text(2, str(value))])
        return parts

    return store


def moved(message: Message, kind: str, folder: Path, store: Store) -> Iterator[Part]:
    """Gives the message with whatever it keeps in the folder's files handed to `store`."""
    if kind != "tensor":
        for key, inner, whole in message.fields():
            held = _HOLDS[kind].get(key)
            yield from (
                encoding.field(key, [*moved(inner, held, folder, store)]) if held else [whole]
            )
    elif message.number(_IS_APART):
        yield from store(_contents(message, folder))
        fields = message.fields()
        yield from (whole for key, _, whole in fields if key not in (_RAW, _PLACE, _IS_APART))
    else:
        yield message.data


def constants_apart(graph: Message, folder: Path) -> dict[str, Constant]:
    """Gives the initializers that are in the folder's files. They take memory only while in use."""

    def constant(tensor: Message) -> Constant:
        shape, dtype = tuple(tensor.numbers(1)), NUMBER_TYPES.get(tensor.number(2))
        return Constant(
            shape, lambda: values_of(_contents(tensor, folder), dtype, shape) if dtype else None
        )

    tensors = graph.children(GraphField.INITIALIZER)
    return {each.text(8): constant(each) for each in tensors if each.number(_IS_APART)}


def _contents(tensor: Message, folder: Path) -> memoryview:
    """The folder must be a private one, since a mapped file that shrinks ends the process."""
    place = {each.text(1): each.text(2) for each in tensor.children(_PLACE)}
    dtype = np.dtype(NUMBER_TYPES.get(tensor.number(2), "u1"))
    if not (length := int(place.get("length") or np.prod(tensor.numbers(1)) * dtype.itemsize)):
        return memoryview(b"")
    with (folder / place["location"]).open("rb") as file:
        whole = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    return whole[int(place.get("offset") or 0) :][:length]
