"""Operators that move elements about, pick some, or make tensors of a given shape."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from asyncnnfw._proof import sizes
from asyncnnfw._proof.operation import UnfollowedError
from asyncnnfw._proof.padding import bounds
from asyncnnfw._proof.padding.bounds import FIRST, HEAD, LARGE, POSITIONS, Bounds
from asyncnnfw._proof.padding.elementwise import broadcast
from asyncnnfw._proof.padding.follow import USES_LENGTH, Step
from asyncnnfw._proof.padding.values import LENGTH, Padded, Places, UnsafeError
from asyncnnfw._proof.rules import moving, slicing
from asyncnnfw._proof.sizes import Size
from asyncnnfw._proof.values import Rows, Value

_FEW = 64  # A slice that ends here or sooner reads fixed places. A longer one limits the length.
_ANY_PLACE = "reads from the end of the padded axis, or at a place that is not fixed"


def _carrying(op: Step, x: Padded, result: Padded) -> Padded:
    """Gives the result what is known of the elements of `x`, which are all that it holds."""
    result.is_bool = x.is_bool
    columns = x.places is not Places.COORDINATES or x.shape[-1:] == result.shape[-1:]
    if x.places and columns and len(result.folds) == len(x.folds):
        result.places = x.places
        op.indices_followed.append(x)
    return result


def copies(op: Step) -> list[Padded]:
    """Follows an operator whose results hold only elements of its first operand."""
    (x,) = op.operands(0)
    results = op.apart(x.bounds if x.folds else x.overall)
    return [replace(result, is_bool=x.is_bool) for result in results]


def transpose(op: Step) -> Padded:
    (x,), (result,) = op.operands(0), copies(op)
    return result if x.places is Places.COORDINATES else _carrying(op, x, result)


def reshape(op: Step) -> Padded:
    (x,), result = op.operands(0), op.shapes()[0]
    axes = [axis for axis, size in enumerate(result.shape) if sizes.uses_rows(size)]
    folds = [
        moving.refold(Value(x.shape, fold), result.shape, axis, sizes.per_row(result.shape[axis]))
        for fold, axis in zip(x.folds, axes, strict=False)
    ]
    if len(axes) != len(x.folds) or not all(folds):
        raise UnsafeError("does not keep the padded axis whole")
    return _carrying(op, x, Padded.like(result, list(filter(None, folds)), x.bounds))


def filled(shape: Sequence[Size], value: Bounds) -> Padded:
    folds = [Rows(axis) for axis, size in enumerate(shape) if size == LENGTH]
    return Padded.like(Value(tuple(shape)), folds, value)


def fill(op: Step) -> Padded:
    result, constant = op.shapes()[0], op.attribute("value")
    value = (
        Padded.of_plain(Value.of_constant(constant)) if constant else Padded.of_plain(Value.of(0))
    )
    return replace(
        filled(result.shape, value.bounds), numbers=result.numbers, is_bool=value.is_bool
    )


def expand(op: Step) -> Padded:
    (x,), result = op.operands(0), op.shapes()[0]
    folds, (own, _) = broadcast(result, [x, filled(op.sizes(1), bounds.ZERO)])
    return _carrying(op, x, Padded.like(result, folds, own))


def shape_of(op: Step) -> Padded:
    return Padded.like(op.shapes()[0], (), Bounds.of(0, LARGE))


def count_up(op: Step) -> Padded:
    result, (start, end, step) = op.shapes()[0], (op.sizes(i)[0] for i in range(3))
    if not any(map(sizes.uses_rows, (start, end, step))):
        counted = Padded.like(result, (), bounds.union(*(v.bounds for v in op.operands(0, 1))))
        return replace(counted, places=Places.WHOLE if (start, step) == (0, 1) else None)
    if (start, end, step) != (0, LENGTH, 1):
        raise UnsafeError(USES_LENGTH)
    return replace(Padded.like(result, [Rows(0)], POSITIONS), places=Places.OWN)


def concatenate(op: Step) -> Padded:
    values = op.operands()
    (result,) = op.apart(bounds.union(*(value.bounds for value in values)))
    result.is_bool = values[0].is_bool
    columns = int(op.attribute("axis")) in (-1, result.rank - 1) and values[-1].shape[-1] == 1
    if columns and values[-1].places is Places.OWN and len(result.folds) == 1:
        result.places = Places.COORDINATES
    return result


def cut(op: Step, cuts: Iterable[slicing.Cut]) -> Padded:
    (x,) = op.operands(0)
    for axis, *ends in cuts:
        x = _cut(op, x, x.axis(axis), *ends)
    return x


def _cut(op: Step, x: Padded, axis: int, start: Size, end: Size, step: Size) -> Padded:
    size = x.shape[axis]
    if (start, step) == (0, 1) and (end == size or (type(end) is int and end >= slicing.WHOLE)):
        return _carrying(op, x, replace(x))
    if axis in x.axes:
        if not (type(start) is type(end) is type(step) is int and 0 <= start < end and step > 0):
            raise UnsafeError(_ANY_PLACE)
        if end <= _FEW:
            x = _fixed_places(op, x, axis, end)
        elif (start, step, size) == (0, 1, LENGTH):
            op.needs_length(most=end)
            return x
        else:
            raise UnfollowedError
    elif (start, end, step) == (0, LENGTH, 1) and isinstance(size, int):
        return _start_of_table(op, x, axis, size)
    elif any(map(sizes.uses_rows, (start, end, step))):
        raise UnsafeError(USES_LENGTH)
    result = slicing.cut(op, x, axis, start, end, step)
    return replace(Padded.like(result, x.folds, x.bounds), is_bool=x.is_bool)


def _fixed_places(op: Step, x: Padded, axis: int, count: int) -> Padded:
    op.needs_length(least=count)
    return x.without(axis, count, x.bounds.part(x.part_axis(axis), HEAD if count > 1 else FIRST))


def _start_of_table(op: Step, x: Padded, axis: int, size: int) -> Padded:
    op.needs_length(most=size)
    folds, known = [*x.folds, Rows(axis)], x.bounds.map(lambda end: end[..., None])
    array = x.constant and x.constant.read()
    if array is not None:
        known = Bounds.of_array(array, [fold.axis for fold in folds])
    elif x.folds and x.overall == bounds.ORDINARY:
        known = bounds.ANY  # It may be a mask that is stored in another file.
    result = Padded.like(Value(x.with_size(axis, LENGTH), constant=x.constant), folds, known)
    return replace(result, is_bool=x.is_bool or (array is not None and array.dtype == bool))


def gather(op: Step, axis: int, batch_axes: int = 0) -> Padded:
    data, indices = op.operands(0, 1)
    if (axis := data.axis(axis)) not in data.axes:
        return copies(op)[0]
    places: list[Any] = [] if indices.numbers is None else list(indices.numbers.flat)
    if places and all(type(place) is int and place >= 0 for place in places):
        op.inputs[0] = _fixed_places(op, data, axis, max(places) + 1)
        return copies(op)[0]
    own = indices.places is Places.OWN and data.shape[axis] == LENGTH
    flat = indices.places is Places.FLAT and data.folds[0].inner == 1
    if batch_axes or not (own or flat):
        raise UnsafeError(_ANY_PLACE)
    return _at_own_places(op, data, indices, axis)


def gather_elements(op: Step) -> Padded:
    data, indices = op.operands()
    if (axis := data.axis(int(op.attribute("axis", 0)))) in data.axes:
        raise UnsafeError(_ANY_PLACE)
    table = replace(data, shape=data.with_size(axis, 1))
    folds, (known, _) = broadcast(indices, [table, indices])
    return replace(Padded.like(Value(indices.shape), folds, known), is_bool=data.is_bool)


def gather_nd(op: Step) -> Padded:
    (data, indices), batch_axes = op.operands(), int(op.attribute("batch_dims", 0))
    count: Any = indices.shape[-1]
    if not any(batch_axes <= axis < batch_axes + count for axis in data.axes):
        return copies(op)[0]
    if batch_axes or indices.places is not Places.COORDINATES or data.folds != (Rows(count - 1),):
        raise UnsafeError(_ANY_PLACE)
    return _at_own_places(op, data, indices, 0)


def _at_own_places(op: Step, data: Padded, indices: Padded, first_axis: int) -> Padded:
    """The axes of the indices come in the result from `first_axis` on."""
    (_,), (fold,) = data.folds, indices.folds
    op.indices_followed.append(indices)
    result = Padded.like(op.shapes()[0], [fold.on(first_axis + fold.axis)], data.bounds)
    return replace(result, is_bool=data.is_bool)
