"""Operators that line up their operands' axes: elementwise ones, reductions and contractions."""

import string
from collections.abc import Callable, Container, Hashable, Mapping, Sequence

from asyncnnfw._proof import sizes
from asyncnnfw._proof.operation import Operation
from asyncnnfw._proof.sizes import Product, Size
from asyncnnfw._proof.values import Index, Rows, Value, objects

Labels = Sequence[Hashable]
BY_PLACE = "treats a row differently according to its place in the batch"


def combine(
    op: Operation,
    operands: Sequence[tuple[Value, Labels]],
    result: Labels,
    *,
    new: Mapping[Hashable, Size] = {},
    rows_on: Container[Hashable] | None = None,
    broadcasts: bool = True,
) -> Value:
    """Lines up axes that have the same label, as einsum does.

    The rows must be on one label in all operands: one of `rows_on`, or by default any that the
    result has. `new` gives the sizes of labels that the operands do not settle.
    """
    size_of: dict[Hashable, Size] = {}
    rows, row_label = None, None
    for value, labels in operands:
        for label, size in zip(labels, value.shape, strict=True):
            before = size_of.get(label, 1)
            size_of[label] = sizes.common(before, size)
            if label not in new and isinstance(met := size_of[label], int) and met > 1:
                op.around.wanted_sizes.update(
                    {s: met for s in (before, size) if s != met and s != 1}
                )
        if not value.rows:
            continue
        label = labels[value.rows.axis]
        if label not in (result if rows_on is None else rows_on) or labels.count(label) > 1:
            op.mixes("works across the rows")
        elif rows and (label != row_label or not rows.folded_like(value.rows)):
            op.misaligns("pairs one row with another")
        if not rows or (rows.uniform and not value.rows.uniform):
            rows, row_label = value.rows, label
    for value, labels in operands if rows else ():
        if rows and not value.rows and row_label in labels:
            rows = _pair(op, value, labels.index(row_label), rows, broadcasts)
    size_of |= new
    rows = rows.on(result.index(row_label)) if rows and row_label in result else None
    return Value(tuple(size_of[label] for label in result), rows)


def _pair(op: Operation, value: Value, axis: int, rows: Rows, broadcasts: bool) -> Rows:
    """Lines up a tensor that has no rows with the rows of another."""
    size, fixed = value.shape[axis], op.fixed_rows
    if value.fault or (size == 1 and broadcasts):
        return rows
    if fixed and size == sizes.product(rows.outer, fixed, rows.inner):
        if fixed == 1 and rows.outer == 1 and value in op.inputs:
            for position in (i for i, operand in enumerate(op.inputs) if operand is value):
                op.lift(position, "repeat", axis, value.rank)
            return rows._replace(uniform=False)
        array = value.constant.read() if value.constant and fixed > 1 else None
        if array is not None and (array == array.take([0], axis)).all():
            return rows
        if array is None and fixed > 1:
            op.doubts("may treat a row differently according to its place in the batch")
            return rows._replace(uniform=False)
    op.misaligns(BY_PLACE)
    return rows


def broadcast(op: Operation, values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return Value(values[0].shape, values[0].rows)
    rank = max(value.rank for value in values)
    return combine(op, [(value, range(rank - value.rank, rank)) for value in values], range(rank))


def elementwise(op: Operation) -> Value:
    return broadcast(op, op.all_data())


def on_operands(*positions: int) -> Callable[[Operation], Value]:
    """Makes the rule of an elementwise operator whose other operands are parameters."""
    return lambda op: broadcast(op, op.all_data(*positions))


unary = on_operands(0)


def per_channel(op: Operation, x: Value, axis: int) -> Value:
    """Follows an elementwise operator whose parameters have an entry for each place on `axis`."""
    if x.rows and x.rows.axis == x.axis(axis):
        op.misaligns(BY_PLACE)
    return Value(x.shape, x.rows)


def across(op: Operation, x: Value, axes: Sequence[int], verb: str = "normalizes across") -> Value:
    """Follows an operator that keeps the shape, but combines elements along these axes."""
    op.along(x, axes, verb)
    return Value(x.shape, x.rows)


def across_matrix(op: Operation) -> Value:
    return across(op, op.data(0), [-2, -1], "works across")


def accumulate(op: Operation) -> Value:
    return across(op, op.data(0), op.integers(1), "accumulates across")


def reduce(op: Operation, x: Value, axes: Sequence[int], keep: object, size: Size = 1) -> Value:
    gone = {x.axis(axis) for axis in axes}
    op.along(x, axes, "reduces across")
    kept = [axis for axis in range(x.rank) if keep or axis not in gone]
    rows = x.rows.on(kept.index(x.rows.axis)) if x.rows and x.rows.axis not in gone else None
    return Value(tuple(size if axis in gone else x.shape[axis] for axis in kept), rows)


def multiply_all(op: Operation, x: Value, axes: Sequence[int], keep: object) -> Value:
    """Follows the numbers too, because graphs multiply a shape's sizes this way."""
    result = reduce(op, x, axes, keep)
    numbers = None if x.numbers is None else list(x.numbers.flat)
    if numbers and x.rank == 1 and axes and all(isinstance(n, int | Product) for n in numbers):
        result.numbers = objects([sizes.product(*numbers)], (1,) * result.rank)
    return result


def find_extreme(op: Operation, x: Value, axis: int, keep: object) -> Value:
    result = reduce(op, x, [axis], keep)
    result.index = Index(0, x.shape[axis], True)
    return result


def top(op: Operation, x: Value, axis: int, count: Size) -> list[Value]:
    op.along(x, [axis], "sorts")
    values = reduce(op, x, [axis], True, count)
    return [values, Value(values.shape, values.rows, index=Index(0, x.shape[axis], True))]


def matmul(
    op: Operation, a: Value, b: Value, flip_a: object = False, flip_b: object = False
) -> Value:
    own_a, own_b, result = matmul_labels(a, b, flip_a, flip_b)
    return combine(op, [(a, own_a), (b, own_b)], result)


def matmul_labels(
    a: Value, b: Value, flip_a: object, flip_b: object
) -> tuple[Labels, Labels, Labels]:
    """Returns the labels of each operand, and those of the result."""
    batch = max(a.rank, b.rank, 2) - 2

    def labels(value: Value, own: str, flip: object) -> list[Hashable]:
        if value.rank == 1:
            return ["k"]
        return [*range(batch - (value.rank - 2), batch), *own[:: -1 if flip else 1]]

    result = [*range(batch), *"m" * (a.rank > 1), *"n" * (b.rank > 1)]
    return labels(a, "mk", flip_a), labels(b, "kn", flip_b), result


def attention(op: Operation, causal: object) -> Value:
    """Takes a query, a key, a value and perhaps a mask, whose leading axes broadcast."""
    scores = matmul(op, op.data(0), op.data(1), False, True)
    weights = across(op, broadcast(op, [scores, *op.all_data(3)]), [-1])
    if causal:
        per_channel(op, weights, -2)
    return matmul(op, weights, op.data(2))


def einsum(op: Operation, equation: str) -> Value:
    terms, result = einsum_labels(values := op.all_data(), equation)
    return combine(op, list(zip(values, terms, strict=True)), result)


def einsum_labels(values: Sequence[Value], equation: str) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = [v.rank - len(t.replace("...", "")) for v, t in zip(values, terms, strict=True)]
    if not arrow:
        right = "..." + "".join(
            c for c in string.ascii_uppercase + string.ascii_lowercase if left.count(c) == 1
        )

    def labels(term: str, count: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(-count if dots else 0, 0), *after]

    return list(map(labels, terms, spare)), labels(right, max(spare))
