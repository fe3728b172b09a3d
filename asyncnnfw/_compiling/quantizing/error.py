"""Gives one number for how much an output has changed, in which large values hide no others."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from asyncnnfw._tensors.dtypes import Array, is_float

_APART = 16  # Values that differ in size by more than this are judged apart.
_ENOUGH_VALUES = 8  # Fewer may all be small by chance.
_NEGLIGIBLE = 1e-6


def error_of(pairs: Sequence[tuple[Array, Array]], batch_axis: int | None) -> float:
    """Takes the expected and the actual values of one output, for each request."""
    if not is_float(pairs[0][0].dtype):
        changed = sum(np.sum(a != b) if a.shape == b.shape else a.size for a, b in pairs)
        return float(changed / (sum(a.size for a, _ in pairs) or 1))
    rows = [row for pair in pairs for row in _rows(*pair, batch_axis)]
    if not rows:
        return 0.0
    sizes = np.array([_size(values.min(), values.max()) for values, _ in rows])
    is_outlier = sizes > np.quantile(sizes, 0.5, method="lower") * _APART
    groups = [[rows[i] for i in np.flatnonzero(is_outlier == kind)] for kind in (False, True)]
    return max(error for group in groups if group for error in _errors_of_parts(group))


def _rows(expected: Array, got: Array, axis: int | None) -> Iterator[tuple[Array, Array]]:
    """Yields each row's values and squared errors. What was not finite counts for nothing."""
    finite = np.isfinite(expected)
    values = np.where(finite, expected, 0).astype(np.float64)
    gaps = np.where(finite, got - values, 0) if expected.shape == got.shape else values
    squares = np.nan_to_num(gaps * gaps, nan=np.inf, posinf=np.inf)
    if values.size and axis is not None and axis < values.ndim:
        yield from zip(np.moveaxis(values, axis, 0), np.moveaxis(squares, axis, 0), strict=True)
    elif values.size:
        yield values, squares


def _size(low: Array, high: Array) -> Array:
    """Values from 0 to 1 are taken for scores, which matter no more for being near 0."""
    return np.where((low >= 0) & (high <= 1), 1, np.maximum(-low, high))


def _errors_of_parts(rows: Sequence[tuple[Array, Array]]) -> Iterator[float]:
    """A part is all the places along one axis whose values are of about the same size."""
    yield _share(*np.sum([(squares.sum(), np.square(row).sum()) for row, squares in rows], axis=0))
    count = sum(values.size for values, _ in rows)
    for axis in range(min(values.ndim for values, _ in rows)):
        length, *others = {values.shape[axis] for values, _ in rows}
        if others or count < length * _ENOUGH_VALUES:
            continue
        values, squares = (
            np.hstack([np.moveaxis(row, axis, 0).reshape(length, -1) for row in side])
            for side in zip(*rows, strict=True)
        )
        for part in _parts(values):
            yield _share(squares[part].sum(), np.square(values[part]).sum())


def _parts(values: Array) -> Iterator[Array]:
    """Takes the values of each place, and yields which places make each part, largest first."""
    sizes, spreads = _size(values.min(1), values.max(1)), np.ptp(values, axis=1)
    peaks = np.abs(values).max(1)
    left = peaks > _NEGLIGIBLE * min(peaks.max(), 1)
    while left.any():
        falling = np.sort(sizes[left])[::-1]
        before_gap = falling[np.append(falling[:-1] > falling[1:] * _APART, True)][0]
        large = left & (sizes * _APART >= falling[0])
        # A place that varies as much as the large ones only happens to lie near zero.
        alike = (spreads * _APART >= np.median(spreads[large])) & (sizes >= before_gap)
        yield (part := large | (left & alike))
        left = left & ~part


def _share(squared_error: float, squared_size: float) -> float:
    """An output that was always zero has no size to compare with, so its error is absolute."""
    return math.sqrt(squared_error / (squared_size or 1))
