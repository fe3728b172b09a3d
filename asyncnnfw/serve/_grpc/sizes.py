"""Refuses a large request that protobuf would parse into something far larger.

Two bytes make an empty input, which takes a hundred once parsed. The parser has no limit on that,
and holds the GIL throughout, so the sizes of the fields are added up first.
"""

from collections.abc import Iterator
from typing import NamedTuple

from asyncnnfw import InputError
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._errors import TooLargeError

MAX_OUTLINE_BYTES = 2**20
"""This limits a message apart from its tensors' data. Smaller messages are parsed unchecked."""
_PARSED_BYTES = 32  # Each field counts as this many bytes, apart from its contents.
_MAX_FIELDS = 2**19
_MAX_INTEGER_BYTES = 2**23  # One such byte may be eight in memory.

_INPUTS, _RAW_CONTENTS = 5, 7  # These are the numbers of a request's fields.
_CONTENTS = 5  # This is the number of an input's field.
_INTEGER_CONTENTS = range(1, 6)
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Measured(NamedTuple):
    rest: bytes
    """This is the request without its raw contents."""
    raw: list[memoryview]
    """The raw contents are kept apart, because the parser would copy them twice."""
    integer_bytes: int
    """The integers will take about this much memory once they are parsed."""


def measure(request: bytes) -> Steps[Measured]:
    totals = {"outline": 0, "integers": 0, "data": 0, "fields": 0}
    kept: list[memoryview] = []
    raw: list[memoryview] = []
    for number, value, whole in _fields(memoryview(request)):
        if number == _RAW_CONTENTS and whole[0] & 7 == _DELIMITED:
            raw.append(value)
        else:
            kept.append(whole)
        for kind, size in _parts(number, value):
            totals[kind] += size
            totals["fields"] += 1
            if totals["outline"] > MAX_OUTLINE_BYTES:
                raise TooLargeError(
                    f"apart from its tensors' data, a request may have {MAX_OUTLINE_BYTES} bytes"
                )
            if totals["integers"] > _MAX_INTEGER_BYTES or totals["fields"] > _MAX_FIELDS:
                raise TooLargeError(
                    f"a request may have {_MAX_FIELDS} fields, and {_MAX_INTEGER_BYTES} bytes of "
                    "integers as contents; send the tensors as raw_input_contents"
                )
            if totals["fields"] % 256 == 0:
                yield
    return Measured(b"".join(kept) if raw else request, raw, 8 * totals["integers"])


def _parts(number: int, value: memoryview) -> Iterator[tuple[str, int]]:
    """Yields the kind and the size of a request's field, and of each field inside it."""
    yield "outline", _PARSED_BYTES + (0 if number in (_INPUTS, _RAW_CONTENTS) else len(value))
    for inner, contents, _ in _fields(value) if number == _INPUTS else ():
        yield "outline", _PARSED_BYTES + (0 if inner == _CONTENTS else len(contents))
        for kind, data, _ in _fields(contents) if inner == _CONTENTS else ():
            yield "integers" if kind in _INTEGER_CONTENTS else "data", len(data)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yields each field's number, its contents, and its whole encoding."""
    position = 0
    while (first := position) < len(message):
        key, start = _varint(message, position)
        if key & 7 == _DELIMITED:
            size, start = _varint(message, start)
            position = start + size
        elif key & 7 == _VARINT:
            position = _varint(message, start)[1]
        elif key & 7 in _FIXED_SIZES:
            position = start + _FIXED_SIZES[key & 7]
        else:
            raise damaged()
        if not key >> 3 or position > len(message):
            raise damaged()
        yield key >> 3, message[start:position], message[first:position]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for offset, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * offset
        if byte < 0x80:
            return value, position + offset + 1
    raise damaged()


def damaged() -> InputError:
    return InputError("the request is not a valid protocol buffer of this method's type")
