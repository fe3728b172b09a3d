"""Decides from a model's graph whether its rows can affect each other, and where they are."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from asyncnnfw._models.graph import Declared, ModelGraph
from asyncnnfw._models.rewrites.lifting import Edit
from asyncnnfw._proof import sizes
from asyncnnfw._proof.candidates import Axes, candidates, leading_input
from asyncnnfw._proof.expected import ExpectedSizes
from asyncnnfw._proof.follow import Follower, TooComplexError
from asyncnnfw._proof.rules.engines import UNSTEADY_ON_NAN
from asyncnnfw._proof.values import Finding, Rows, Value

# A step is one node. Loops and functions visit their nodes several times, and a hostile file could
# make that any number.
_STEPS_FOR_ANY_MODEL = 30_000
_STEPS_FOR_EACH_NODE = 20
_STEPS_FOR_OTHER_AXES = 4_000
_KEEP_ROWS = "export the model so that every output has one entry for each row"


@dataclass(frozen=True)
class Analysis:
    """What following the rows through a graph has shown."""

    input_axes: Axes | None = None
    """None if the graph gives no reason to choose any."""
    output_axes: Mapping[int, int] = field(default_factory=dict)
    """For the outputs where the graph tells."""
    fault: Finding | None = None
    """Why the rows cannot share a batch."""
    doubt: str | None = None
    """Why the graph does not settle it."""
    edits: Sequence[Edit] | None = None
    """For an ONNX model that is fixed at one row, what lifting that takes."""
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
    """Tries the likely batch axes of inputs with these shapes. `given` has the chosen ones.

    See Follower for `engine`.
    """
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


def _follower(model: ModelGraph, batch: int | str | None, may_lift: bool, engine: str) -> Follower:
    rules = importlib.import_module(f"{__package__}.rules.{model.operators}").RULES
    return Follower(
        model,
        rules,
        _STEPS_FOR_ANY_MODEL + _STEPS_FOR_EACH_NODE * len(model.main.nodes),
        fixed_rows=batch if isinstance(batch, int) else None,
        edits=[] if may_lift and batch == 1 else None,
        batch_name=batch if isinstance(batch, str) else None,
        engine=engine,
    )


def _follow(
    follower: Follower, shapes: Sequence[Declared], names: Sequence[str], axes: Axes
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
    if value.counts_rows or value.numbers_rows:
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
