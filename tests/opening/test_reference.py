"""An accelerator's answers are compared with the CPU's before it serves."""

import logging

import numpy as np
import pytest
from support import npus, onnx_models
from support.adapter import rows
from support.needs import missing
from support.onnx_models import build, node

from asyncnnfw import TensorInfo, UnsupportedError, open_session
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._models.source import read_model
from asyncnnfw._options import Device
from asyncnnfw._trials.comparison import FLOAT16, FLOAT32, INT8, compare
from asyncnnfw._trials.devices import tolerance_for

SPEC = ["n", 4]


@pytest.fixture
def npu(monkeypatch):
    return npus.on_npu("onnxruntime", monkeypatch)


def by_way_of(factor):
    """y = x, through squares of x * factor, which overflow float16 unless x is small."""
    nodes = [node("Mul", "x k", "a"), node("Mul", "a a", "b"), node("Sqrt", "b", "c")]
    return build(
        [*nodes, node("Div", "c k", "y")], {"x": SPEC}, {"y": SPEC}, {"k": np.float32(factor)}
    )


@pytest.mark.asyncio
@pytest.mark.parametrize("batching", [True, False])
async def test_an_npu_that_overflows_is_refused_unless_that_is_accepted(npu, batching):
    with pytest.raises(UnsupportedError, match=r"npu differs .* float16 .* 'y': .*accept_mismatch"):
        await open_session(by_way_of(1e4), batching=batching, **npu())
    options = npu(accept_mismatch=True)
    async with open_session(by_way_of(1e4), batching=batching, **options) as session:
        assert (await session.run(np.ones((1, 4), np.float32)))[0].max() < 0.5


@pytest.mark.asyncio
async def test_the_examples_decide_where_there_are_some(npu):
    small, large = (np.full((1, 4), value, np.float32) for value in (0.01, 1))
    async with open_session(by_way_of(1e4), batching=False, examples=[small], **npu()) as session:
        npus.assert_near((await session.run(small))[0], small)
    with pytest.raises(UnsupportedError, match="on the examples, npu differs"):
        await open_session(by_way_of(1e4), examples=[small, small, large], **npu())


@pytest.mark.asyncio
async def test_random_outputs_are_left_out(monkeypatch):
    nodes = [node("RandomUniformLike", "x", "noise"), node("Relu", "x", "y")]
    model = build(nodes, {"x": SPEC}, {"noise": SPEC, "y": SPEC})
    options = npus.on_npu("onnxruntime", monkeypatch)(cpu_fallback=True)
    async with open_session(model, batching=False, **options) as session:
        npus.assert_near((await session.run(x := rows(1, 4)))["y"], np.maximum(x, 0))


@pytest.mark.asyncio
async def test_the_log_says_when_nothing_could_be_compared(npu, caplog):
    model = build([node("Mul", "x k", "y")], {"x": [1, 4], "k": []}, {"y": [1, 4]})
    with caplog.at_level(logging.WARNING, "asyncnnfw"):
        await (await open_session(model, batching=False, **npu())).aclose()
    assert "npu is not compared with the CPU" in caplog.text


@pytest.mark.asyncio
async def test_webgpus_default_layout_is_refused():
    options = {"software_gpu": True, "provider": "WebGPU"}
    try:
        engine_named("onnxruntime").settings(Device("gpu"), options)
    except UnsupportedError as error:
        missing(f"no GPU: {error}")
    weights = np.random.default_rng(0).normal(size=(8, 129, 3)).astype(np.float32)
    nodes = [node("Conv", "x w", "y", pads=[1, 1])]
    model = build(nodes, {"x": [1, 129, 4]}, {"y": [1, 8, 4]}, {"w": weights})

    def opened(**more):
        chosen = {"device": "gpu", "engine": "onnxruntime", "batching": False}
        return open_session(model, engine_options=options | more, **chosen)

    await (await opened()).aclose()
    with pytest.raises(UnsupportedError, match="gpu differs from the CPU by more than float32"):
        await opened(provider_options={"preferredLayout": "NHWC"})


def differs(expected, got, precision):
    expected, got = np.asarray(expected), np.asarray(got)
    info = TensorInfo(name="y", shape=expected.shape, dtype=expected.dtype)
    return compare([[expected]], [[got]], [info], precision) is not None


def test_each_precision_allows_its_own_rounding_and_no_fault():
    x = rows(8, 100)
    halved, stepped = x.astype(np.float16).astype(np.float32) * 1.005, np.round(x * 4) / 4
    assert [differs(x, halved, p) for p in (FLOAT32, FLOAT16, INT8)] == [True, False, False]
    assert not differs(x, stepped, INT8)
    for precision in FLOAT32, FLOAT16, INT8:
        assert differs(x, x[::-1], precision)
        assert differs(x, np.where(x == x.max(), np.nan, x), precision)
        assert differs(x, x[:4], precision)
    assert differs(x, np.where(x == x.max(), 0, x), FLOAT16)


def test_a_close_call_may_change_a_label_but_not_most():
    assert not differs([3], [4], FLOAT32)
    assert not differs([1, 2, 3, 4], [1, 2, 4, 3], FLOAT32)
    assert differs([1, 2, 3, 4], [0, 0, 0, 0], FLOAT32)


@pytest.mark.parametrize(("kind", "expected"), [("f4", FLOAT32), ("f2", FLOAT16), ("i1", INT8)])
def test_the_models_own_weights_can_lower_the_precision(kind, expected):
    nodes = [node("Cast", "w", "wide", to=1), node("Mul", "x wide", "y")]
    model = build(nodes, {"x": SPEC}, {"y": SPEC}, {"w": np.ones(4, kind)})
    assert tolerance_for(read_model(model), device_halves=False) is expected
    assert tolerance_for(read_model(onnx_models.add()), device_halves=True) is FLOAT16
