from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncnnfw._proof import sizes
from asyncnnfw._proof.operation import Operation
from asyncnnfw._proof.rules.moving import moved, spells_rows, squeeze, unsqueeze
from asyncnnfw._proof.sizes import ROWS, Size, product, quotient
from asyncnnfw._proof.values import Value

WHOLE = 10**9 - 1  # A slice that ends here, or later, goes to the end. tf2onnx writes 10**9.
Cut = tuple[int, Size, Size, Size]
"""The axis, start, end and step of a slice."""


def cut(op: Operation, x: Value, axis: int, start: Size, end: Size, step: Size = 1) -> Value:
    """Slices along one axis. Bounds may count from the end, or lie beyond it."""
    axis = x.axis(axis)
    size, rows = x.shape[axis], x.rows
    to_end = end == size or (isinstance(end, int) and end >= WHOLE)
    if start == 0 and step == 1 and to_end:
        return moved(op, x, x.shape, rows)
    length: Size = sizes.derived("slice", size, start, end, step)
    places = None
    if rows and rows.axis == axis:
        batch = product(ROWS, rows.inner)
        first = quotient(start, batch) if start else 0
        last = quotient(size if to_end else end, batch)
        outer: Any = rows.outer
        if (
            step == 1
            and type(first) is type(last) is type(outer) is int
            and 0 <= first < last <= outer
        ):
            rows = rows._replace(outer=last - first)
            length = rows.size
        else:
            op.mixes("picks among the rows")
    elif (
        isinstance(size, int)
        and isinstance(start, int)
        and isinstance(end, int)
        and isinstance(step, int)
    ):
        places = range(size)[max(start, -size) : end : step]
        length = len(places)
    shape = x.with_size(axis, length)
    return moved(op, x, shape, rows, lambda array: array.take(np.array(places, int), axis))


def split(op: Operation, x: Value, axis: int, lengths: Sequence[Size] | None) -> list[Value]:
    """Makes a part for each output, all equal unless `lengths` are given. One may be -1."""
    size, count = x.shape[axis], len(op.node.outputs)
    if lengths is None:
        each = quotient(size, count)
        if each is None and isinstance(size, int):
            each = -(-size // count)
        lengths = [sizes.derived("part", size, count) if each is None else each] * count
    if -1 in lengths:
        others = sizes.total(*(length for length in lengths if length != -1))
        rest = sizes.total(size, product(-1, others))
        lengths = [rest if length == -1 else length for length in lengths]
    parts, start = [], sizes.total()
    for length in lengths:
        end = sizes.total(start, length)
        parts.append(part := cut(op, x, axis, start, end))
        if not isinstance(size, int) and isinstance(length, int):
            part.shape = part.with_size(x.axis(axis), length)
        start = end
    return parts


def pad(op: Operation, x: Value, amounts: Sequence[tuple[Size, Size]]) -> Value:
    """`amounts` has what is added before and after each axis."""
    padded = [axis for axis, amount in enumerate(amounts) if tuple(amount) != (0, 0)]
    op.along(x, padded, "pads")
    shape = [sizes.total(size, *amount) for size, amount in zip(x.shape, amounts, strict=True)]
    return Value(tuple(shape), x.rows)


def slice_end(op: Operation, x: Value, axis: int, end: Size, position: int = 0) -> Size:
    """Reads a slice's end from that position of operand 2, which may spell out the rows."""
    if x.rows and x.rows.axis == axis and spells_rows(op, x.rows, end, 2, position):
        return x.rows.size
    return end


def strided_slice(op: Operation, masks: Sequence[int]) -> Value:
    """The masks mark starts and ends to ignore, an ellipsis, new axes, and axes to drop."""
    x, entries = op.data(0), list(zip(op.sizes(1), op.sizes(2), op.sizes(3), strict=True))
    axis = 0
    for i, (start, end, step) in enumerate(entries):
        from_start, to_end, ellipsis, new, drop = (mask >> i & 1 for mask in masks)
        if ellipsis:
            later = [k for k in range(i + 1, len(entries)) if not masks[3] >> k & 1]
            axis = x.rank - len(later)
        elif new:
            x, axis = unsqueeze(op, x, [axis]), axis + 1
        elif drop:
            start = 0 if from_start else start
            end = WHOLE if start == -1 else sizes.total(start, 1)
            op.along(x, [axis], "picks among")
            if sizes.uses_rows(start):
                op.mixes("depends on the number of rows")
            x = squeeze(op, cut(op, x, axis, start, end), [axis])
        else:
            start = (0 if step > 0 else -1) if from_start else start
            end = WHOLE * (1 if step > 0 else -1) if to_end else slice_end(op, x, axis, end)
            x, axis = cut(op, x, axis, start, end, step), axis + 1
    return x
