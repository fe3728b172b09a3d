"""Decides whether two results of one request agree. Every trial asks here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncnnfw._tensors.dtypes import Array, is_bfloat16, is_float, is_text
from asyncnnfw._tensors.info import TensorInfo

_BFLOAT16_STEP = 2**-7
_CHANCE = 0.005  # The share of elements that may be small by chance, and so be all rounding.


class Tolerance(NamedTuple):
    name: str
    worst: float = 0
    """The largest error, as a share of the output's largest value."""
    typical: float = math.inf
    """The root mean square of the error, as a share of that of the output."""
    own: float = math.inf
    """The error of each float32 element, as a share of that element's own size."""
    floor: float = 0
    """An error that is allowed however small the output is."""
    steps: int = 0
    """The error of a quantized output, in its steps."""
    close_calls: bool = False
    """Whether rounding may change a minority of the labels, and the number of things found."""


EXACT = Tolerance("exact arithmetic")
ROUNDING = Tolerance("rounding", 1e-3, steps=1)
FINE_ROUNDING = ROUNDING._replace(own=1e-2)
HALF_ROUNDING = Tolerance("rounding to 16 bits", 0.08, 0.04, steps=1)
# A mixture of experts multiplies as many rows at once as chose an expert, and so rounds otherwise.
LAST_BITS = Tolerance("the last bits", 1e-5)
# Between two devices. A fault in a kernel makes errors as large as the values themselves.
FLOAT32 = Tolerance("float32", 1e-2, 2e-3, floor=1e-6, steps=2, close_calls=True)
FLOAT16 = Tolerance("float16", 0.2, 5e-2, floor=1e-3, steps=2, close_calls=True)
INT8 = Tolerance("int8", 1, 0.5, floor=1e-2, steps=2, close_calls=True)


def compare(
    expected: Sequence[Sequence[Array]],
    got: Sequence[Sequence[Array]],
    outputs: Sequence[TensorInfo],
    tolerance: Tolerance,
) -> str | None:
    """Takes the results of several requests. Says how the first output that is wrong differs."""
    for i, info in enumerate(outputs):
        # A value near zero may be a sum of larger terms, whose rounding it inherits. The other
        # results show how large those terms can be.
        sizes: dict[tuple[int, ...], Array] = {}
        for array in {id(result[i]): result[i] for result in expected}.values():
            sizes[array.shape] = np.maximum(sizes.get(array.shape, 0), _magnitudes(array))
        least = max(size.max(initial=0) for size in sizes.values()) / 100
        for wanted, result in zip(expected, got, strict=True):
            size = max(largest(wanted[i]), least)
            own = sizes[wanted[i].shape]
            if problem := difference(wanted[i], result[i], tolerance, size, info, own):
                return f"output {info.name!r}: {problem}"
    return None


def difference(
    expected: Array,
    got: Array,
    tolerance: Tolerance,
    size: float | Array,
    info: TensorInfo | None = None,
    own_sizes: Array | None = None,
) -> str | None:
    """Says how one array differs. `tolerance.worst` is a share of `size`."""
    if expected.shape != got.shape:
        near = expected.ndim == got.ndim and abs(expected.size - got.size) <= expected.size / 4
        shapes = f"its shape is {got.shape}, not {expected.shape}"
        return None if near and tolerance.close_calls else shapes
    if np.array_equal(expected, got):
        return None
    if is_text(expected.dtype):
        pairs = zip(expected.flat, got.flat, strict=True)
        return next(filter(None, (_object_difference(a, b, tolerance) for a, b in pairs)), None)
    step = (info and info.scale) or 0
    if info and step and not is_float(expected.dtype):
        expected, got = info.dequantize(expected), info.dequantize(got)
        size = largest(expected)
    if not is_float(expected.dtype):
        wrong = np.count_nonzero(expected != got)
        spared = (got.size + 1) / 2 * tolerance.close_calls
        return f"it differs in {wrong} of {got.size} places" if wrong > spared else None

    if expected.itemsize == 2 and tolerance is FLOAT32:
        tolerance = FLOAT16
    share = tolerance.worst if tolerance.close_calls or not step else 0
    if share and is_bfloat16(expected.dtype):
        share = max(share, _BFLOAT16_STEP)
    floor = max(tolerance.floor, tolerance.steps * step * 1.01)
    with np.errstate(all="ignore"):
        values = expected.astype(np.float64)
        counted = np.isfinite(values) | (not tolerance.close_calls)
        counted &= (values != got) & ~(np.isnan(values) & (got != got))
        errors = np.nan_to_num(np.abs(values - got), nan=np.inf, posinf=np.inf)
        errors = np.where(counted, errors, 0)
        beyond = errors > share * size + floor
        if _norm(errors) > tolerance.typical * _norm(_magnitudes(values)) + floor:
            beyond = errors > 0
        elif not beyond.any() and own_sizes is not None and expected.itemsize > 2 and not step:
            small = errors > tolerance.own * own_sizes + 1e-6 * min(own_sizes.max(), 10)
            beyond = small & (small.mean() > _CHANCE)
    if not beyond.any():
        return None
    worst = np.where(beyond, errors, -1).argmax()
    return f"a value of {values.flat[worst]:.4g} becomes {float(got.flat[worst]):.4g}"


def largest(array: Array) -> float:
    return float(_magnitudes(array).max(initial=0))


def _magnitudes(array: Array) -> Array:
    if is_text(array.dtype):
        return np.zeros(array.shape)
    return np.nan_to_num(np.abs(array.astype(np.float64)), nan=0, posinf=0)


def _norm(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _object_difference(expected: object, got: object, tolerance: Tolerance) -> str | None:
    if isinstance(expected, dict) and isinstance(got, dict) and expected.keys() == got.keys():
        a, b = (np.array([scores[key] for key in expected]) for scores in (expected, got))
        return difference(a, b, tolerance, largest(a))
    return None if expected == got else f"{expected!r:.40} becomes {got!r:.40}"
