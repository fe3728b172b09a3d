"""The sizes that a result must have, given those of its request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from asyncnnfw._proof.sizes import ROWS, Size
from asyncnnfw._proof.values import Value
from asyncnnfw._tensors.interface import TensorAxis

Pairs = Sequence[tuple[TensorAxis, TensorAxis]]


@dataclass(frozen=True)
class ExpectedSizes:
    """BatchLayout::check_result in csrc/scheduler/layout.cc holds every run to these."""

    rows: Mapping[TensorAxis, TensorAxis] = field(default_factory=dict)
    """For an output's batch axis, the input's batch axis whose size it has."""
    lengths: Mapping[TensorAxis, TensorAxis] = field(default_factory=dict)
    """For any other axis of an output, the input's axis whose size it has."""
    same_rows: Pairs = ()
    """Each input's batch axis, with the first input's."""
    same_lengths: Pairs = ()
    """Each other dynamic axis of the inputs, with the first that is declared to be as long."""
    is_premise: bool = False
    """Whether a request runs alone unless it keeps to `same_lengths`."""

    @classmethod
    def of(cls, inputs: Sequence[Value], paths: Sequence[Sequence[Value]]) -> Self:
        """Takes the outputs of each path through a graph.

        Nothing is expected of an output whose rows could not be followed, because its sizes may
        follow the data.
        """
        first: dict[Size, TensorAxis] = {}
        pairs = {
            (i, axis): first.setdefault(size, (i, axis))
            for i, value in enumerate(inputs)
            for axis, size in enumerate(value.shape)
            if not isinstance(size, int)
        }
        sources = {
            (i, axis): first[size]
            for i, values in enumerate(zip(*paths, strict=True))
            if not any(value.fault or value.doubt for value in values)
            for axis, size in enumerate(values[0].shape)
            if size in first and all(value.shape[axis : axis + 1] == (size,) for value in values)
        }
        rows = first.get(ROWS)
        return cls(
            {at: source for at, source in sources.items() if source == rows},
            {at: source for at, source in sources.items() if source != rows},
            [pair for pair in pairs.items() if pair[1] == rows],
            [pair for pair in pairs.items() if pair[1] != rows],
        )
