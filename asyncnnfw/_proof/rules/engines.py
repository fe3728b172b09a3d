"""Where an engine deviates from an operator's definition, so that its rule does not hold there.

The tests in tests/graphs find these, by running the rules against each engine.
"""

from collections.abc import Callable, Mapping

from asyncnnfw._proof.operation import Operation
from asyncnnfw._proof.values import Value

Deviates = Callable[[Operation, Value], object]
"""Takes a node whose rule has been applied, and its first result."""


def _always(op: Operation, result: Value) -> bool:
    return True


def _blends_other_axes(op: Operation, result: Value) -> bool:
    """Whether it is anything but an image whose last two axes are resized."""
    x = op.parameter(0)
    return op.attribute("mode", "nearest") != "nearest" and (
        x.rank != 4 or x.shape[1] != result.shape[1]
    )


def _is_odd_cubic(op: Operation, result: Value) -> bool:
    mode = op.attribute("mode", "nearest")
    return ("cubic" in mode or result.rank > 5) and _blends_other_axes(op, result)


def _has_computed_bounds(op: Operation, result: Value) -> bool:
    return any(value and not value.constant for value in op.inputs[1:])


# By engine, or by engine and kind of device. Seen with OpenVINO 2026.5, onert 1.30 and 1.31,
# LiteRT 2.4 and ONNX Runtime 1.32.
DEVIATIONS: Mapping[str, Mapping[str, Deviates]] = {
    "openvino": {
        "Resize": _is_odd_cubic,
        "Interpolate": _is_odd_cubic,
        "DFT": lambda op, _: op.node.version >= 20,  # It ignores the operand that gives the axis.
        "com.microsoft:FusedMatMul": lambda op, _: (
            op.attribute("transBatchA") or op.attribute("transBatchB")
        ),
    },
    "onert": {
        "BROADCAST_TO": _always,
        "FULLY_CONNECTED": lambda _, result: result.rank > 2,
        "GATHER": lambda op, _: op.attribute("batchDims"),
        "IF": _always,
        "SELECT": lambda op, result: op.parameter(0).rank < result.rank,
        "SPLIT_V": lambda op, result: _has_computed_bounds(op, result) or -1 in op.integers(1),
        "STRIDED_SLICE": _has_computed_bounds,
        "WHILE": _always,
    },
    "litert gpu": dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), lambda _, result: result.rank != 4),
    "onnxruntime gpu": {
        "Resize": lambda op, result: result.rank == 4 and _blends_other_axes(op, result)
    },
}

# These give a row that holds NaN one result when it is alone, and another in a batch.
UNSTEADY_ON_NAN = frozenset({"Hardmax", "LogSoftmax", "ReduceMax", "ReduceMin", "TopK", "TOPK_V2"})
