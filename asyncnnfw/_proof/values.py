"""What is known of a tensor while rows are followed through a graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from asyncnnfw._models.graph import Constant
from asyncnnfw._proof.sizes import ROWS, Size, per_row, product, unknown, uses_rows
from asyncnnfw._tensors.dtypes import Array

MOST_NUMBERS = 64  # Larger tensors do not hold shapes, so their values are not followed.

Shape = tuple[Size, ...]


class Rows(NamedTuple):
    """Where a tensor holds the rows: its `axis` is [outer, rows, inner] folded into one."""

    axis: int
    outer: Size = 1
    inner: Size = 1
    uniform: bool = False
    """Whether the values are the same all along the axis, so that any folding describes it."""

    @classmethod
    def repeated(cls, shape: Sequence[Size]) -> "Rows | None":
        """Describes a tensor that is the same all along the axis whose size follows the rows."""
        for axis, size in enumerate(shape):
            if inner := per_row(size):
                return cls(axis, 1, inner, True)
        return None

    @property
    def size(self) -> Size:
        return ROWS if self.outer == self.inner == 1 else product(self.outer, ROWS, self.inner)

    def on(self, axis: int) -> Self:
        return self if axis == self.axis else self._replace(axis=axis)

    def folded_like(self, other: "Rows") -> bool:
        if self.uniform or other.uniform:
            return self.size == other.size
        return (self.outer, self.inner) == (other.outer, other.inner)


class Index(NamedTuple):
    """Integers of the form row * stride + offset, with which each row can address its own data."""

    stride: Size
    limit: Size | None
    """Each offset is at least 0 and less than this, if that is known."""
    from_values: bool = False
    """Whether the offsets come from the rows' values."""
    first_column: bool = False
    """Whether this describes only the first entry along the last axis."""


class Finding(NamedTuple):
    text: str
    advice: str = ""
    in_shape: bool = False
    """Whether it affects the tensor's shape, and not only its values."""


@dataclass(slots=True, eq=False)
class Value:
    """Unless it has a `fault`, a row's part depends on no other row, nor on its place in the batch.

    That is apart from `numbers` and `index`, which say just how it depends on the rows' count and
    places. The driver in follow.py checks that no rule loses those.
    """

    shape: Shape
    rows: Rows | None = None
    numbers: Array | None = None
    """Its elements, as Python numbers and sizes, if they are few and do not come from rows."""
    index: Index | None = None
    constant: Constant | None = None
    fault: Finding | None = None
    """An operator on the way to it carries data from one row to another."""
    doubt: Finding | None = None
    """An operator on the way to it could not be followed."""
    guessed: bool = False
    """Whether `shape` and `rows` are only a guess, made after such an operator."""

    @classmethod
    def of(cls, numbers: object) -> Self:
        array = numbers if isinstance(numbers, np.ndarray) else objects([numbers], ())
        return cls(array.shape, numbers=array if array.size <= MOST_NUMBERS else None)

    @classmethod
    def of_constant(cls, constant: Constant) -> Self:
        array = constant.read() if math.prod(constant.shape) <= MOST_NUMBERS else None
        numbers = None if array is None else array.astype(object)
        return cls(constant.shape, numbers=numbers, constant=constant)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def counts_rows(self) -> bool:
        """Whether its values depend on the number of rows."""
        return self.numbers is not None and any(map(uses_rows, self.numbers.flat))

    @property
    def indexes_rows(self) -> bool:
        """Whether its values depend on each row's place in the batch."""
        return self.index is not None and self.index.stride != 0

    def axis(self, axis: int) -> int:
        return range(self.rank)[axis]

    def with_size(self, axis: int, size: Size) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def numbers_or_symbols(self) -> Array | None:
        """Returns its elements, with a symbol for each unknown one, if there are few."""
        if self.numbers is not None or self.rows or not is_small(self.shape):
            return self.numbers
        shape: Any = self.shape
        return objects([unknown(signed=True) for _ in range(math.prod(shape))], shape)


def is_small(shape: Sequence[Size]) -> bool:
    sizes = [size for size in shape if isinstance(size, int)]
    return len(sizes) == len(shape) and math.prod(max(size, 1) for size in sizes) <= MOST_NUMBERS


def objects(items: Sequence[object], shape: Sequence[int] | None = None) -> Array:
    """Makes an array of the items. np.array would unpack a symbolic size, which is a tuple."""
    array = np.fromiter(items, object, len(items))
    return array if shape is None else array.reshape(shape)
