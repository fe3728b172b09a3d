from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from asyncnnfw._models.graph import Graph
from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Paths
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.values import Value

_Body = TypeVar("_Body")

_MOST_TURNS = 8  # What is known of a loop's tensors settles in two or three.


def decide(op: Operation, condition: Value) -> bool | None:
    """Returns a condition's value if it is known, and reports a fault if the rows decide it."""
    if condition.fault:
        op.fault = op.fault or condition.fault._replace(in_shape=True)
    elif condition.rows or condition.counts_rows:
        what = "the rows' values" if condition.rows else "the number of rows"
        op.mixes(f"decides for all the rows at once, by {what}", in_shape=True)
    op.doubt = op.doubt or condition.doubt
    numbers = condition.numbers
    known = numbers is not None and numbers.size == 1 and isinstance(numbers.item(), int)
    return bool(numbers.item()) if known and numbers is not None and not condition.guessed else None


def either(a: Value, b: Value) -> Value | None:
    """Returns what holds of both values, or None if too little does."""
    if a is b or (a.fault and a.fault.in_shape):
        return a
    if fault := a.fault or b.fault:
        return Value(a.shape, fault=fault._replace(in_shape=True))
    same_numbers = (a.numbers is None and b.numbers is None) or (
        a.numbers is not None and b.numbers is not None and np.array_equal(a.numbers, b.numbers)
    )
    if (
        a.rank != b.rank
        or (a.rows and a.rows.axis) != (b.rows and b.rows.axis)
        or (a.rows and b.rows and not a.rows.folded_like(b.rows))
        or (not same_numbers and (a.counts_rows or b.counts_rows))
        or (a.index != b.index and (a.indexes_rows or b.indexes_rows))
    ):
        return None
    return Value(
        tuple(m if m == n else _varying(m) for m, n in zip(a.shape, b.shape, strict=True)),
        b.rows if a.rows and a.rows.uniform else a.rows,
        a.numbers if same_numbers else None,
        a.index if a.index == b.index else None,
        doubt=a.doubt or b.doubt,
        guessed=a.guessed or b.guessed,
    )


def _varying(size: sizes.Size) -> sizes.Size:
    return sizes.unknown(uses_rows=sizes.uses_rows(size))


def _all_either(a: Sequence[Value], b: Sequence[Value]) -> list[Value] | None:
    both = [either(x, y) for x, y in zip(a, b, strict=True)]
    return None if None in both else [value for value in both if value]


def branch(op: Operation, then: Graph, otherwise: Graph, arguments: Sequence[Value] = ()) -> Paths:
    return choose(op, then, otherwise, lambda body: op.around.run(body, arguments))


def choose(
    op: Operation, then: _Body, otherwise: _Body, run: Callable[[_Body], list[list[Value]]]
) -> Paths:
    """The first operand is the condition. Both branches are followed unless it is known."""
    taken = decide(op, op.use(0, "passed"))
    paths = Paths()
    for body in (then, otherwise) if taken is None else (then if taken else otherwise,):
        for outputs in run(body):
            for i, earlier in enumerate(paths):
                if merged := _all_either(earlier, outputs):
                    paths[i] = merged
                    break
            else:
                paths.append(outputs)
    return paths


def run_once(op: Operation, body: Graph, arguments: Sequence[Value]) -> list[Value]:
    outputs, *others = op.around.run(body, arguments)
    for other in others:
        if (merged := _all_either(outputs, other)) is None:
            raise _lost(op, [*outputs, *other])
        outputs = merged
    return outputs


def loop(
    op: Operation, carried: Sequence[Value], turn: Callable[[list[Value]], list[Value]]
) -> list[Value]:
    """Repeats `turn` until what is known of the carried tensors holds after any number of turns.

    `turn` returns those tensors first, and so does this.
    """
    state = list(carried)
    varying: set[tuple[int, int]] = set()  # The tensors' axes that have been seen to change size.
    for _ in range(_MOST_TURNS):
        outputs = turn(state)
        after = _all_either(state, outputs[: len(state)])
        if after is None:
            raise _lost(op, outputs)
        changed = {
            (i, axis)
            for i, (old, new) in enumerate(zip(state, after, strict=True))
            for axis in range(old.rank)
            if old.shape[axis] != new.shape[axis]
        }
        settled = changed <= varying and list(map(_facts, state)) == list(map(_facts, after))
        if settled:
            return [*after, *outputs[len(state) :]]
        state, varying = after, varying | changed
    raise _lost(op, outputs)


def _lost(op: Operation, outputs: Sequence[Value]) -> UnfollowedError:
    """A fault in a body still refuses, though the node around it cannot be followed."""
    op.fault = op.fault or next((value.fault for value in outputs if value.fault), None)
    return UnfollowedError()


def _facts(value: Value) -> tuple[object, ...]:
    known = value.numbers is not None
    return value.rows, known, value.index, value.fault, bool(value.doubt), value.guessed


def stacked(op: Operation, value: Value, axis: int, length: sizes.Size) -> Value:
    """Follows what a loop gathers from each of its turns, along a new axis."""
    if value.counts_rows or value.indexes_rows:
        op.mixes("depends on the number of rows")
    axis = range(value.rank + 1)[axis]
    rows = value.rows and value.rows.on(value.rows.axis + (value.rows.axis >= axis))
    shape = (*value.shape[:axis], length, *value.shape[axis:])
    return Value(shape, rows, fault=value.fault, doubt=value.doubt, guessed=value.guessed)
