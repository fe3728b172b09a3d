"""Writes the operators that guard a lookup, for any format."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, Literal, TypeVar

from asyncnnfw._models.graph import Node
from asyncnnfw._models.rewrites.guarding.lookups import Lookup

PREFIX = "asyncnnfw/guard/"

Tensor = TypeVar("Tensor")
Kind = Literal["add", "multiply", "less", "and", "not"]


class GuardWriter(ABC, Generic[Tensor]):
    """Rewrites a model so that its last output is a new one: the count of indices out of range."""

    def __init__(self, lookups: Mapping[Node, Sequence[Lookup]]) -> None:
        self.unguarded = dict(lookups)

    @abstractmethod
    def operator(self, kind: Kind, *operands: Tensor) -> Tensor:
        """Adds an elementwise operator."""

    @abstractmethod
    def cast(self, values: Tensor, like: Tensor) -> Tensor:
        """Converts them to a type that can replace the indices `like`."""

    @abstractmethod
    def integers(self, values: int | list[int], like: Tensor) -> Tensor:
        """Adds a constant of that type."""

    @abstractmethod
    def lengths(self, table: Tensor, indices: Tensor, lookup: Lookup) -> Tensor:
        """Computes the table's size on each of the lookup's axes, in that type."""

    @abstractmethod
    def total(self, values: Tensor | None) -> Tensor:
        """Sums all the elements into a vector of one float, which is 0 for None."""

    def add_up(self, counts: Sequence[Tensor]) -> Tensor:
        add = functools.partial(self.operator, "add")
        return functools.reduce(add, counts) if counts else self.total(None)

    def guard(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        """Replaces the node's indices in `operands`, and returns the counts of bad ones.

        A bad index becomes 0, so that the engine touches no memory beyond the table.
        """
        if any(lookup.axis is None for lookup in self.unguarded.get(node, ())):
            return []
        op, counts = self.operator, []
        for lookup in self.unguarded.pop(node, ()):
            indices = operands[lookup.indices]
            cast = functools.partial(self.cast, like=indices)
            number = functools.partial(self.integers, like=indices)
            place, table = cast(indices), operands[lookup.table]
            size = number(lookup.length) if lookup.length else self.lengths(table, indices, lookup)
            if lookup.from_end:
                place = op("add", place, op("multiply", cast(op("less", place, number(0))), size))
            inside = op("and", op("less", number(-1), place), op("less", place, size))
            operands[lookup.indices] = op("multiply", place, cast(inside))
            counts.append(self.total(op("not", inside)))
        return counts
