"""The element types that a model's inputs and outputs can have."""

from typing import Any

import numpy as np

Array = np.ndarray[tuple[int, ...], np.dtype[Any]]

# In the order of DType in csrc/support/tensor.h.
DTYPES: tuple[np.dtype[Any], ...] = tuple(
    np.dtype(code)
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
)

# The Open Inference Protocol's name for each. Its BYTES holds strings, which no model here takes.
DATATYPES: dict[str, np.dtype[Any]] = {
    dtype.name.upper().replace("FLOAT", "FP"): dtype for dtype in DTYPES
}
