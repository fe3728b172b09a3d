"""What is known of a tensor while the padded axis is followed."""

import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from asyncnnfw._proof.operation import UnfollowedError
from asyncnnfw._proof.padding.bounds import ANY, ORDINARY, Bounds
from asyncnnfw._proof.sizes import ROWS, Product, Size
from asyncnnfw._proof.values import Rows, Value

LENGTH = ROWS
_MOST_READ = 1 << 16  # Elements. It is a premise that larger constants hold ordinary values.
_MOST_AXES = 3


class UnsafeError(Exception):
    """Says how an operator lets the padding change a result."""


class Places(enum.Enum):
    """What the integers in a tensor are known to mean. Exporters build masks by indexing so."""

    OWN = enum.auto()
    """Each is its own place on the one padded axis."""
    COORDINATES = enum.auto()
    """The last entry along the last axis is as in OWN."""
    WHOLE = enum.auto()
    """Each is a whole number that does not depend on the length."""
    STARTS = enum.auto()
    """Each is a multiple of the length. It differs from the unpadded result, as FLAT does."""
    FLAT = enum.auto()
    """Each is the sum of STARTS and OWN."""
    COUNT = enum.auto()
    """Each is from 1 to the unpadded length."""


LENGTH_BOUND = (Places.STARTS, Places.FLAT)


@dataclass(slots=True, eq=False)
class Padded(Value):
    """Unless it has a `fault`, its head is the unpadded result. `rows` is not used."""

    folds: tuple[Rows, ...] = ()
    """The padded axes in order, each with what is folded into it."""
    bounds: Bounds = ANY
    places: Places | None = None
    is_bool: bool = False
    """Whether it is known to be boolean."""

    @classmethod
    def like(cls, value: Value, folds: Sequence[Rows] = (), bounds: Bounds = ANY) -> Self:
        """`bounds` broadcasts to an axis for each of `folds`, which may be in any order."""
        if len(folds) > _MOST_AXES:
            raise UnfollowedError
        order = sorted(range(len(folds)), key=lambda i: folds[i].axis)
        if folds:
            bounds = bounds.map(lambda end: np.broadcast_to(end, [3] * len(order)).transpose(order))
        ordered = tuple(Rows(*folds[i][:3]) for i in order)
        return cls(
            value.shape, None, value.numbers, None, value.constant, folds=ordered, bounds=bounds
        )

    @classmethod
    def of_plain(cls, value: Value) -> Self:
        """Bounds a constant, or the numbers that the graph has worked out."""
        array, count = None, math.prod(n if isinstance(n, int) else 2 for n in value.shape)
        is_square = value.rank > 1 and value.shape[-1] == value.shape[-2]  # As a stored mask is.
        if value.constant and (count <= _MOST_READ or is_square):
            array = value.constant.read()
        elif value.numbers is not None and has_plain_numbers(value):
            array = np.array(value.numbers.tolist())
        if array is None:
            return cls.like(value, (), ANY if count == 1 and value.numbers is None else ORDINARY)
        return replace(cls.like(value, (), Bounds.of_array(array)), is_bool=array.dtype == bool)

    @property
    def axes(self) -> list[int]:
        return [fold.axis for fold in self.folds]

    @property
    def overall(self) -> Bounds:
        return Bounds.of(self.bounds.low.min(), self.bounds.high.max())

    def part_axis(self, axis: int) -> int:
        """Finds the axis of `bounds` for a padded axis that has nothing folded into it."""
        if Rows(self.axis(axis)) not in self.folds:
            raise UnfollowedError
        return self.axes.index(self.axis(axis))

    def without(self, axis: int, size: Size, bounds: Bounds) -> "Padded":
        """Makes an ordinary axis of a padded one. `bounds` lacks it already."""
        folds = tuple(fold for fold in self.folds if fold.axis != axis)
        return replace(
            Padded.like(Value(self.with_size(axis, size)), folds, bounds), is_bool=self.is_bool
        )


def has_plain_numbers(value: Value) -> bool:
    return value.numbers is not None and Product not in map(type, value.numbers.flat)


def aligned(
    operands: Sequence[tuple[Padded, Sequence[Hashable]]],
) -> tuple[dict[Hashable, Rows], list[Bounds]]:
    """Lines up axes that have the same label. Returns the padded ones, and bounds over those."""
    folds = {labels[fold.axis]: fold for value, labels in operands for fold in value.folds}
    all_bounds = []
    for value, labels in operands if folds else ():
        own = {labels[fold.axis]: fold for fold in value.folds}
        for label, size in zip(labels, value.shape, strict=True):
            if (
                label in folds
                and size != 1
                and not (label in own and own[label][1:] == folds[label][1:])
            ):
                raise UnsafeError("lines up the padded axis with one that is not padded")
        if len(own) < len(value.folds):
            raise UnfollowedError
        order = [list(own).index(label) for label in folds if label in own]
        shape = [3 if label in own else 1 for label in folds]
        all_bounds.append(Bounds(*(end.transpose(order).reshape(shape) for end in value.bounds)))
    return folds, all_bounds or [value.bounds for value, _ in operands]
