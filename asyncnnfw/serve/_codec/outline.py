"""Sets a request's arrays of numbers aside, so that the rest of its JSON can be parsed alone.

The rest, its outline, is small and often the same from one request to the next. The arrays may be
huge, and may hold NaN, which the outline's parser does not read.
"""

import re
import secrets

from asyncnnfw import InputError
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._limits import MAX_TENSORS

MAX_VALUES = 2**20

# In valid JSON this can only end a key, since a quote within a string follows a backslash.
_DATA = re.compile(rb'"data"\s{0,64}:\s{0,64}\[')
_LONGEST_MATCH = 136
_AFTER_A_VALUE = re.compile(rb'\s{0,1024}(?:}|,\s{0,1024}")')
_WINDOW = 2**18
# A placeholder stands for each array. It is secret, so no client's data can look like one.
_SECRET = secrets.token_hex(8).encode()
PLACEHOLDERS = [b'"%b%d"' % (_SECRET, number) for number in range(MAX_TENSORS)]
_NUMBERS = {mark: number for number, mark in enumerate(PLACEHOLDERS)}


def split(body: bytes | bytearray, end: int) -> Steps[tuple[bytes, list[memoryview]]]:
    """Returns the outline of `body[:end]`, and the arrays that were taken out of it."""
    view = memoryview(body)
    parts: list[bytes | memoryview] = []
    arrays: list[memoryview] = []
    kept = position = matches = 0
    while True:
        window_end = min(end, position + _WINDOW)
        if match := _DATA.search(body, position, window_end):
            if matches == MAX_TENSORS:
                raise InputError(f"a request may have {MAX_TENSORS} inputs at most")
            matches += 1
            position = match.end()
            if stop := _end_of_numbers(body, position, end):
                parts += view[kept : position - 1], PLACEHOLDERS[len(arrays)]
                arrays.append(view[position - 1 : stop])
                kept = position = stop
        elif window_end == end:
            break
        else:
            position = window_end - _LONGEST_MATCH
        if end > _WINDOW:
            yield
    parts.append(view[kept:end])
    outline = b"".join(parts)
    if len(outline) > MAX_VALUES:
        yield from _count_values(outline)
    return outline, arrays


def number_of(value: memoryview) -> int | None:
    """Returns the number of the array that a placeholder stands for, or None for other values."""
    return _NUMBERS.get(bytes(value)) if len(value) <= len(PLACEHOLDERS[-1]) else None


def _end_of_numbers(body: bytes | bytearray, start: int, end: int) -> int:
    """Returns where an array ends if it holds no strings or objects, and otherwise 0."""
    for delimiter in b'"}':
        if (found := body.find(delimiter, start, end)) >= 0:
            end = found + 1
    stop = body.rfind(b"]", start, end) + 1
    return stop if stop and _AFTER_A_VALUE.match(body, stop, end) else 0


def _count_values(outline: bytes) -> Steps[None]:
    """Limits the Python objects that parsing will make, by counting commas and brackets."""
    count = 0
    for start in range(0, len(outline), _WINDOW):
        count += sum(outline.count(character, start, start + _WINDOW) for character in b",[{")
        if count > MAX_VALUES:
            raise InputError(
                f"outside its arrays of numbers, the JSON may have {MAX_VALUES} commas and opening "
                "brackets; send less at once, or send text as binary data"
            )
        yield
