"""Decides from a model's graph whether its rows can affect each other, and where they are."""

import importlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from asyncnnfw._models.graph import Declared, ModelGraph
from asyncnnfw._models.rewrites.lifting import Edit
from asyncnnfw._proof import sizes
from asyncnnfw._proof.expected import ExpectedSizes
from asyncnnfw._proof.follow import Follower, Rule, TooComplexError
from asyncnnfw._proof.rules.engines import UNSTEADY_ON_NAN
from asyncnnfw._proof.values import Finding, Rows, Value

# A step is one node. Loops and functions visit their nodes several times, and a hostile file could
# make that any number.
_STEPS_FOR_ANY_MODEL = 30_000
_STEPS_FOR_EACH_NODE = 20
_STEPS_FOR_OTHER_AXES = 4_000
_KEEP_ROWS = "export the model so that every output has one entry for each row"
InputAxes = tuple[int | None, ...]
"""For each input its batch axis, or None if rows share it."""


@dataclass(frozen=True)
class Analysis:
    input_axes: InputAxes | None = None
    """This is None if the graph gives no reason to choose any."""
    output_axes: Mapping[int, int] = field(default_factory=dict)
    """This has only the outputs whose batch axis the graph tells."""
    fault: Finding | None = None
    """Why the rows cannot share a batch."""
    doubt: str | None = None
    """Why the graph does not settle it."""
    edits: Sequence[Edit] | None = None
    """The edits that would let an ONNX model that is fixed at one row take any number."""
    wanted_sizes: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """For an input's dynamic axis, the size that the weights need."""
    expected: ExpectedSizes = field(default_factory=ExpectedSizes)
    unsteady_on_nan: bool = False
    """Whether a batch could change the result of a row that holds NaN."""

    @property
    def proves(self) -> bool:
        return self.input_axes is not None and not self.fault and not self.doubt


def analyse(
    model: ModelGraph,
    shapes: Sequence[Declared],
    output_names: Sequence[str],
    given: Mapping[int, int | None],
    may_lift: bool = False,
    engine: str = "",
) -> Analysis:
    """Tries the likely batch axes of inputs with these shapes. `given` has the user's choices."""
    found = _analyse(model, shapes, output_names, given, may_lift, engine)
    # An exporter may rely on two inputs being equally long, which IR has no way to declare.
    tied = [
        tuple(f"{len(shape)}/{axis}" if axis and n is None else n for axis, n in enumerate(shape))
        for shape in shapes
    ]
    assumed = [n for own, shape in zip(tied, shapes, strict=True) for n in {*own} - {*shape}]
    if not found.proves and model.operators == "openvino" and len(set(assumed)) < len(assumed):
        again = _analyse(model, tied, output_names, given, may_lift, engine)
        if again.proves:
            return replace(again, expected=replace(again.expected, is_premise=True))
    return found


def _analyse(
    model: ModelGraph,
    shapes: Sequence[Declared],
    output_names: Sequence[str],
    given: Mapping[int, int | None],
    may_lift: bool,
    engine: str,
) -> Analysis:
    lead = leading_input(shapes, given)
    first: Analysis | None = None
    spent = 0
    for axes in candidates(shapes, given, resizes=model.operators != "onnx"):
        assert lead is not None
        follower = _follower(model, shapes[lead][axes[lead] or 0], may_lift, engine)
        found = _follow(follower, shapes, output_names, axes)
        first = first or found
        assert first.input_axes is not None
        # Only a proof can move the rows away from the likeliest axis.
        if not found.fault and (not found.doubt or axes[lead] == first.input_axes[lead]):
            return found
        spent += follower.steps
        if spent > _STEPS_FOR_OTHER_AXES:
            break
    return first or Analysis(doubt="no input has a batch axis")


def rules_for(model: ModelGraph) -> Mapping[str, Rule]:
    rules: Mapping[str, Rule] = importlib.import_module(
        f"{__package__}.rules.{model.operators}"
    ).RULES
    return rules


def most_steps(model: ModelGraph) -> int:
    return _STEPS_FOR_ANY_MODEL + _STEPS_FOR_EACH_NODE * len(model.main.nodes)


def _follower(model: ModelGraph, batch: int | str | None, may_lift: bool, engine: str) -> Follower:
    return Follower(
        model,
        rules_for(model),
        most_steps(model),
        fixed_rows=batch if isinstance(batch, int) else None,
        edits=[] if may_lift and batch == 1 else None,
        batch_name=batch if isinstance(batch, str) else None,
        engine=engine,
    )


def _follow(
    follower: Follower, shapes: Sequence[Declared], names: Sequence[str], axes: InputAxes
) -> Analysis:
    named: dict[object, sizes.Size] = {}

    def size_of(size: int | str | None, place: tuple[int, int]) -> sizes.Size:
        return size if isinstance(size, int) else named.setdefault(size or place, sizes.unknown())

    inputs = [
        Value(
            tuple(sizes.ROWS if k == axis else size_of(n, (i, k)) for k, n in enumerate(shape)),
            None if axis is None else Rows(axis),
        )
        for i, (shape, axis) in enumerate(zip(shapes, axes, strict=True))
    ]
    try:
        paths = follower.follow(inputs)
    except TooComplexError:
        text = "the graph nests, branches or repeats too much for its rows to be followed"
        return Analysis(axes, fault=Finding(text, "simplify the graph"))
    output_axes: dict[int, int] = {}
    fault, doubt = None, None if paths else "no path through the graph can be followed to its end"
    for outputs in paths:
        for i, value in enumerate(outputs):
            fault = fault or value.fault or _output_fault(i, names[i], value, output_axes)
            doubt = doubt or (value.doubt and value.doubt.text)
    wanted = {
        (i, axis): follower.wanted_sizes[size]
        for i, value in enumerate(inputs)
        for axis, size in enumerate(value.shape)
        if size in follower.wanted_sizes and size != sizes.ROWS
    }
    expected = ExpectedSizes.of(inputs, paths)
    unsteady = not UNSTEADY_ON_NAN.isdisjoint(follower.kinds)
    return Analysis(axes, output_axes, fault, doubt, follower.edits, wanted, expected, unsteady)


def _output_fault(position: int, name: str, value: Value, axes: dict[int, int]) -> Finding | None:
    """Notes the output's batch axis in `axes`, or says why it has none."""
    if value.guessed:
        return None
    if value.counts_rows or value.indexes_rows:
        problem = "depends on the number of rows, or on their places"
    elif not value.rows:
        problem = "has no batch axis"
    elif value.rows.size != sizes.ROWS:
        problem = "does not carry the batch on an axis of its own"
    elif axes.setdefault(position, value.rows.axis) != value.rows.axis:
        problem = "has its batch axis in different places, according to a branch"
    else:
        return None
    return Finding(f"output {name!r} {problem}", _KEEP_ROWS)


def _is_dynamic(size: object) -> bool:
    return not isinstance(size, int)


def leading_input(shapes: Sequence[Declared], given: Mapping[int, int | None]) -> int | None:

    def doubt(i: int) -> tuple[bool, ...]:
        shape = shapes[i]
        return not _is_dynamic(shape[given.get(i) or 0]), all(size == 1 for size in shape)

    ranked = [i for i, shape in enumerate(shapes) if shape and given.get(i, 0) is not None]
    return min(ranked, key=doubt, default=None)


def candidates(
    shapes: Sequence[Declared], given: Mapping[int, int | None], resizes: bool
) -> Iterator[InputAxes]:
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
    """Lists one input's possible batch axes, when the leading input keeps its rows on `axis`."""
    size = lead[axis]
    if not _is_dynamic(size) or (size and size in shape):
        return [*(i for i, own in enumerate(shape) if own == size), None]
    dynamic = [
        i for i, own in enumerate(shape) if _is_dynamic(own) and (not own or own not in lead)
    ]
    if resizes and shape[:1] == (1,) and any(own != 1 for own in shape):
        return [0, *dynamic, None]
    return [*dynamic, None]


def _variations(
    options: Sequence[list[int | None]], shapes: Sequence[Declared]
) -> Iterator[InputAxes]:
    """Yields each input's first option, then changes one group of like inputs, and then two."""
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
