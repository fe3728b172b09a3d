"""PyTorch's graphs. `_python/aten.py` reads them as ONNX's operators and the few that are here."""

from asyncnnfw._proof.follow import Rule
from asyncnnfw._proof.operation import Operation
from asyncnnfw._proof.rules import combining, layers, onnx
from asyncnnfw._proof.values import Value, objects


def _sizes(op: Operation) -> Value:
    """Calculates some sizes from the shapes of the model's inputs."""
    shapes = [op.use(i, "shape").shape for i in range(len(op.inputs))]
    return Value.of(objects(op.attribute("calculate")(shapes)))


def _across(op: Operation) -> list[Value]:
    """Follows any operator that works along `axes` alone. Operand 1 has their new sizes."""
    x, axes = op.data(0), op.attribute("axes")
    op.along(x, axes, "works across")
    for axis, size in zip(axes, op.sizes(1), strict=True):
        x = Value(x.with_size(x.axis(axis), size), x.rows)
    return [x, Value(x.shape, x.rows)]


def _recurrent(op: Operation) -> list[Value]:
    x, state, axis = op.data(0), op.data(1), op.attribute("axis")
    batch = layers.batched(op, {0: axis, 1: 1, 2: 1})
    length, width = [x.shape[1 - axis]], op.attribute("width")
    steps = layers.around(batch, length * axis, [*length * (1 - axis), width])
    states = (layers.around(batch, state.shape[:1], each.shape[2:]) for each in op.all_data(1, 2))
    return [steps, *states]


RULES: dict[str, Rule] = {
    **onnx.RULES,
    "Sizes": _sizes,
    "Across": _across,
    "Pointwise": combining.elementwise,
    "Recurrent": _recurrent,
    "Reduce": onnx.RULES["ReduceSum"],
    "Spread": onnx.RULES["ReduceSum"],
    "SDPA": lambda op: combining.attention(op, op.attribute("is_causal")),
}
