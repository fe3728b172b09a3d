"""Checks datatypes and shapes, and reads and writes tensors as binary data."""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from asyncnnfw import InputError, TensorInfo
from asyncnnfw._tensors.dtypes import DATATYPES, OTHER_DATATYPES, Array, dtype_named, is_text
from asyncnnfw._tensors.text import as_strings
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._limits import quoted

MAX_RANK = 32
# Each string is a Python object, which the session reads on the event loop.
MAX_STRINGS = 2**18
# An empty tensor can declare huge sizes at no cost, yet a model may answer each of its rows.
_MAX_EMPTY_ROWS = 2**14
_MAX_EMPTY_SPAN = 2**20

_NUMPY_NAMES = {name: dtype.name for name, dtype in DATATYPES.items()} | OTHER_DATATYPES
_DATATYPE_NAMES = {own: name for name, own in _NUMPY_NAMES.items()}
_LENGTH = struct.Struct("<I")  # It comes before each element of binary BYTES data.
_STRINGS_IN_A_STEP = 1024
_dtype_named = functools.cache(dtype_named)


@functools.cache
def datatype_of(dtype: np.dtype[Any]) -> str:
    return _DATATYPE_NAMES[dtype.name]


def sizes_of(tensor: TensorInfo) -> list[int]:
    # The protocol has no way to say that a rank is unknown.
    return [-1] if tensor.shape is None else [-1 if n is None else n for n in tensor.shape]


def checked_dtype(datatype: str, shape: Sequence[int]) -> np.dtype[Any]:
    """Refuses a declaration that is past a limit, before any of its data is read."""
    if datatype not in _NUMPY_NAMES:
        raise InputError(
            f"datatype must be one of {', '.join(_NUMPY_NAMES)}, got {quoted(datatype)}"
        )
    if len(shape) > MAX_RANK:
        raise InputError(f"a shape may have {MAX_RANK} sizes at most, got {len(shape)}")
    smallest = min(shape, default=1)
    if smallest < 0:
        raise InputError(f"no size may be negative, got shape {list(shape)}")
    if smallest == 0 and (
        math.prod(itertools.takewhile(bool, shape)) > _MAX_EMPTY_ROWS
        or math.prod(filter(None, shape)) > _MAX_EMPTY_SPAN
    ):
        raise InputError(
            f"the sizes of an empty tensor may multiply to {_MAX_EMPTY_ROWS} before the first 0, "
            f"and to {_MAX_EMPTY_SPAN} in all, got shape {list(shape)}"
        )
    if datatype == "BYTES":
        check_strings(math.prod(shape))
    return _dtype_named(_NUMPY_NAMES[datatype])


def check_strings(count: int) -> None:
    if count > MAX_STRINGS:
        raise InputError(
            f"a request may have {MAX_STRINGS} elements of BYTES data, got {count}; "
            "send fewer at once"
        )


def check_byte_size(dtype: np.dtype[Any], shape: Sequence[int], size: int) -> None:
    if not is_text(dtype) and size != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(f"shape {list(shape)} needs {needed} bytes, got {size}")


def from_bytes(dtype: np.dtype[Any], shape: Sequence[int], data: memoryview) -> Steps[Array]:
    """Reads a tensor whose shape has passed `checked_dtype`. Numbers share `data`'s memory."""
    if is_text(dtype):
        return (yield from _split_strings(data, shape))
    check_byte_size(dtype, shape, len(data))
    array = np.ndarray(shape, dtype, data)  # The native code runs only little-endian.
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise InputError("each byte of BOOL data must be 0 or 1")
    return array


def _split_strings(data: memoryview, shape: Sequence[int]) -> Steps[Array]:
    count, end = math.prod(shape), 0
    items: list[bytes] = []
    while end + _LENGTH.size <= len(data) and len(items) < count:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(bytes(data[start:end]))
        if len(items) % _STRINGS_IN_A_STEP == 0:
            yield
    if end != len(data) or len(items) != count:
        raise InputError(
            f"shape {list(shape)} needs {count} elements of BYTES data, "
            "each after its length in 4 bytes, and nothing else"
        )
    return np.array(items, object).reshape(shape)


def strings_of(array: Array) -> Iterator[list[str]]:
    """Yields the elements of a text tensor, as many at a time as one step can handle."""
    flat = array.ravel()
    entries = len(flat[0]) if flat.size and isinstance(flat[0], dict) else 0
    step = max(1, _STRINGS_IN_A_STEP // (1 + entries))
    for start in range(0, flat.size, step):
        yield as_strings(flat[start : start + step])


def to_bytes(array: Array) -> Steps[memoryview]:
    """Returns a tensor's binary data. Numbers are not copied."""
    if not is_text(array.dtype):
        return array.ravel().view(np.uint8).data
    data = bytearray()
    for strings in strings_of(array):
        if data:
            yield
        for text in strings:
            item = text.encode("utf-8", "surrogateescape")
            data += _LENGTH.pack(len(item))
            data += item
    return memoryview(data)
