"""Where a model's inputs might keep their rows, from the likeliest way to the least."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from asyncnnfw._models.graph import Declared

Axes = tuple[int | None, ...]
"""For each input its batch axis, or None if rows share it."""


def _is_dynamic(size: object) -> bool:
    return not isinstance(size, int)


def leading_input(shapes: Sequence[Declared], given: Mapping[int, int | None]) -> int | None:
    """The input that is surest to have rows."""

    def doubt(i: int) -> tuple[bool, ...]:
        shape = shapes[i]
        return not _is_dynamic(shape[given.get(i) or 0]), all(size == 1 for size in shape)

    ranked = [i for i, shape in enumerate(shapes) if shape and given.get(i, 0) is not None]
    return min(ranked, key=doubt, default=None)


def candidates(
    shapes: Sequence[Declared], given: Mapping[int, int | None], resizes: bool
) -> Iterator[Axes]:
    """`given` has the axes that the user chose. `resizes` tells if the engine can stretch a 1."""
    if (lead := leading_input(shapes, given)) is None:
        return
    shape = shapes[lead]
    # A model whose inputs all lead with 1 has always taken several rows on that axis.
    settled = lead in given or all(each[:1] == (1,) for each in shapes)
    settled |= "batch" in str(shape[0]).lower()
    others = [axis for axis in range(1, len(shape)) if _is_dynamic(shape[axis])]
    # After a dynamic axis a 1 is a feature or a channel, except in (steps, 1, features).
    if len(shape) == 3 or not _is_dynamic(shape[0]):
        others += [axis for axis in range(1, len(shape)) if shape[axis] == 1][:1]
    for axis in [given.get(lead) or 0, *([] if settled else others)]:
        options: list[list[int | None]] = [
            [given[i]]
            if i in given
            else [axis]
            if i == lead
            else _options(each, shape, axis, resizes)
            for i, each in enumerate(shapes)
        ]
        yield from itertools.islice(_variations(options, shapes), 8)


def _options(shape: Declared, lead: Declared, axis: int, resizes: bool) -> list[int | None]:
    """For one input, when the leading input keeps its rows on `axis`."""
    size = lead[axis]
    if not _is_dynamic(size):
        return [*(i for i, own in enumerate(shape) if own == size), None]
    if size and size in shape:
        return [*(i for i, own in enumerate(shape) if own == size), None]
    dynamic = [
        i for i, own in enumerate(shape) if _is_dynamic(own) and (not own or own not in lead)
    ]
    if resizes and shape[:1] == (1,) and any(own != 1 for own in shape):
        return [0, *dynamic, None]
    return [*dynamic, None]


def _variations(options: Sequence[list[int | None]], shapes: Sequence[Declared]) -> Iterator[Axes]:
    """Each input's first option; then with one group of like inputs changed, then two."""
    groups: dict[object, list[int]] = {}
    for i, each in enumerate(options):
        if len(each) > 1:
            groups.setdefault((shapes[i], tuple(each)), []).append(i)
    # The smallest inputs are the likeliest to be flags, which rows share.
    ordered = sorted(groups.values(), key=lambda group: any(n != 1 for n in shapes[group[0]]))
    for count in range(3):
        for changed in itertools.combinations(ordered, count):
            for picks in itertools.product(*(options[group[0]][1:] for group in changed)):
                chosen = {
                    i: pick for group, pick in zip(changed, picks, strict=True) for i in group
                }
                yield tuple(chosen.get(i, each[0]) for i, each in enumerate(options))
