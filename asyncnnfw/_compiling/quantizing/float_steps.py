"""Finds the steps that one fixed scale would ruin, because their values differ so much in size.

The kinds of operator are those of both ONNX and TFLite.
"""

from collections.abc import Mapping

from asyncnnfw._models.graph import Graph, Node

JOINS = ("Add", "Concat", "Sub", "Sum", "Where", "ADD", "CONCATENATION", "PACK", "SUB", "SELECT_V2")

_MASK = -1e4  # The mildest value that models add to hide a place from a softmax.
_APART = 32  # At this ratio, the smaller values are left 3 of the 8 bits.
_CLEARS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "LayerNormalization", "InstanceNormalization"),
    *("Exp", "Shape", "Sigmoid", "Softmax", "Tanh", "Equal", "Greater", "Less"),
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    *("EXP", "SHAPE", "LOGISTIC", "SOFTMAX", "TANH", "EQUAL", "GREATER", "LESS"),
}
"""Their results have one size again, whatever they read."""


def float_steps(graph: Graph, ranges: Mapping[str, tuple[float, float]]) -> list[Node]:
    """Takes the lowest and highest value that calibration saw, at least for what JOINS read."""
    ranges = dict(ranges)
    for name, constant in graph.constants.items():
        if (values := constant.read()) is not None and values.dtype.kind == "f" and values.size:
            ranges[name] = float(values.min()), float(values.max())
    # A mask's constant gives it away, even if no example is padded.
    masks = {name for name, (low, high) in ranges.items() if low <= _MASK and high <= 0}
    peaks = {name: max(-low, high) for name, (low, high) in ranges.items()}
    # A bias, an epsilon or a mean is no loss if it is small.
    means = (node.outputs[0] for node in graph.nodes if node.kind in ("ReduceMean", "MEAN"))
    corrections = {*graph.constants, *means}
    steps, mixed = [], set[str]()
    for node in graph.order:
        largest = max((peaks.get(name, 0) for name in node.inputs), default=0)
        computed = (peaks.get(name, 0) for name in node.inputs if name not in corrections)
        if (
            mixed.intersection(node.inputs)
            or (node.kind != "Clip" and masks.intersection(node.inputs))
            or (node.kind in JOINS and any(0 < peak * _APART < largest for peak in computed))
        ):
            steps.append(node)
            normalizes = node.kind in ("Div", "DIV") and node.inputs[1] in mixed
            if not (normalizes or node.kind in _CLEARS):
                mixed.update(filter(None, node.outputs))
    return steps
