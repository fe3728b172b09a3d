"""Reads and writes a tensor's `data` as JSON, in pieces that each take about a millisecond.

No more than one piece is ever held as Python objects, which are many times the size of their text.
"""

import functools
import json
import math
import re
import struct
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson

from asyncnnfw import InputError
from asyncnnfw._tensors.dtypes import Array, is_bfloat16, is_float, is_text
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._codec.tensors import MAX_RANK, strings_of

_PIECE_BYTES = 64 * 2**10
_PIECE_ELEMENTS = 2**13
_OPENING = re.compile(rb"(?:\[\s{0,1024}){0,%d}" % (MAX_RANK + 1))
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_ELEMENTS_TO_ZEROS = bytes.maketrans(_NOT_PUNCTUATION, b"0" * len(_NOT_PUNCTUATION))
_SPACE = b" \t\r\n"


def read(
    text: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...], charge: Callable[[int], None]
) -> Steps[Array]:
    """Raises ValueError or ArithmeticError for bad data. `charge` is told the size of the array."""
    opening = _OPENING.match(text)
    depth = opening[0].count(b"[") if opening else 0
    if not depth or depth not in (1, len(shape)):
        raise InputError(f"data must be a flat array, or nested as shape {list(shape)} is")
    count = math.prod(shape)
    nesting = (count,) if depth == 1 else shape
    if 2 * count > len(text):  # So a shape alone never takes memory.
        raise _shape_error(shape)
    if is_text(dtype):
        array = np.array(_decoder(dtype, depth).decode(text), object)
        if array.shape != nesting:
            raise _shape_error(shape)
        return array.reshape(shape)
    if is_bfloat16(dtype):  # The session rounds to it, because it checks for overflow.
        dtype = np.dtype(np.float64)
    charge(count * dtype.itemsize)
    if depth == 1 and len(text) <= _PIECE_BYTES:
        array = _numbers(bytes(text), dtype)
    else:
        array = yield from _numbers_in_pieces(text, dtype, nesting, shape)
    if array.size != count:
        raise _shape_error(shape)
    return array.reshape(shape)


def _shape_error(shape: tuple[int, ...]) -> InputError:
    return InputError(f"the data does not fill shape {list(shape)} exactly")


def _numbers_in_pieces(
    text: memoryview, dtype: np.dtype[Any], nesting: tuple[int, ...], shape: tuple[int, ...]
) -> Steps[Array]:
    """Checks that the brackets and commas fit the shape, and reads the numbers as if flat."""
    expected = _punctuation(nesting, len(text))
    array = np.empty(math.prod(nesting), dtype)
    matched = filled = 0
    for piece in _pieces(text):
        punctuation = piece.translate(None, _NOT_PUNCTUATION)
        if not expected.startswith(punctuation, matched):
            raise _shape_error(shape)
        matched += len(punctuation)
        bare = piece.translate(None, _SPACE)
        if not array.size:
            if bare != punctuation:
                raise _shape_error(shape)
        elif _has_stray_element(bare):
            raise _shape_error(shape)
        else:
            flat = piece.removesuffix(b",").translate(_BRACKETS_TO_SPACES)
            values = _numbers(b"[%b]" % flat, dtype)
            array[filled : filled + values.size] = values
            filled += values.size
        yield
    if matched != len(expected) or filled != array.size:
        raise _shape_error(shape)
    return array


def _has_stray_element(bare: bytes) -> bool:
    """Tells whether an element lies outside its brackets, as the 3 does in `[[1,2],3[,4]]`."""
    kinds = bare.translate(_ELEMENTS_TO_ZEROS)
    return b"0[" in kinds or b"]0" in kinds


def _punctuation(shape: tuple[int, ...], most: int) -> bytes:
    """Returns the brackets and commas of an array of this shape, or b"" if they exceed `most`."""
    text = b""
    for size in reversed(shape):
        if size * (len(text) + 1) > most:
            return b""
        text = b"[%b%b]" % ((text + b",") * (size - 1), text) if size else b"[]"
    return text


def _pieces(text: memoryview) -> Iterator[bytes]:
    """Cuts the text after commas, so that no element is split."""
    while len(text) > _PIECE_BYTES:
        piece = bytes(text[:_PIECE_BYTES])
        end = piece.rfind(b",") + 1
        if not end:
            raise InputError(f"an element of data takes more than {_PIECE_BYTES} bytes")
        yield piece[:end]
        text = text[end:]
    yield bytes(text)


def _numbers(text: bytes, dtype: np.dtype[Any]) -> Array:
    """Reads a flat array."""
    if dtype.kind != "f":
        return np.array(_decoder(dtype, 1).decode(text), dtype)
    if b"t" not in text and b"f" not in text:  # `struct` would take true and false as numbers.
        try:
            values = orjson.loads(text)
            # This is three times as fast as NumPy's own reading of a list.
            return np.frombuffer(_packer(len(values), dtype.char)(*values), dtype)
        except (ValueError, OverflowError, struct.error):
            pass
    return _any_floats(text, dtype)


@functools.lru_cache(256)
def _packer(count: int, code: str) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}{code}").pack


def _any_floats(text: bytes, dtype: np.dtype[Any]) -> Array:
    """Reads NaN and Infinity, which only the standard library takes, and null, which is NaN."""
    values = msgspec.convert(json.loads(text.decode()), list[float | None])
    with np.errstate(over="ignore"):
        array = np.array(values, dtype)
    if np.isinf(array).sum() != text.count(b"Infinity"):
        raise InputError(f"a value would overflow {dtype}")
    return array


@functools.cache
def _decoder(dtype: np.dtype[Any], depth: int) -> msgspec.json.Decoder[Any]:
    """Makes a decoder that refuses the fractions, strings, nulls and overflows that NumPy takes."""
    kind: Any = bool if dtype.kind == "b" else str
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # msgspec takes no bound past int64, where NumPy raises by itself.
        most = limits.max if limits.bits < 64 else None
        kind = Annotated[int, msgspec.Meta(ge=limits.min, le=most)]
    for _ in range(depth):
        kind = list[kind]
    return msgspec.json.Decoder(kind)


def write(array: Array) -> Iterator[bytes]:
    """Yields, in pieces, the JSON between the brackets of a flat array."""
    return _write_strings(array) if is_text(array.dtype) else _write_numbers(array)


def _write_strings(array: Array) -> Iterator[bytes]:
    """Writes with the standard library, which alone can write text that was not UTF-8."""
    comma = b""
    for strings in strings_of(array):
        if sum(map(len, strings)) <= _PIECE_BYTES:
            yield comma + json.dumps(strings, separators=(",", ":"))[1:-1].encode()
            comma = b","
            continue
        for text in strings:  # Escapes can make a long string 12 times as long.
            yield comma + b'"'
            for start in range(0, len(text), _PIECE_BYTES):
                yield json.dumps(text[start : start + _PIECE_BYTES])[1:-1].encode()
            yield b'"'
            comma = b","


def _write_numbers(array: Array) -> Iterator[bytes]:
    flat = array.ravel()
    for start in range(0, flat.size, _PIECE_ELEMENTS):
        values = flat[start : start + _PIECE_ELEMENTS]
        if is_float(flat.dtype):
            # A client reads doubles, and so gets the exact value only from a double's digits.
            with np.errstate(invalid="ignore"):
                values = values.astype(np.float64)
        text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"n" in text:  # orjson writes null for NaN and both infinities alike.
            text = json.dumps(values.tolist(), separators=(",", ":")).encode()
        yield b"," * bool(start) + text[1:-1]
