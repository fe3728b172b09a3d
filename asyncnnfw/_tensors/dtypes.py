from typing import Any

import numpy as np

from asyncnnfw._tensors.arrays import DTYPES as DTYPES
from asyncnnfw._tensors.arrays import dtype_named as dtype_named

Array = np.ndarray[tuple[int, ...], np.dtype[Any]]

# NumPy's own numbers, by the Open Inference Protocol's name for each.
DATATYPES: dict[str, np.dtype[Any]] = {
    dtype.name.upper().replace("FLOAT", "FP"): dtype for dtype in DTYPES
}
# The protocol's name for each other type, and NumPy's.
OTHER_DATATYPES = {"BYTES": "object", "BF16": "bfloat16"}


def is_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "O"


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)
