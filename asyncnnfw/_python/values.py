"""Arrays from values that no declaration describes: examples, and what a model returns."""

from typing import Any

import numpy as np

from asyncnnfw._tensors import frames
from asyncnnfw._tensors.dtypes import DTYPES, Array, is_bfloat16

_MOST_AXES = 8


def plain_array(value: Any) -> Array:
    """Numbers in this machine's byte order, or text as objects. Raises ValueError for the rest."""
    try:
        if frames.is_frame(value):
            value = frames.matrix(value)
        elif hasattr(value, "detach") and hasattr(value, "numpy"):  # PyTorch's, on any device.
            # NumPy has no bfloat16, and float32 holds each such value exactly.
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
            value = value.numpy(force=True)
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise ValueError("it has masked values")
        array: Array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    if array.ndim > _MOST_AXES:
        raise ValueError(f"it has {array.ndim} axes, and the limit is {_MOST_AXES}")
    if array.dtype.kind in "OSTU":
        array = np.asarray(value, object)
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise ValueError(f"it holds a {type(item).__name__}, not numbers or text")
    elif array.dtype not in DTYPES and not is_bfloat16(array.dtype):
        native = array.dtype.newbyteorder("=")
        if native not in DTYPES:
            raise ValueError(f"its type is {array.dtype}, not real numbers or text")
        return array.astype(native)
    return array
