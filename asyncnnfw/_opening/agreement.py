"""Whether two results of one request agree."""

import numpy as np

from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo

TOLERANCE = 1e-3


def largest(array: Array) -> float:
    values = np.abs(array.astype(np.float64))
    return float(values.max(initial=0, where=np.isfinite(values)))


def disagreement(
    expected: Array, got: Array, info: TensorInfo, floor: float = 0, steps: int = 1
) -> str | None:
    """How two results differ, if by more than rounding or so many quantized steps."""
    if expected.shape != got.shape:
        return f"its shape is {got.shape}, not {expected.shape}"
    if expected.dtype.kind == "f":
        allowed = (info.scale or 0) * steps * 1.001 or TOLERANCE * max(largest(expected), floor)
    else:
        allowed = steps if info.is_quantized else 0
    with np.errstate(all="ignore"):
        differ = (expected != got) & ((expected == expected) | (got == got))  # NaN equals NaN.
        if not differ.any():
            return None
        worst = np.abs(expected[differ].astype(np.float64) - got[differ]).max()
    if allowed and worst <= allowed:
        return None
    return f"it differs by {worst:.3g}, where rounding allows {allowed:.3g}"
