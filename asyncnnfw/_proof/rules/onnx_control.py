"""ONNX's branches, loops and sequences.

A sequence is followed as one value, which describes every tensor in it.
"""

import functools

from asyncnnfw._models.graph import ABSENT
from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Paths, Rule, table
from asyncnnfw._proof.operation import Operation, UnfollowedError
from asyncnnfw._proof.rules import combining, control, moving
from asyncnnfw._proof.values import Value


def _if(op: Operation) -> Paths:
    return control.branch(op, op.attribute("then_branch"), op.attribute("else_branch"))


def _loop(op: Operation) -> list[Value]:
    for position in filter(op.has, (0, 1)):
        control.decide(op, op.use(position, "passed"))
    carried = [op.use(position, "passed") for position in range(2, len(op.inputs))]

    def turn(state: list[Value]) -> list[Value]:
        goes_on, *outputs = control.run_once(
            op, op.attribute("body"), [Value(()), Value(()), *state]
        )
        control.decide(op, goes_on)
        return outputs

    outputs, turns = control.loop(op, carried, turn), sizes.unknown()
    gathered = [control.stacked(op, value, 0, turns) for value in outputs[len(carried) :]]
    return [*outputs[: len(carried)], *gathered]


def _scan(op: Operation) -> list[Value]:
    if op.node.version < 9:
        raise UnfollowedError
    count = len(op.inputs) - op.attribute("num_scan_inputs")
    carried = [op.use(position, "passed") for position in range(count)]
    scanned = [op.data(position) for position in range(count, len(op.inputs))]
    axes = op.attribute("scan_input_axes") or [0] * len(scanned)
    items = []
    for value, axis in zip(scanned, axes, strict=True):
        op.along(value, [axis], "scans along")
        if value.counts_rows:
            op.mixes("depends on the number of rows")
        items.append(combining.reduce(op, value, [axis], False))
    body = op.attribute("body")
    outputs = control.loop(op, carried, lambda state: control.run_once(op, body, [*state, *items]))
    turns = scanned[0].shape[axes[0]]
    places = op.attribute("scan_output_axes") or [0] * (len(outputs) - count)
    pairs = zip(outputs[count:], places, strict=True)
    return [*outputs[:count], *(control.stacked(op, value, axis, turns) for value, axis in pairs)]


def _split_to_sequence(op: Operation) -> Value:
    x, axis = op.data(0), op.attribute("axis", 0)
    op.along(x, [axis], "picks among")
    if op.has(1):
        return combining.reduce(op, x, [axis], True, sizes.unknown())
    return combining.reduce(op, x, [axis], op.attribute("keepdims", 1))


def _collect(op: Operation) -> Value:
    def merge(a: Value, b: Value) -> Value:
        if (merged := control.either(a, b)) is None:
            raise UnfollowedError
        return merged

    values = op.all_data(0, 1) if op.node.kind == "SequenceInsert" else op.all_data()
    merged = functools.reduce(merge, values)
    return Value(merged.shape, merged.rows)


def _join_sequence(op: Operation) -> Value:
    x, axis = op.data(0), op.attribute("axis")
    if op.attribute("new_axis"):
        x = moving.unsqueeze(op, Value(x.shape, x.rows), [axis])
    op.along(x, [axis], "joins tensors along")
    return combining.reduce(op, x, [axis], True, sizes.unknown())


def _map_sequence(op: Operation) -> list[Value]:
    arguments = [op.use(position, "passed") for position in range(len(op.inputs))]
    return control.run_once(op, op.attribute("body"), arguments)


def _sequence_length(op: Operation) -> Value:
    op.fault = op.use(0, "shape").fault or op.fault
    return Value(())


def _has_element(op: Operation) -> Value:
    if op.has(0) and op.parameter(0).constant is not ABSENT:
        raise UnfollowedError
    return Value.of(False)


RULES: dict[str, Rule] = table(
    ("If", _if),
    ("OptionalHasElement", _has_element),
    ("Loop", _loop),
    ("Scan", _scan),
    ("SplitToSequence", _split_to_sequence),
    ("SequenceConstruct SequenceInsert", _collect),
    ("SequenceAt SequenceErase", combining.unary),
    ("ConcatFromSequence", _join_sequence),
    ("SequenceMap", _map_sequence),
    ("SequenceLength", _sequence_length),
)
