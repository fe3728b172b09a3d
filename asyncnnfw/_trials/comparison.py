"""Decides whether two results of one request agree. Every trial asks here.

Results of two devices are judged by csrc/scheduler/comparison.cc, since workers compare those too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncnnfw._runtime.batches import device_difference
from asyncnnfw._runtime.layout import OutputRule
from asyncnnfw._tensors.dtypes import Array, is_bfloat16, is_float, is_text
from asyncnnfw._tensors.info import TensorInfo

_BFLOAT16_STEP = 2**-7
_CHANCE = 0.005  # The share of elements that may be small by chance, and so be all rounding.
_ENOUGH_RESULTS = 3  # In fewer, one place of an output may always be small by chance.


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
    labels: float | None = None
    """Between two devices, the share of the labels that rounding may change."""
    noise: float = 0
    """Between two devices, the share of an output's largest value that any part may be off by."""


EXACT = Tolerance("exact arithmetic")
ROUNDING = Tolerance("rounding", 1e-3, steps=1)
FINE_ROUNDING = ROUNDING._replace(own=1e-2)
HALF_ROUNDING = Tolerance("rounding to 16 bits", 0.08, 0.04, steps=1)
# A mixture of experts multiplies as many rows at once as chose an expert, and so rounds otherwise.
LAST_BITS = Tolerance("the last bits", 1e-5)
# Between two devices. A fault in a kernel makes errors as large as the values themselves.
FLOAT32 = Tolerance("float32", 1e-2, 2e-3, floor=1e-6, steps=2, labels=0.01, noise=1e-6)
FLOAT16 = Tolerance("float16", 0.2, 5e-2, floor=1e-3, steps=2, labels=0.05)
INT8 = Tolerance("int8", 1, 0.5, floor=1e-2, steps=2, labels=0.25, noise=2e-2)


def compare(
    expected: Sequence[Sequence[Array]],
    got: Sequence[Sequence[Array]],
    outputs: Sequence[TensorInfo],
    tolerance: Tolerance,
) -> str | None:
    """Takes the results of several requests. Says how the first output that is wrong differs."""
    judge = _on_one_device if tolerance.labels is None else _between_devices
    for i, info in enumerate(outputs):
        if problem := judge([r[i] for r in expected], [r[i] for r in got], info, tolerance):
            return f"output {info.name!r}: {problem}"
    return None


def _on_one_device(
    expected: Sequence[Array], got: Sequence[Array], info: TensorInfo, tolerance: Tolerance
) -> str | None:
    # A value near zero may be a sum of larger terms, whose rounding it inherits. The other results
    # show how large those terms can be.
    sizes: dict[tuple[int, ...], Array] = {}
    for array in {id(array): array for array in expected}.values():
        sizes[array.shape] = np.maximum(sizes.get(array.shape, 0), _magnitudes(array))
    least = max(size.max(initial=0) for size in sizes.values()) / 100
    for wanted, result in zip(expected, got, strict=True):
        size = max(largest(wanted), least)
        if problem := difference(wanted, result, tolerance, size, info, sizes[wanted.shape]):
            return problem
    return None


def _between_devices(
    expected: Sequence[Array], got: Sequence[Array], info: TensorInfo, tolerance: Tolerance
) -> str | None:
    rule, pairs = rule_for(tolerance, info, expected), list(zip(expected, got, strict=True))
    if not (is_float(info.dtype) or rule.scale or info.dtype == np.uint8):
        # Labels are counted over all the requests. uint8 may be pixels, which go by their shape.
        alike = [(a.ravel(), b.ravel()) for a, b in pairs if a.shape == b.shape]
        pairs = [(a, b) for a, b in pairs if a.shape != b.shape]
        if alike:
            wanted, given = map(np.concatenate, zip(*alike, strict=True))
            pairs.append((wanted, given))
    return next(filter(None, (device_difference(rule, a, b) for a, b in pairs)), None)


def rule_for(tolerance: Tolerance, info: TensorInfo, seen: Sequence[Array]) -> OutputRule:
    """Applies a tolerance between devices to an output, which has had the values in `seen`."""
    if tolerance is FLOAT32 and is_float(info.dtype) and info.dtype.itemsize == 2:
        tolerance = FLOAT16
    is_stepped = info.scale and seen and not is_float(seen[0].dtype)
    values = [info.dequantize(each) if is_stepped else each for each in seen]
    sizes = [_magnitudes(each) for each in values]
    finite = [each[np.isfinite(each)] for each in values if is_float(each.dtype)]
    signs = any((each > 0).any() for each in finite) + 2 * any((each <= 0).any() for each in finite)
    usual = [max(float(size.max(initial=0)) for size in sizes)] if sizes else []
    widths = {size.shape[-1] if size.ndim and size.size else 0 for size in sizes}
    if len(widths) == 1 and (width := widths.pop()) and len(sizes) >= _ENOUGH_RESULTS:
        usual = np.vstack([size.reshape(-1, width) for size in sizes]).max(0).tolist()
    limits = tolerance.worst, tolerance.typical, tolerance.floor, tolerance.noise
    steps = tolerance.steps, info.scale or 0, info.zero_point or 0
    return OutputRule(*limits, tolerance.labels or 0, *steps, usual, signs)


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
        return f"its shape is {got.shape}, not {expected.shape}"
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
        return f"it differs in {np.count_nonzero(expected != got)} of {got.size} places"

    share = 0 if step else tolerance.worst
    if share and is_bfloat16(expected.dtype):
        share = max(share, _BFLOAT16_STEP)
    floor = max(tolerance.floor, tolerance.steps * step * 1.01)
    with np.errstate(all="ignore"):
        values = expected.astype(np.float64)
        counted = (values != got) & ~(np.isnan(values) & (got != got))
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
