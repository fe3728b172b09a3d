"""The element types that a model's inputs and outputs can have."""

from typing import Any

import numpy as np

from asyncnnfw._tensors.arrays import DTYPES as DTYPES

Array = np.ndarray[tuple[int, ...], np.dtype[Any]]

# The Open Inference Protocol's name for each. Its BYTES holds strings, which no model here takes.
DATATYPES: dict[str, np.dtype[Any]] = {
    dtype.name.upper().replace("FLOAT", "FP"): dtype for dtype in DTYPES
}
