"""An accelerator's answers are compared with the CPU's before it serves."""

from functools import partial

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
from asyncnnfw._runtime.batches import device_difference
from asyncnnfw._trials.comparison import FLOAT16, FLOAT32, INT8, compare, rule_for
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
async def test_a_single_wrong_label_fails_the_comparison(npu):
    nodes = [node("Mul", "x k", "a"), node("Mul", "a a", "b")]
    nodes.append(node("ArgMax", "b", "y", axis=1, keepdims=0))
    model = build(nodes, {"x": SPEC}, {"y": (np.int64, ["n"])}, {"k": np.float32(1e3)})
    right, wrong = np.float32([[0.1, 0.2, 0, 0]]), np.float32([[1, 2, 3, 1]])
    await (await open_session(model, examples=[right], **npu())).aclose()
    with pytest.raises(UnsupportedError, match="'y': it differs in 1 of 4 places"):
        await open_session(model, examples=[right, right / 2, right / 3, wrong], **npu())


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


def test_labels_are_counted_over_all_the_requests():
    def differ(changed, count):
        info = TensorInfo(name="y", shape=(1,), dtype=np.int64)
        got = [[np.array([i < changed], np.int64)] for i in range(count)]
        return compare([[np.zeros(1, np.int64)]] * count, got, [info], FLOAT16) is not None

    assert differ(1, 1) and differ(1, 8) and differ(6, 100)
    assert not differ(0, 8) and not differ(5, 100)


def test_values_are_compared_where_shapes_differ():
    x = rows(20, 6)
    for precision in FLOAT32, FLOAT16, INT8:
        assert differs(x, x.T, precision)
        assert differs(x[:7], x[:7].T, precision)
        assert differs(x, -x[:19], precision)
        assert not differs(x, x[:19], precision)  # One thing fewer was found.


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("precision", [FLOAT32, FLOAT16], ids=lambda each: each.name)
def test_each_part_of_an_output_is_judged_by_its_own_size(axis, precision):
    random = np.random.default_rng(0)
    pixels, scores = random.uniform(0, 640, (4, 9, 9)), random.uniform(0, 1, (1, 9, 9))
    both, ruined = (
        np.moveaxis(np.vstack([pixels, part]), 0, axis).astype(np.float32)
        for part in (scores, 1 - scores)
    )
    assert differs(both, ruined, precision)
    assert not differs(both, both * np.float32(1.001), precision)


def test_one_score_beside_a_box_is_known_by_the_other_requests():
    results = [[np.float32([[50 * k, 90, 300, 200, k / 8]])] for k in range(1, 5)]
    ruined = [*results[:3], [results[3][0] * np.float32([1, 1, 1, 1, 0])]]
    info = TensorInfo(name="y", shape=(None, 5), dtype=np.float32)
    assert compare(results, ruined, [info], FLOAT16) == "output 'y': a value of 0.5 becomes 0"


def test_an_output_that_is_always_tiny_has_no_floor_to_hide_under():
    x = rows(1, 16) * np.float32(1e-6)
    assert differs(x, 0 * x, FLOAT16)


@pytest.mark.parametrize("width", [1, 2, 3, 10, 384])
@pytest.mark.parametrize("size", [1, 10, 1000])
def test_values_that_are_small_by_chance_inherit_the_rounding_of_the_others(width, size):
    random = np.random.default_rng(width)
    values, noise = random.normal(0, size, (2, 500, 1, width)).astype(np.float32)
    rule = rule_for(FLOAT16, TensorInfo(name="y", shape=(1, width), dtype="f4"), values[:4])
    assert not any(map(partial(device_difference, rule), values, values + noise / 500))


@pytest.mark.parametrize(("kind", "expected"), [("f4", FLOAT32), ("f2", FLOAT16), ("i1", INT8)])
def test_the_models_own_weights_can_lower_the_precision(kind, expected):
    nodes = [node("Cast", "w", "wide", to=1), node("Mul", "x wide", "y")]
    model = build(nodes, {"x": SPEC}, {"y": SPEC}, {"w": np.ones(4, kind)})
    assert tolerance_for(read_model(model), device_halves=False) is expected
    assert tolerance_for(read_model(onnx_models.add()), device_halves=True) is FLOAT16
