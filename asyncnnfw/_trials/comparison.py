"""Whether two results of one request agree."""

import numpy as np

from asyncnnfw._tensors.dtypes import Array, is_bfloat16, is_float, is_text
from asyncnnfw._tensors.info import TensorInfo

_TOLERANCE = 1e-3  # Of an output's largest value.
_BFLOAT16_TOLERANCE = 2**-7  # One step, which is more than that.
_OWN_TOLERANCE = 1e-2  # Of each element's own size.
_CHANCE = 0.005  # The share of elements that may be small by chance, and so all rounding.


def largest(array: Array) -> float:
    return float(magnitudes(array).max(initial=0))


def magnitudes(array: Array) -> Array:
    if is_text(array.dtype):
        return np.zeros(array.shape)
    return np.nan_to_num(np.abs(array.astype(np.float64)), nan=0, posinf=0)


def _differences(expected: Array, got: Array) -> Array:
    with np.errstate(all="ignore"):
        same = (expected == got) | ((expected != expected) & (got != got))  # NaN equals NaN.
        gaps = np.nan_to_num(np.abs(expected.astype(np.float64) - got), nan=np.inf, posinf=np.inf)
    return np.where(same, 0, np.maximum(gaps, np.finfo(np.float64).tiny))


def disagreement(
    expected: Array, got: Array, info: TensorInfo, floor: float = 0, steps: int = 1
) -> str | None:
    """How two results differ, if by more than rounding or so many quantized steps."""
    if expected.shape != got.shape:
        return f"its shape is {got.shape}, not {expected.shape}"
    if np.array_equal(expected, got):
        return None
    if is_text(expected.dtype):
        pairs = zip(expected.flat, got.flat, strict=True)
        return next(filter(None, (_object_disagreement(a, b) for a, b in pairs)), None)
    if is_float(expected.dtype):
        share = _BFLOAT16_TOLERANCE if is_bfloat16(expected.dtype) else _TOLERANCE
        allowed = (info.scale or 0) * steps * 1.001 or share * max(largest(expected), floor)
    else:
        allowed = steps if info.is_quantized else 0
    worst = _differences(expected, got).max()
    if worst <= allowed:
        return None
    return f"it differs by {worst:.3g}, where rounding allows {allowed:.3g}"


def _object_disagreement(expected: object, got: object) -> str | None:
    """For text, or for the dicts of a ZipMap."""
    if isinstance(expected, dict) and isinstance(got, dict) and expected.keys() == got.keys():
        a, b = (np.array([scores[key] for key in expected]) for scores in (expected, got))
        return disagreement(a, b, TensorInfo(shape=a.shape, dtype=a.dtype))
    return None if expected == got else f"{expected!r:.40} becomes {got!r:.40}"


def small_disagreement(expected: Array, got: Array, sizes: Array) -> str | None:
    """How the small values of two float results differ, which `disagreement` may overlook.

    `sizes` has, for each element, the largest that it was for any trial input. Among many sums a
    few are near zero by chance, and carry the rounding of their large terms.
    """
    if np.array_equal(expected, got):
        return None
    gaps = _differences(expected, got)
    beyond = gaps > _OWN_TOLERANCE * sizes + 1e-6 * min(sizes.max(), 10)
    if beyond.mean() <= _CHANCE:
        return None
    worst = np.unravel_index(np.where(beyond, gaps, 0).argmax(), gaps.shape)
    return f"a value of {expected[worst]:.3g} becomes {got[worst]:.3g}"
