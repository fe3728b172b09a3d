"""Operators that read or write at places which another tensor gives."""

from typing import Any

import numpy as np

from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules.combining import combine
from asyncnnfw._proof.sizes import ROWS, Size
from asyncnnfw._proof.values import Index, Rows, Value, is_small


def _picks_own_row(op: Operation, data: Value, indices: Value, column: bool = False) -> None:
    """Requires the indices into the rows' axis to stay within their own row."""
    assert data.rows
    index, inner = indices.index, data.rows.inner
    if (
        not index
        or index.stride != inner
        or data.rows.outer != 1
        or index.first_column > column
        or _may_overrun(index, inner)
    ):
        op.mixes("picks among the rows")
        return
    if index.limit is None:
        op.doubts("has indices that may reach into another row")
    op.indices_followed.append(indices)


def _may_overrun(index: Index, length: Size) -> bool:
    if isinstance(index.limit, int) and isinstance(length, int):
        return index.limit > length
    # Offsets that all rows share overrun the last row if they overrun any, which is an error.
    return index.from_values and index.limit not in (1, length)


def gather(op: Operation, data: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    axis, batch_axes = data.axis(axis), batch_axes + indices.rank * (batch_axes < 0)
    table = data
    if data.rows and data.rows.axis == axis:
        _picks_own_row(op, data, indices)
        table = Value(data.shape)
    own = [*range(batch_axes), *range(-indices.rank + batch_axes, 0)]
    labels = [*range(axis), *own[batch_axes:], *range(axis + 1, data.rank)]
    operands = [(table, range(data.rank)), (indices, own)]
    result = combine(op, operands, labels, broadcasts=False)
    places, shape = indices.numbers, result.shape
    if data.numbers is None or places is None or batch_axes or not is_small(shape):
        return result
    if all(isinstance(place, int) for place in places.flat):
        known: Any = shape
        result.numbers = data.numbers.take(np.atleast_1d(places).astype(int), axis).reshape(known)
    return result


def gather_elements(op: Operation, data: Value, indices: Value, axis: int) -> Value:
    axis, labels = data.axis(axis), range(indices.rank)
    if data.rows and data.rows.axis == axis:
        _picks_own_row(op, data, indices)
        data = Value(data.shape)
    own = ["indexed" if label == axis else label for label in labels]
    result = combine(op, [(data, own), (indices, labels)], labels, broadcasts=False)
    if not (rows := result.rows):
        return Value(indices.shape)
    return Value(indices.with_size(rows.axis, result.shape[rows.axis]), rows)


def _coordinates(op: Operation, data: Value, indices: Value, batch_axes: int) -> tuple[Value, Any]:
    """Returns the data as a table, and how many coordinates the indices' last axis holds."""
    count = indices.shape[-1]
    if not isinstance(count, int):
        op.along(indices, [-1], "takes coordinates from across")
        raise UnfollowedError
    if not data.rows or not batch_axes <= data.rows.axis < batch_axes + count:
        return data, count
    in_first_column = count == 1 or bool(indices.index and indices.index.first_column)
    if data.rows.axis == batch_axes and in_first_column:
        _picks_own_row(op, data, indices, column=True)
    else:
        op.mixes("picks among the rows")
    return Value(data.shape), count


def gather_nd(op: Operation, data: Value, indices: Value, batch_axes: int = 0) -> Value:
    table, count = _coordinates(op, data, indices, batch_axes)
    own = [*range(batch_axes), *range(batch_axes - indices.rank, 0)]
    labels = [*own[:-1], *range(batch_axes + count, data.rank)]
    return combine(op, [(table, range(data.rank)), (indices, own)], labels, broadcasts=False)


def scatter_nd(op: Operation, data: Value, indices: Value, updates: Value) -> Value:
    leads_with_one = indices.rank > 1 and indices.shape[0] == 1 and not indices.rows
    if op.fixed_rows == 1 and data.rows and data.rows[:3] == (0, 1, 1) and leads_with_one:
        # This is how x[:, i] = y is exported. With one row, every first coordinate is 0.
        op.lift(1, "number", 0, indices.rank)
        indices = Value(indices.with_size(0, ROWS), Rows(0), index=Index(1, 1, first_column=True))
    table, count = _coordinates(op, data, indices, 0)
    own = range(-indices.rank, 0)
    labels = [*own[:-1], *range(count, data.rank)]
    operands = [(table, range(data.rank)), (indices, own), (updates, labels)]
    written = combine(op, operands, labels, broadcasts=False)
    if table is data and written.rows and written.rows.axis < indices.rank - 1:
        op.mixes("lets one row write to another's place")
    if table is data and written.rows:
        axis = written.rows.axis - (indices.rank - 1) + count
        rows = written.rows.on(axis)._replace(uniform=False)
        return Value(data.with_size(axis, rows.size), rows)
    return Value(data.shape, data.rows and data.rows._replace(uniform=False))


def scatter_elements(op: Operation, axis: int) -> Value:
    data, indices, updates = op.all_data(0, 1, 2)
    for value in data, indices, updates:
        op.along(value, [axis], "writes across")
    labels = range(data.rank)
    operands = [(value, labels) for value in (data, indices, updates)]
    rows = combine(op, operands, labels, broadcasts=False).rows
    return Value(data.with_size(rows.axis, rows.size) if rows else data.shape, rows)


def reverse_sequence(op: Operation, time_axis: int, batch_axis: int) -> Value:
    """The second operand has a length for each place on `batch_axis`."""
    x = op.data(0)
    op.along(x, [time_axis], "reverses")
    labels = range(x.rank)
    return combine(op, [(x, labels), (op.data(1), [x.axis(batch_axis)])], labels, broadcasts=False)


def one_hot(op: Operation, indices: Value, axis: int) -> Value:
    (depth,) = op.sizes(1)
    labels: list[Any] = list(range(indices.rank))
    labels.insert(range(indices.rank + 1)[axis], "depth")
    new: dict[Any, Any] = {"depth": int(depth) if isinstance(depth, float) else depth}
    return combine(op, [(indices, range(indices.rank))], labels, new=new)
