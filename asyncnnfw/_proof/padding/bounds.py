"""The lowest and highest values that the parts of a tensor can have, and arithmetic on them.

The arrays have an axis of three parts for each padded axis: the first place, the rest of the head,
and the tail. NaN as a bound means that the values may be anything, NaN included.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from asyncnnfw._tensors.dtypes import Array

FIRST, HEAD, TAIL = 0, slice(2), 2
LARGE = 1e18
"""It is a premise that sums and products of values within this stay within it."""
LOWEST = float(np.finfo(np.float32).min)


class Bounds(NamedTuple):
    low: Array
    high: Array

    @classmethod
    def of(cls, low: Any, high: Any = None) -> Self:
        low, high = np.float32(low), np.float32(low if high is None else high)
        # Maximum and minimum give both the same shape, and pass NaN to both.
        return cls(np.asarray(np.minimum(low, high)), np.asarray(np.maximum(low, high)))

    @classmethod
    def of_array(cls, array: Array, padded: Sequence[int] = ()) -> Self:
        """Bounds a table, of which the `padded` axes are cut to the length."""
        parts = [array]
        for axis in padded:
            parts = [each for part in parts for each in (part.take([0], axis), part, part)]
        ends = np.array([(p.min(), p.max()) if p.size else (0, 0) for p in parts], np.float64)
        if array.dtype.kind == "f":  # Each type's lowest value is treated as that of float32.
            ends[np.isfinite(ends) & (ends <= max(LOWEST, float(np.finfo(array.dtype).min)))] = (
                LOWEST
            )
        return cls.of(*ends.T.reshape(2, *[3] * len(padded)))

    def map(self, change: Callable[[Array], Any]) -> "Bounds":
        """Applies a function that keeps the order of values, reverses it, or only moves them."""
        return Bounds.of(change(self.low), change(self.high))

    def part(self, axis: int, part: int | slice) -> "Bounds":
        """Drops an axis, and bounds those of its parts."""
        index = (slice(None),) * axis + (part if isinstance(part, slice) else [part],)
        return Bounds.of(self.low[index].min(axis), self.high[index].max(axis))

    @property
    def is_zero(self) -> Array:
        return np.asarray((self.low == 0) & (self.high == 0))

    @property
    def is_not_zero(self) -> Array:
        return np.asarray((self.low > 0) | (self.high < 0))

    @property
    def size(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))


ANY, ORDINARY, ZERO = Bounds.of(np.nan), Bounds.of(-LARGE, LARGE), Bounds.of(0)
POSITIONS = Bounds.of([0, 1, 1], [0, LARGE, LARGE])
DISTANCES = Bounds.of(
    [[0, 1, 1], [-LARGE, -LARGE, 1], [-LARGE, -LARGE, -LARGE]],
    [[0, LARGE, LARGE], [-1, LARGE, LARGE], [-1, -1, LARGE]],
)
"""The place on the second of two padded axes, less that on the first."""


def in_head(holds: Array) -> bool:
    """Whether it holds wherever no axis is in its tail."""
    return bool(np.asarray(holds)[(HEAD,) * np.ndim(holds)].all())


def either(condition: Any, a: Bounds, b: Bounds) -> Bounds:
    return Bounds.of(np.where(condition, a.low, b.low), np.where(condition, a.high, b.high))


def union(*all_bounds: Bounds) -> Bounds:
    lows, highs = zip(*all_bounds, strict=True)
    return Bounds.of(functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs))


def _are_ordinary(operands: Sequence[Bounds]) -> Any:
    return functools.reduce(np.maximum, [each.size for each in operands]) <= LARGE


def tame(*operands: Bounds, result: Bounds = ORDINARY) -> Bounds:
    """Bounds an operator that makes ordinary values of ordinary ones."""
    return either(_are_ordinary(operands), result, ANY)


def keeps_zero(x: Bounds, *others: Bounds, result: Bounds = ORDINARY) -> Bounds:
    return tame(x, *others, result=either(x.is_zero, ZERO, result))


def _corners(how: Callable[[Array, Array], Array], a: Bounds, b: Bounds) -> Bounds:
    result = union(*(Bounds(corner := how(x, y), corner) for x in a for y in b))
    return either(_are_ordinary([a, b]), result.map(lambda end: end.clip(-LARGE, LARGE)), result)


add, subtract = functools.partial(_corners, np.add), functools.partial(_corners, np.subtract)


def multiply(a: Bounds, b: Bounds) -> Bounds:
    undefined = (np.isinf(a.size) & ~b.is_not_zero) | (np.isinf(b.size) & ~a.is_not_zero)
    return either(undefined, ANY, _corners(np.multiply, a, b))


def divide(a: Bounds, b: Bounds) -> Bounds:
    """The type is not known, so the result may have been rounded to an integer."""
    low, high = either(b.is_not_zero, _corners(np.divide, a, b), ANY)
    return Bounds.of(np.floor(low), np.maximum(high, np.trunc(high)))


def power(x: Bounds, exponent: Bounds) -> Bounds:
    n = np.where(exponent.low == exponent.high, exponent.low, np.nan)
    base = either(n % 2 == 0, absolute(x), x)
    defined = (base.low > 0) | ((n > 0) & ((base.low >= 0) | (n % 1 == 0)))
    return either(defined, _corners(np.power, base, Bounds(n, n)), ANY)


def absolute(x: Bounds) -> Bounds:
    return Bounds.of(np.maximum(np.maximum(x.low, -x.high), 0), x.size)


def maximum(*operands: Bounds) -> Bounds:
    return Bounds.of(*(functools.reduce(np.maximum, ends) for ends in zip(*operands, strict=True)))


def minimum(*operands: Bounds) -> Bounds:
    return Bounds.of(*(functools.reduce(np.minimum, ends) for ends in zip(*operands, strict=True)))


def verdict(surely: Any, surely_not: Any) -> Bounds:
    return Bounds.of(surely, np.logical_not(surely_not))


def truth(x: Bounds) -> Bounds:
    return verdict(x.is_not_zero, x.is_zero)


def negation(x: Bounds) -> Bounds:
    return verdict(x.is_zero, x.is_not_zero)


def less(a: Bounds, b: Bounds) -> Bounds:
    return verdict(a.high < b.low, a.low >= b.high)


def equal(a: Bounds, b: Bounds) -> Bounds:
    return verdict((a.low == b.high) & (a.high == b.low), (a.high < b.low) | (b.high < a.low))


def where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    return either(condition.is_not_zero, a, either(condition.is_zero, b, union(a, b)))


def to_integer(x: Bounds, fits: Bounds = ORDINARY) -> Bounds:
    """A value outside `fits` may wrap around."""
    return either((fits.low <= x.low) & (x.high <= fits.high), x.map(np.trunc), ORDINARY)


def to_half(x: Bounds) -> Bounds:
    """Small values may vanish, and the extreme ones may become infinite."""
    rounded = x.map(lambda end: np.where(np.abs(end) < 1e-7, 0, end))
    return union(x, rounded.map(lambda end: np.where(np.abs(end) > LARGE, end * np.inf, end)))


def quantized(x: Bounds, scale: Bounds, zero: Bounds = ZERO) -> Bounds:
    """The limits of its type, which is not known, can only bring a value nearer to `zero`."""
    steps = to_integer(_corners(np.divide, x, scale).map(np.rint))
    return either(scale.is_not_zero, union(add(steps, zero), zero), ORDINARY)


def fake_quantized(x: Bounds, low: Bounds, high: Bounds, least: Bounds, most: Bounds) -> Bounds:
    return either((x.high <= low.low) & (x.high < high.low), least, union(least, most))


def _rising(function: Callable[[Array], Any]) -> Callable[[Bounds], Bounds]:
    return lambda x: x.map(function)


ELEMENTWISE: dict[str, Callable[..., Bounds]] = {
    "abs": absolute,
    "add": add,
    "and": lambda a, b: minimum(truth(a), truth(b)),
    "ceil": _rising(np.ceil),
    "div": divide,
    "eq": equal,
    "erf": lambda x: union(x.map(np.sign), ZERO),
    "exp": _rising(np.exp),
    "floor": _rising(np.floor),
    "ge": lambda a, b: verdict(a.low >= b.high, a.high < b.low),
    "gt": lambda a, b: less(b, a),
    "isnan": lambda x: verdict(False, ~np.isnan(x.low)),
    "le": lambda a, b: verdict(a.high <= b.low, a.low > b.high),
    "log": _rising(np.log),
    "lt": less,
    "max": maximum,
    "min": minimum,
    "mod": lambda a, b: either(b.is_not_zero, tame(a, b), ANY),
    "mul": multiply,
    "ne": lambda a, b: negation(equal(a, b)),
    "neg": _rising(np.negative),
    "not": negation,
    "or": lambda a, b: maximum(truth(a), truth(b)),
    "pow": power,
    "reciprocal": lambda x: either(x.is_not_zero, _corners(np.divide, Bounds.of(1), x), ANY),
    "relu": lambda x: maximum(x, ZERO),
    "round": lambda x: Bounds.of(np.floor(x.low), np.ceil(x.high)),
    "sigmoid": _rising(lambda x: 1 / (1 + np.exp(-x))),
    "sign": _rising(np.sign),
    "sin": lambda x: keeps_zero(x, result=Bounds.of(-1, 1)),
    "cos": lambda x: tame(x, result=Bounds.of(-1, 1)),
    "sqrt": _rising(np.sqrt),
    "sub": subtract,
    "tanh": _rising(np.tanh),
    "where": where,
}
