"""Operators that move elements about, or make tensors of a given shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncnnfw._proof import sizes
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules.combining import BY_PLACE, combine
from asyncnnfw._proof.sizes import ROWS, Size, per_row, product, quotient, uses_rows
from asyncnnfw._proof.values import Index, Rows, Value, is_small, objects
from asyncnnfw._tensors.dtypes import Array


def moved(
    op: Operation,
    x: Value,
    shape: Sequence[Any],
    rows: Rows | None,
    move: Callable[[Array], Array] | None = None,
) -> Value:
    """Moves the elements of `x`. `move` does that to an array, and the default is to reshape."""
    result = Value(tuple(shape), rows)
    if x.numbers is not None and is_small(shape):
        result.numbers = move(x.numbers) if move else x.numbers.reshape(shape)
    same_columns = move is None and x.shape[-1:] == result.shape[-1:]
    if x.index and (same_columns or not x.index.first_column):
        result.index = x.index
        op.indices_followed.append(x)
    return result


def identity(op: Operation) -> Value:
    x = op.data(0)
    result = moved(op, x, x.shape, x.rows)
    result.constant = x.constant
    return result


def shape_of(op: Operation, start: int = 0, end: int | None = None) -> Value:
    return Value.of(objects(op.use(0, "shape").shape[start:end]))


def transpose(op: Operation, x: Value, order: Sequence[int] | None) -> Value:
    axes = [x.axis(axis) for axis in order or range(x.rank)[::-1]]
    if sorted(axes) != list(range(x.rank)):
        raise UnfollowedError
    rows = x.rows and x.rows.on(axes.index(x.rows.axis))
    return moved(op, x, [x.shape[axis] for axis in axes], rows, lambda a: a.transpose(axes))


def unsqueeze(op: Operation, x: Value, axes: Sequence[int]) -> Value:
    rank = x.rank + len(axes)
    added = {range(rank)[axis] for axis in axes}
    kept = [axis for axis in range(rank) if axis not in added]
    size_at = dict(zip(kept, x.shape, strict=True))
    rows = x.rows and x.rows.on(kept[x.rows.axis])
    return moved(op, x, [size_at.get(axis, 1) for axis in range(rank)], rows)


def squeeze(op: Operation, x: Value, axes: Sequence[int] | None) -> Value:
    if not axes:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        if any(
            not isinstance(n, int) and (n != ROWS or op.fixed_rows in (None, 1)) for n in x.shape
        ):
            op.doubts("drops an axis or not according to its size")
    op.along(x, axes, "drops the axis of")
    gone = {x.axis(axis) for axis in axes}
    if any(isinstance(x.shape[axis], int) and x.shape[axis] != 1 for axis in gone):
        raise UnfollowedError  # OpenVINO keeps such an axis.
    kept = [axis for axis in range(x.rank) if axis not in gone]
    rows = x.rows.on(kept.index(x.rows.axis)) if x.rows and x.rows.axis in kept else None
    return moved(op, x, [x.shape[axis] for axis in kept], rows)


def reshape(op: Operation, x: Value, target: Sequence[Size], operand: int | None = None) -> Value:
    """`target` may have one -1. `operand` is the node's input that it came from, if it is one."""
    shape, count = list(target), product(*x.shape)
    free = shape.index(-1) if -1 in shape else None
    may_spell = x.rows and op.fixed_rows and not any(map(uses_rows, shape))
    if may_spell and (spelled := _find_spelled_rows(op, x, shape, free, operand)):
        return spelled
    if free is not None:
        others = product(*shape[:free], *shape[free + 1 :])
        size = quotient(count, others)
        if size is None and x.rows and not uses_rows(others):
            if isinstance(per_row(count), int) and isinstance(others, int):
                op.misaligns("joins parts of several rows")
            op.doubts("has a size that may not divide a row evenly")
            size = product(ROWS, sizes.unknown())
        shape[free] = sizes.unknown() if size is None else size
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise UnfollowedError
    rows = None
    if x.rows:
        axis = next((axis for axis, size in enumerate(shape) if uses_rows(size)), None)
        if axis is None and any(map(sizes.is_signed, shape)):
            raise UnfollowedError
        rows = None if axis is None else refold(x, shape, axis, per_row(shape[axis]))
        if not rows:
            op.misaligns("has a fixed number of rows" if axis is None else "scrambles the rows")
    return moved(op, x, shape, rows)


def refold(x: Value, shape: Sequence[Size], axis: int, each: Size | None) -> Rows | None:
    """Finds the rows after a reshape, if they stay whole on an axis that has `each` for a row."""
    assert x.rows
    if each is None:
        return None
    before = product(*x.shape[: x.rows.axis], x.rows.outer)
    if (outer := quotient(before, product(*shape[:axis]))) and (inner := quotient(each, outer)):
        return Rows(axis, outer, inner)
    # The engine checks that the counts of elements agree, so either side of the rows decides.
    after = product(x.rows.inner, *x.shape[x.rows.axis + 1 :])
    if (inner := quotient(after, product(*shape[axis + 1 :]))) and (outer := quotient(each, inner)):
        return Rows(axis, outer, inner)
    return None


def _find_spelled_rows(
    op: Operation, x: Value, target: Sequence[Size], free: int | None, operand: int | None
) -> Value | None:
    """Follows a reshape whose constant shape has a model's fixed number of rows in it."""
    shape, fixed, each = list(target), op.fixed_rows, per_row(product(*x.shape))
    if not (fixed and each):
        return None
    if free is not None:
        size = quotient(product(each, fixed), product(*shape[:free], *shape[free + 1 :]))
        if size is None:
            return None
        shape[free] = size
    folds = (refold(x, shape, axis, quotient(size, fixed)) for axis, size in enumerate(shape))
    # One row fits on several axes. Exporters mean the one that it has to itself, or else leads.
    rows = min(
        filter(None, folds),
        key=lambda rows: (rows.size != ROWS, rows.outer != 1 or rows.axis == len(shape) - 1),
        default=None,
    )
    if not rows or (operand is None and fixed == 1 and rows.axis != free):
        return None
    if operand is not None and rows.axis != free:
        if all(isinstance(size, int) for size in shape):
            values: Any = [-1 if axis == rows.axis else size for axis, size in enumerate(shape)]
            op.lift(operand, "replace", rows.axis, len(shape), values)
        else:
            op.lift(operand, "multiply", rows.axis, len(shape))
    shape[rows.axis] = rows.size
    return moved(op, x, shape, rows)


def spells_rows(op: Operation, rows: Rows, size: Size, operand: int, position: int) -> bool:
    """Whether `size`, an entry of an operand, is the size of the rows' axis."""
    if size == rows.size:
        return True
    if op.fixed_rows and size == product(rows.outer, op.fixed_rows, rows.inner):
        length: Any = op.parameter(operand).shape[0]
        op.lift(operand, "multiply", position, length)
        return True
    return False


def expand(op: Operation, x: Value, target: Sequence[Size], operand: int = 1) -> Value:
    rank = max(x.rank, len(target))
    own, wanted = (1,) * (rank - x.rank) + x.shape, [1] * (rank - len(target)) + list(target)
    shape = [sizes.common(a, b) for a, b in zip(own, wanted, strict=True)]
    if x.rows:
        rows: Rows | None = x.rows.on(axis := x.rows.axis + rank - x.rank)
        size, position = wanted[axis], axis - rank + len(target)
        if size != 1 and not spells_rows(op, x.rows, size, operand, position):
            op.misaligns("has a fixed number of rows")
    else:
        rows = Rows.repeated(shape)
        if rows and own[rows.axis] != 1:
            op.misaligns(BY_PLACE)
    known: Any = shape
    result = moved(op, x, shape, rows, lambda array: np.broadcast_to(array, known))
    if x.index and x.index.first_column and own[-1] == shape[-1]:
        result.index = x.index
        op.indices_followed.append(x)
    return result


def tile(op: Operation, x: Value, repeats: Sequence[Size]) -> Value:
    shape, rows = [product(*pair) for pair in zip(x.shape, repeats, strict=True)], x.rows
    if rows:
        rows = rows._replace(outer=product(rows.outer, repeats[rows.axis]))
        if uses_rows(rows.outer):
            op.misaligns("pairs one row with another")
    elif rows := Rows.repeated(repeats):
        uniform = x.shape[rows.axis] == 1
        rows = Rows(rows.axis, 1, product(rows.inner, x.shape[rows.axis]), uniform)
    known: Any = repeats
    return moved(op, x, shape, rows, lambda array: np.tile(array, known))


def fill(shape: Sequence[Any], number: object = None) -> Value:
    if number is not None and is_small(shape):
        return Value.of(np.full(shape, number, object))
    return Value(tuple(shape), Rows.repeated(shape))


def count_up(op: Operation) -> Value:
    (start,), (end,), (step,) = op.sizes(0), op.sizes(1), op.sizes(2)
    if all(isinstance(number, int) for number in (start, end, step)):
        values = range(start, end, step)
        result = Value.of(objects(values)) if is_small([len(values)]) else Value((len(values),))
    elif start == 0 and step == 1 and not isinstance(end, float):
        result = Value((end,))
    elif start == 0 and not isinstance(step, float) and step == per_row(end):
        return Value((ROWS,), Rows(0), index=Index(step, 1))
    else:
        return Value((sizes.derived("range", start, end, step),))
    if result.shape == (ROWS,):
        return Value((ROWS,), Rows(0), index=Index(1, 1))
    if start == 0 and step == 1:
        result.index = Index(0, end)
    return result


def concatenate(op: Operation, values: Sequence[Value], axis: int) -> Value:
    first = values[0]
    axis, labels = first.axis(axis), range(first.rank)
    length = sizes.total(*(value.shape[axis] for value in values))
    if any(value.rows and value.rows.axis == axis for value in values):
        return _stack_batches(op, values, axis, length)
    operands = [(value, labels) for value in values]
    result = combine(op, operands, labels, new={axis: length}, broadcasts=False)
    if result.rows and not all(value.rows and value.rows.uniform for value in values):
        result.rows = result.rows._replace(uniform=False)
    if not result.rows and is_small(result.shape) and any(v.numbers is not None for v in values):
        parts: list[Any] = [value.numbers_or_symbols() for value in values]
        result.numbers = np.concatenate(parts, axis)
    leads = first.index == Index(1, 1) and axis == first.rank - 1 and first.shape[axis] == 1
    if leads and not any(value.indexes_rows for value in values[1:]):
        result.index = Index(1, 1, first_column=True)
        op.indices_followed.append(first)
    return result


def _stack_batches(op: Operation, values: Sequence[Value], axis: int, length: Size) -> Value:
    """Follows whole batches laid end to end, as when two inputs go through one network."""
    shape = values[0].with_size(axis, length)
    each = [value.rows for value in values if value.rows and value.rows.axis == axis]
    if len(each) < len(values) or len({rows.inner for rows in each}) > 1:
        op.mixes("joins tensors along the rows")
        return Value(shape)
    return Value(shape, Rows(axis, sizes.total(*(rows.outer for rows in each)), each[0].inner))
