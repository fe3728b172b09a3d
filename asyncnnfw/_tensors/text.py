"""Converts a caller's values to text tensors, which are arrays of objects, and back."""

import json

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo


def as_text(value: object, info: TensorInfo) -> Array:
    """Returns an array as it is. `convert_text` checks the elements."""
    # NumPy's own strings would lose trailing NULs, and turn numbers into text.
    array = np.asarray(value, None if isinstance(value, np.ndarray) else object)
    if array.dtype.kind not in "OSTU" and array.size:
        raise InputError(
            f"input {info.name!r} needs text, got {array.dtype}; convert it with astype(str)"
        )
    return array


def as_strings(array: Array) -> list[str]:
    """Prepares an output for a file or a message. Each dict of a ZipMap becomes JSON."""
    return [item if isinstance(item, str) else json.dumps(item) for item in array.flat]


def convert_text(array: Array, info: TensorInfo) -> Array:
    objects = array.astype(object, order="C")
    for item in objects.flat:
        if not isinstance(item, (str, bytes)):
            raise InputError(
                f"input {info.name!r} needs text, but holds the {type(item).__name__} "
                f"{item!r:.40}; fill any missing values, and convert others with str()"
            )
        if isinstance(item, str) and not item.isascii():
            try:
                item.encode("utf-8", "surrogateescape")
            except UnicodeEncodeError as error:
                raise InputError(f"input {info.name!r} needs valid text: {error}") from None
    return objects
