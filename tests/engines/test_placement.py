"""Arithmetic on shapes may stay on the CPU, and work on a request's values may not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import npus
from support.adapter import rows, runner
from support.gpus import need_gpu
from support.onnx_models import build, graph, node

from asyncnnfw import UnsupportedError, open_session
from asyncnnfw._models.rewrites.accelerating import accelerate
from asyncnnfw._models.source import mapped, read_model

MASK = (np.int64, ["n", "t"])


@pytest.fixture
def gpu():
    need_gpu("onnxruntime")
    return {"device": "gpu", "engine_options": {"software_gpu": True}, "batching": False}


@pytest.fixture(params=["gpu", "npu"])
def device(request, monkeypatch):
    if request.param == "gpu":
        return request.getfixturevalue("gpu")
    return npus.on_npu("onnxruntime", monkeypatch)() | {"batching": False}


def by_a_ramp(hardmax_of):
    """No accelerator has Hardmax. This model has one of the ramp, or one of x. No node is named."""
    nodes = [
        node("Shape", "x", "width", start=1),
        node("Squeeze", "width", "count"),
        node("Range", "zero count one", "steps"),
        node("Cast", "steps", "ramp", to=1),
        node("Hardmax", hardmax_of, "last"),
        node("Mul", "x last", "y"),
    ]
    return build(nodes, {"x": ["n", "t"]}, {"y": ["n", "t"]}, {"zero": 0, "one": 1})


@pytest.mark.asyncio
async def test_the_cpu_may_work_on_shapes_but_not_on_values(device):
    async with open_session(by_a_ramp("ramp"), **device) as session:
        npus.assert_near((await session.run(x := rows(2, 3)))[0], x * [0, 0, 1])
    with pytest.raises(UnsupportedError, match=r"would run Hardmax, which the \w+ provider lacks"):
        await open_session(by_a_ramp("x"), **device)


@pytest.mark.asyncio
async def test_a_gpu_may_not_leave_a_branch_that_works_on_values(gpu):
    def branch(kind):
        return graph([node(kind, "h", kind)], {}, {kind: ["n", 4]})

    nodes = [
        node("Relu", "x", "h"),
        node("Size", "x", "size"),
        node("Greater", "size four", "is_large"),
        node("If", "is_large", "y", then_branch=branch("Hardmax"), else_branch=branch("Neg")),
    ]
    with pytest.raises(UnsupportedError, match="Hardmax"):
        await open_session(build(nodes, {"x": ["n", 4]}, {"y": ["n", 4]}, {"four": 4}), **gpu)


def masked(places, shape):
    nodes = [
        node("Cast", "mask", "flags", to=9),
        node("GatherND", "flags places", "picked"),
        node("Where", "picked one zero", "y"),
    ]
    weights = {"places": np.array(places), "one": np.float32(1), "zero": np.float32(0)}
    return build(nodes, {"mask": MASK}, {"y": shape}, weights)


@pytest.mark.parametrize(
    ("places", "shape"),
    [
        ([[[0, 1], [1, 2]], [[1, 0], [0, 0]]], [2, 2]),
        ([[-1, -1], [0, -2], [-2, 2]], [3]),
        ([[1], [0], [-1]], [3, "t"]),
    ],
    ids=["places", "from the end", "whole rows"],
)
def test_the_rewritten_lookup_of_a_mask_gives_the_same(places, shape):
    model = masked(places, shape)
    rewritten = bytes(mapped(accelerate(read_model(model), ["GatherND"]).blob))
    assert b"GatherND" not in rewritten
    for bits in range(64):
        mask = (bits >> np.arange(6) & 1).reshape(2, 3)
        assert_array_equal(*(runner("onnxruntime", m)(mask)[0] for m in (rewritten, model)))


@pytest.mark.asyncio
async def test_a_mask_is_looked_up_on_the_device(device):
    mask = np.array([[1, 0, 1], [0, 0, 1]])
    model = masked([[0, 1], [1, 2], [0, 0]], [3])
    async with open_session(model, examples=[mask], **device) as session:
        npus.assert_near((await session.run(mask))[0], [0, 1, 1])


@pytest.mark.asyncio
async def test_a_gpu_finds_nan_by_itself(gpu):
    nodes = [node("IsNaN", "x", "bad"), node("Where", "bad zero x", "y")]
    model = build(nodes, {"x": ["n", 4]}, {"y": ["n", 4]}, {"zero": np.float32(0)})
    async with open_session(model, **gpu) as session:
        (y,) = await session.run(np.float32([[1, np.nan, -np.inf, 0]]))
    assert_allclose(y, [[1, 0, -np.inf, 0]])


def test_nodes_with_no_name_are_told_apart():
    nodes = [node("Shape", "x", "s"), node("Neg", "s", "t"), node("Neg", "x", "y")]
    source = read_model(build(nodes, {"x": ["n"]}, {"y": ["n"], "t": (np.int64, [1])}))
    allowed = accelerate(source, ()).settings["shape_nodes"].split("\n")
    assert "Neg ()" not in allowed and any(name.startswith("Neg (") for name in allowed)
