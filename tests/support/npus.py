"""The NPUs under test: Qualcomm's, or its simulator, and OpenVINO's CPU in the place of Intel's."""

import numpy as np

from asyncnnfw import UnsupportedError
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._options import Device
from support import onnx_models
from support.engines import require
from support.needs import missing

HEXAGON = {"software_npu": True}
TABLE = np.random.default_rng(0).uniform(-1, 1, (50, 8)).astype(np.float32)


def need_hexagon():
    try:
        engine_named("onnxruntime").settings(Device("npu"), HEXAGON)
    except UnsupportedError as error:
        missing(f"no Hexagon NPU or simulator: {error}")


def on_npu(engine, monkeypatch):
    """A function that gives the options for an NPU, from more `engine_options`.

    OpenVINO has no simulator, so its CPU is named as the NPU, and is given only fixed shapes.
    """
    if engine == "onnxruntime":
        need_hexagon()
    else:
        require(engine)
        monkeypatch.setattr(engine_named(engine), "_find", lambda _: ("CPU", "a stand-in"))
    own = HEXAGON if engine == "onnxruntime" else {}
    return lambda **more: {"engine": engine, "device": "npu", "engine_options": own | more}


def encoder(longest=None):
    """From ids and an attention mask to each token's vector, and their sum over the mask.

    With `longest`, it adds a vector for each position, and so takes no more tokens than that.
    """
    node, shape = onnx_models.node, ["n", "length"]
    nodes = [node("Gather", "table ids", "words" if longest else "tokens")]
    weights = {"table": TABLE, "last": np.array([2]), "second": np.array([1])}
    if longest:
        nodes += [
            node("Shape", "ids", "length", start=1),
            node("Slice", "places first length", "own_places"),
            node("Add", "words own_places", "tokens"),
        ]
        weights |= {"places": np.zeros((longest, 8), np.float32), "first": np.array([0])}
    nodes += [
        node("Cast", "attention_mask", "mask", to=1),
        node("Unsqueeze", "mask last", "column"),
        node("Mul", "tokens column", "kept"),
        node("ReduceSum", "kept second", "total", keepdims=0),
    ]
    inputs = {"ids": (np.int64, shape), "attention_mask": (np.int64, shape)}
    return onnx_models.build(nodes, inputs, {"kept": [*shape, 8], "total": ["n", 8]}, weights)


def sentence(length, seed=0):
    ids = np.random.default_rng([length, seed]).integers(0, len(TABLE), (1, length))
    return {"ids": ids, "attention_mask": np.ones_like(ids)}


def assert_encoded(request, outputs):
    expected = TABLE[request["ids"]]
    np.testing.assert_allclose(outputs["kept"], expected, atol=2e-3)
    np.testing.assert_allclose(outputs["total"], expected.sum(1), atol=5e-2)


def assert_near(got, expected):
    """To within what float16 loses."""
    np.testing.assert_allclose(got, expected, atol=1e-2 * np.abs(expected).max())
