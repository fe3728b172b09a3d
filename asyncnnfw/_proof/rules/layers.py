"""Operators that take a batch on one given axis, and work across all the others."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from asyncnnfw._proof import sizes
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules.combining import combine
from asyncnnfw._proof.rules.moving import spells_rows
from asyncnnfw._proof.sizes import Size
from asyncnnfw._proof.values import Finding, Value

_STATIC_SCALES = "quantize the model statically, or use its float version"


def each_row(op: Operation, x: Value, *rest: Size) -> Value:
    op.along(x, range(1, x.rank), "works across")
    return Value((x.shape[0], *rest), x.rows if x.rows and x.rows.axis == 0 else None)


def of_unknown_sizes(op: Operation) -> Value:
    """Follows an operator that keeps the first axis, and changes the others in some way."""
    return each_row(op, op.data(0), *sizes.unknowns(op.data(0).rank - 1))


def batched(op: Operation, batch_axes: Mapping[int, int], may_share: Container[int] = ()) -> Value:
    """Returns the batch alone, as a vector, from operands that each have it on the given axis.

    Those in `may_share` can have a size of 1 there, to serve all rows.
    """
    operands = []
    for position, axis in batch_axes.items():
        if op.has(position):
            value = op.data(position)
            is_one = value.shape[axis : axis + 1] in ((1,), ())
            if not (position in may_share and is_one and not value.rows):
                labels = ["batch" if i == axis else (position, i) for i in range(value.rank)]
                operands.append((value, labels))
    return combine(op, operands, ["batch"], broadcasts=False)


def around(batch: Value, before: Sequence[Size], after: Sequence[Size]) -> Value:
    return Value((*before, *batch.shape, *after), batch.rows and batch.rows.on(len(before)))


def resize(
    op: Operation, axes: Sequence[int], given: Sequence[Any], sizes_at: int | None, blends: object
) -> Value:
    """`given` has a scale for each of the axes, or their sizes from the operand `sizes_at`."""
    x = op.data(0)
    shape = list(x.shape)
    for i, (axis, number) in enumerate(zip(map(x.axis, axes), given, strict=True)):
        if x.rows and x.rows.axis == axis:
            if not (spells_rows(op, x.rows, number, sizes_at, i) if sizes_at else number == 1):
                op.mixes("interpolates across the rows")
            # A neighbour that is weighted by zero still spreads NaN.
            if blends and (axis != 0 or x.rank < 4):
                op.doubts("may blend neighbouring rows")
        elif sizes_at:
            shape[axis] = number
        elif isinstance(number, float) and number.is_integer():
            shape[axis] = sizes.product(shape[axis], int(number))
        else:
            shape[axis] = sizes.derived("resize", shape[axis], number)
    return Value(tuple(shape), x.rows)


def grid_sample(op: Operation) -> Value:
    batch = batched(op, {0: 0, 1: 0})
    return around(batch, (), (op.data(0).shape[1], *op.data(1).shape[1:-1]))


def window(
    size: Size, kernel: Any, stride: int, dilation: int, padding: int | None, ceil: object = False
) -> Size:
    """Counts the windows. `padding` is the total, or None for as much as keeps the size."""
    if not isinstance(kernel, int):
        return sizes.derived("window", size, kernel, stride, dilation, padding)
    reach = (kernel - 1) * dilation + 1
    if stride == 1 and padding in (None, reach - 1):
        return size
    # Engines disagree on whether a last window that starts beyond the input counts.
    if not isinstance(size, int) or (ceil and (padding or stride > reach)):
        return sizes.derived("window", size, reach, stride, padding, ceil)
    if padding is None:
        return -(-size // stride)
    return max(size + padding - reach + (stride - 1) * bool(ceil), -stride) // stride + 1


def with_indices(op: Operation, pooled: Value) -> list[Value]:
    doubt = Finding(f"{op.node} gives indices that count from the start of the batch")
    return [pooled, Value(pooled.shape, pooled.rows, doubt=doubt)]


def quantizes_dynamically(op: Operation) -> None:
    if op.data(0).rows:
        op.mixes("quantizes dynamically, with one scale for all the rows", _STATIC_SCALES)


def refuses(how: str) -> Callable[[Operation], Value]:

    def rule(op: Operation) -> Value:
        if any(value.rows for value in op.all_data()):
            op.mixes(how, in_shape=True)
        raise UnfollowedError

    return rule


sized_by_values = refuses("gives a shape that depends on the values of all the rows")
