"""The graph says from what size an integer input can wrap on a device that has only 32 bits."""

import math

import numpy as np
import pytest
from support.onnx_models import build, node

from asyncnnfw import TensorInfo
from asyncnnfw._models.source import read_model
from asyncnnfw._opening.wrapping import input_limits

ANY, TYPES = 2**31, {"ids": np.int64, "mask": np.int64, "floats": np.float32}
CONSTANTS = {"table": np.ones((4, 2), "f4"), "zero": [0], "end": [2**63 - 1], "large": [2**40]}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("Gather", "table ids", "y")], [ANY, ANY, math.inf]),
        ([node("Slice", "ids zero end", "y")], [ANY, ANY, math.inf]),
        ([node("Mul", "ids ids", "y")], [2**15 + 1, ANY, math.inf]),
        ([node("Mul", "ids mask", "y")], [2**15 + 1, 2**15 + 1, math.inf]),
        ([node("Add", "ids ids", "y")], [2**29, ANY, math.inf]),
        ([node("CumSum", "mask zero", "a"), node("Mul", "a mask", "y")], [ANY, 33, math.inf]),
        ([node("Equal", "ids large", "y")], [0, 0, 0]),
        ([node("Cast", "floats", "y", to=7)], [0, 0, 0]),
        ([node("Pow", "ids ids", "y")], [0, 0, 0]),
        ([node("Shape", "ids", "a"), node("Mul", "a a", "y")], [ANY, ANY, math.inf]),
    ],
)
def test_each_input_gets_the_size_from_which_it_is_always_compared(nodes, expected):
    model = build(nodes, {k: (t, ["n"]) for k, t in TYPES.items()}, {"y": ["n"]}, CONSTANTS)
    infos = [TensorInfo(name=name, shape=(None,), dtype=dtype) for name, dtype in TYPES.items()]
    assert input_limits(read_model(model), infos) == expected
