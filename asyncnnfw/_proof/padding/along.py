"""Operators that combine places along an axis. If that is padded, its tail must have no effect."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asyncnnfw._proof.operation import UnfollowedError
from asyncnnfw._proof.padding import bounds
from asyncnnfw._proof.padding.bounds import FIRST, LARGE, TAIL, ZERO, Bounds, in_head
from asyncnnfw._proof.padding.follow import WORKS_ALONG, Step
from asyncnnfw._proof.padding.values import LENGTH, Padded, Places, UnsafeError, aligned
from asyncnnfw._proof.rules.combining import Labels
from asyncnnfw._proof.sizes import Size

_NO_WEIGHT = 110  # The exponential of a number so far below zero is 0 in float32.
_ALL = slice(None)
_NOT_ZERO = "sums along the padded axis, where the padding may not be 0"


def _times(each: Bounds, count: Size) -> Bounds:
    """Bounds a sum of so many terms."""
    return bounds.multiply(each, Bounds.of(count) if type(count) is int else Bounds.of(0, LARGE))


def _summed(terms: Bounds, axis: int) -> Bounds:
    if not in_head(terms.part(axis, TAIL).is_zero):
        raise UnsafeError(_NOT_ZERO)
    others = bounds.multiply(terms.part(axis, _ALL), Bounds.of(0, LARGE))
    return bounds.add(terms.part(axis, FIRST), others)


def _largest(x: Bounds, axis: int, margin: float = 0) -> Bounds:
    first, whole = x.part(axis, FIRST), x.part(axis, _ALL)
    if not in_head(first.low.astype(float) - x.part(axis, TAIL).high >= margin):
        raise UnsafeError("picks along the padded axis, where the padding may win")
    return bounds.maximum(first, whole)


def _negated(x: Bounds) -> Bounds:
    return x.map(np.negative)


def reduce(op: Step, name: str, axes: Sequence[int]) -> list[Padded]:
    """`name` is sum, norm, max, min, argmax, argmin, logsumexp or mean."""
    (x,) = (given,) = op.operands(0)
    if name == "norm":
        x = replace(x, bounds=bounds.absolute(x.bounds))
    for axis in sorted({x.axis(axis) for axis in axes}):
        if axis not in x.axes:
            x = replace(x, bounds=_times(x.bounds, x.shape[axis])) if name == "sum" else x
            continue
        at = x.axes.index(axis)
        if name in ("sum", "norm"):
            known = _summed(x.bounds, at)
        elif name in ("max", "logsumexp"):
            known = _largest(x.bounds, at, 0 if name == "max" else _NO_WEIGHT)
        elif name == "min":
            known = _negated(_largest(_negated(x.bounds), at))
        elif name in ("argmax", "argmin"):
            values = x.bounds if name == "argmax" else _negated(x.bounds)
            known = _largest(values, x.part_axis(axis), 1e-30)
        else:
            raise UnsafeError("divides by the padded length")
        x = x.without(axis, 1, known)
    op.inputs[0] = x
    if name.startswith("arg"):
        return op.apart(Bounds.of(0, LARGE))
    if name == "norm":
        return op.apart(bounds.keeps_zero(x.bounds, result=Bounds.of(0, LARGE)))
    results = op.apart(bounds.tame(x.bounds) if name == "logsumexp" else x.bounds)
    if name == "sum" and [given.axis(axis) for axis in axes] == given.axes and is_mask(given):
        results[0].places = Places.COUNT
    results[0].is_bool = given.is_bool and name != "sum"
    return results


def is_mask(x: Padded) -> bool:
    """Whether it has one padded axis, with 1 first, then values from 0 to 1, and a tail of 0."""
    low, high = x.bounds
    is_plain = len(x.folds) == 1 and x.folds[0].size == LENGTH
    return is_plain and bool((low >= [1, 0, 0]).all() and (high <= [1, 1, 0]).all())


def accumulate(op: Step, backwards: object) -> Padded:
    (x,), (axis,) = op.operands(0), op.integers(1) if op.has(1) else [0]
    terms = x.bounds
    if x.axis(axis) in x.axes:
        at = x.part_axis(axis)
        if backwards and not in_head(terms.part(at, TAIL).is_zero):
            raise UnsafeError(_NOT_ZERO)
        terms = terms.part(at, _ALL).map(lambda end: np.expand_dims(end, at))
    return Padded.like(op.shapes()[0], x.folds, bounds.multiply(terms, Bounds.of(0, LARGE)))


def weights_along(scores: Bounds, axis: int) -> Bounds:
    """Bounds a softmax along an axis of the parts."""
    first, tail, whole = (scores.part(axis, part) for part in (FIRST, TAIL, _ALL))
    ignored = first.low.astype(float) - tail.high >= _NO_WEIGHT
    if not in_head(ignored):
        raise UnsafeError(
            "may give weight to the padding, which is not masked far enough below the scores"
        )
    defined = (first.low > -np.inf) & (whole.high < np.inf)
    high = np.stack([np.ones_like(ignored)] * 2 + [~ignored], axis)
    return bounds.either(np.expand_dims(defined, axis), Bounds.of(0, high), bounds.ANY)


def softmax(op: Step, axes: Sequence[int], logarithm: bool) -> Padded:
    (x,) = op.operands(0)
    padded = [x.axes.index(axis) for axis in map(x.axis, axes) if axis in x.axes]
    if len(padded) > 1:
        raise UnsafeError(WORKS_ALONG)
    known = bounds.either(np.isfinite(x.bounds.size), Bounds.of(0, 1), bounds.ANY)
    known = weights_along(x.bounds, padded[0]) if padded else known
    if logarithm:
        known = bounds.tame(known, result=Bounds.of(-np.inf, 0))
    return Padded.like(op.shapes()[0], x.folds, known)


def contract(op: Step, operands: Sequence[tuple[Padded, Labels]], labels: Labels) -> Padded:
    """Multiplies the operands, and sums over the labels that the result lacks."""
    folds, (terms, *others) = aligned(operands)
    for other in others:
        terms = bounds.multiply(terms, other)
    for axis, label in reversed(list(enumerate(folds))):
        terms = terms if label in labels else _summed(terms, axis)
    counts = {
        label: size
        for value, own in operands
        for label, size in zip(own, value.shape, strict=True)
        if size != 1
    }
    for label in counts.keys() - folds.keys() - set(labels):
        terms = _times(terms, counts[label])
    kept = [fold.on(labels.index(label)) for label, fold in folds.items() if label in labels]
    return Padded.like(op.shapes()[0], kept, terms)


def less_zero_point(op: Step, position: int, zero_at: int) -> Padded:
    """Takes an operand of an integer product. Its scale is not known, but 0 stays 0."""
    (x,), zero = op.operands(position), op.inputs[zero_at] if op.has(zero_at) else None
    if zero and zero.folds:
        raise UnfollowedError
    shifted = bounds.subtract(x.bounds, zero.bounds if zero else ZERO)
    return replace(x, bounds=bounds.keeps_zero(shifted))


def normalized(x: Padded, axes: Sequence[int], epsilon: float) -> Bounds:
    """Bounds values of mean square 1. Without an epsilon, a row of zeros gives NaN."""
    sizes = [x.shape[axis] for axis in axes]
    count = math.prod(size if isinstance(size, int) else LARGE for size in sizes)
    limit = min(1.01 * math.sqrt(count), LARGE) if epsilon > 0 else np.nan
    return bounds.tame(x.bounds, result=Bounds.of(-limit, limit))
