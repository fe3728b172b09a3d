"""Checks `outputs=` and `input_shapes=` against the tensors of a model of any format."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._models.graph import Declared
from asyncnnfw._options import Options, WantedShape
from asyncnnfw._tensors.interface import Interface, Sizes, TensorAxis
from asyncnnfw._tensors.lists import find_name


class Adapted(NamedTuple):
    file: bytes | bytearray | memoryview | None  # None if the file needs no change.
    interface: Interface


class NewShapes(NamedTuple):
    shapes: dict[int, Sizes]  # By the input's position.
    bounds: dict[TensorAxis, range]
    only_narrow: bool
    """Whether the model took all these shapes before, so that its outputs' shapes still hold."""


def changes_tensors(options: Options) -> bool:
    return bool(options.outputs or options.input_shapes)


def chosen_outputs(wanted: Sequence[str] | None, names: Sequence[Sequence[str]]) -> list[int]:
    """Returns their positions, given the names that each output answers to."""
    if wanted is None:
        return list(range(len(names)))
    return _positions("outputs", "output", wanted, names)


def new_shapes(
    input_shapes: Mapping[str, WantedShape] | None,
    names: Sequence[Sequence[str]],
    declared: Sequence[Declared | None],
) -> NewShapes:
    """Takes the names that each input answers to, and its shape if the rank is known."""
    bounds: dict[TensorAxis, range] = {}
    shapes, only_narrow, given = {}, True, input_shapes or {}
    positions = _positions("input_shapes", "input", list(given), names)
    for i, (name, wanted) in zip(positions, given.items(), strict=True):
        shapes[i] = tuple(None if n is None or isinstance(n, range) else int(n) for n in wanted)
        bounds |= {(i, axis): n for axis, n in enumerate(wanted) if isinstance(n, range)}
        if (old := declared[i]) is None:
            continue
        if len(old) != len(wanted):
            raise InputError(
                f"input_shapes needs {len(old)} sizes for {name!r}, whose shape is {old}; "
                f"got {wanted!r}"
            )
        pairs = zip(old, shapes[i], strict=True)
        only_narrow &= all(a == b or not isinstance(a, int) for a, b in pairs)
    return NewShapes(shapes, bounds, only_narrow)


def unexposable(variable: str, problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model keeps state in the variable {variable!r}, {problem}, so that each caller "
        "cannot be given its own; export the state as inputs and outputs, and carry it with "
        "open_session(..., state={output: input})"
    )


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
