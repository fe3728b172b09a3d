from dataclasses import replace

from asyncnnfw._models.readers.ir import Body
from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import Paths, Rule, table
from asyncnnfw._proof.operation import Operation
from asyncnnfw._proof.rules import combining, control
from asyncnnfw._proof.values import Value


def _resized(op: Operation, value: Value, axis: int, size: sizes.Size) -> Value:
    """Follows one turn's part of an operand, or a result that is joined from all the turns."""
    op.along(value, [axis], "scans along")
    if value.counts_rows or value.indexes_rows:
        op.mixes("depends on the number of rows")
    result = combining.reduce(op, value, [axis], True, size)
    return replace(result, fault=value.fault, doubt=value.doubt, guessed=value.guessed)


def _arguments(op: Operation, body: Body) -> list[Value]:
    """An input that no operand feeds is the number of the turn."""
    fed = {}
    for port in body.operands:
        value = op.use(port.outer, "passed") if port.axis is None else op.data(port.outer)
        fed[port.inner] = (
            value if port.axis is None else _resized(op, value, port.axis, port.length)
        )
    return [
        fed.get(i) or Value((1,) * len(body.graph.declared(name) or ()))
        for i, name in enumerate(body.graph.inputs)
    ]


def _if(op: Operation) -> Paths:
    def run(body: Body) -> list[list[Value]]:
        paths = op.around.run(body.graph, _arguments(op, body))
        return [[outputs[port.inner] for port in body.results] for outputs in paths]

    for position in range(len(op.inputs)):
        op.use(position, "passed")
    return control.choose(op, op.attribute("then_body"), op.attribute("else_body"), run)


def _loop(op: Operation) -> list[Value]:
    body: Body = op.attribute("body")
    for position in (0, 1) if op.node.kind == "Loop" else ():
        control.decide(op, op.use(position, "passed"))
    first = _arguments(op, body)

    def turn(state: list[Value]) -> list[Value]:
        carried = dict(zip(body.carried, state, strict=True))
        outputs = control.run_once(
            op, body.graph, [carried.get(*each) for each in enumerate(first)]
        )
        for position in body.conditions:
            control.decide(op, outputs[position])
        return [*(outputs[position] for position in body.carried.values()), *outputs]

    after = control.loop(op, [first[position] for position in body.carried], turn)
    # After no turns at all, a carried tensor is still what it was at first.
    last = dict(enumerate(after[len(body.carried) :])) | dict(
        zip(body.carried.values(), after, strict=False)
    )
    return [
        last[port.inner]
        if port.axis is None
        else _resized(op, last[port.inner], port.axis, sizes.unknown())
        for port in body.results
    ]


RULES: dict[str, Rule] = table(("If", _if), ("Loop TensorIterator", _loop))
