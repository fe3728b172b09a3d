"""What `outputs=` and `input_shapes=` ask of a model, checked against its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncnnfw._errors import InputError
from asyncnnfw._models.graph import Declared
from asyncnnfw._options import WantedShape
from asyncnnfw._tensors.interface import Interface, Sizes, TensorAxis
from asyncnnfw._tensors.lists import find_name


class Adapted(NamedTuple):
    file: bytes | bytearray | memoryview | None
    """None if it needs no change."""
    interface: Interface


class NewShapes(NamedTuple):
    shapes: dict[int, Sizes]
    """By the input's position."""
    bounds: dict[TensorAxis, range]
    only_narrow: bool
    """Whether the model took all these shapes before, so that its outputs' shapes still hold."""


@dataclass(frozen=True)
class Wishes:
    signature: str
    outputs: Sequence[str] | None
    input_shapes: Mapping[str, WantedShape]

    def __bool__(self) -> bool:
        return bool(self.outputs or self.input_shapes)

    def chosen_outputs(self, names: Sequence[Sequence[str]]) -> list[int]:
        """Their positions, given the names that each output answers to."""
        if self.outputs is None:
            return list(range(len(names)))
        return _positions("outputs", "output", self.outputs, names)

    def new_shapes(
        self, names: Sequence[Sequence[str]], declared: Sequence[Declared | None]
    ) -> NewShapes:
        """Given the names that each input answers to, and its shape if the rank is known."""
        bounds: dict[TensorAxis, range] = {}
        shapes, only_narrow = {}, True
        positions = _positions("input_shapes", "input", list(self.input_shapes), names)
        for i, (name, wanted) in zip(positions, self.input_shapes.items(), strict=True):
            shapes[i] = tuple(None if n is None or isinstance(n, range) else int(n) for n in wanted)
            bounds |= {(i, axis): n for axis, n in enumerate(wanted) if isinstance(n, range)}
            if (old := declared[i]) is None:
                continue
            if len(old) != len(wanted):
                raise InputError(
                    f"input_shapes needs {len(old)} sizes for {name!r}, whose shape is {old}; "
                    f"got {wanted!r}"
                )
            only_narrow &= all(
                a == b or not isinstance(a, int) for a, b in zip(old, shapes[i], strict=True)
            )
        return NewShapes(shapes, bounds, only_narrow)


def _positions(
    option: str, kind: str, wanted: Sequence[str], names: Sequence[Sequence[str]]
) -> list[int]:
    # A tensor's first name wins over another tensor's second.
    known = {name: i for i, own in enumerate(names) for name in own[1:]}
    known |= {own[0]: i for i, own in enumerate(names)}
    positions = [find_name(kind, name, known, [own[0] for own in names]) for name in wanted]
    if len(set(positions)) < len(positions):
        raise InputError(f"{option} must name each {kind} once, got {list(wanted)}")
    return positions
