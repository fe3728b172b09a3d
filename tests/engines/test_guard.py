"""While it serves, an accelerator is compared with the CPU on each new shape and range."""

import asyncio

import numpy as np
import psutil
import pytest
from support import npus, tflite_models
from support.adapter import rows
from support.gpus import need_gpu
from support.npus import assert_near
from support.onnx_models import build, node

from asyncnnfw import BatchPolicy, InferenceError, InputError, compile_model, open_session
from asyncnnfw._engines import litert

pytestmark = pytest.mark.asyncio
SPEC, FOURS = ["n", 16], BatchPolicy(max_size=4)
BATCHING = pytest.mark.parametrize("batching", [FOURS, False], ids=["batched", "alone"])
TO_UNIT = [
    node("Mul", "x x", "squares"),
    node("ReduceSum", "squares one", "sum"),
    node("Sqrt", "sum", "norm"),
    node("Div", "x norm", "y"),
]


@pytest.fixture
def npu(monkeypatch):
    return npus.on_npu("onnxruntime", monkeypatch)


def normalizer(batch="n"):
    """Its sum of squares overflows float16 for a row whose norm is over 256."""
    return build(TO_UNIT, {"x": [batch, 16]}, {"y": [batch, 16]}, {"one": [1]})


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


async def failures(session, requests, expected):
    """Sends all at once, and says which failed. Each of the others must be right."""
    results = await asyncio.gather(*map(session.run, requests), return_exceptions=True)
    for request, result in zip(requests, results, strict=True):
        if isinstance(result, Exception):
            assert isinstance(result, InferenceError) and "differs from the CPU" in str(result)
        else:
            assert_near(result[0], expected(request))
    return [isinstance(result, Exception) for result in results]


@BATCHING
@pytest.mark.parametrize("isolation", ["process", "thread"])
async def test_only_the_requests_that_overflow_or_vanish_fail(npu, batching, isolation):
    scales = [1, 20, 100, 1, 1e-5, 5, 1000, 1]
    requests = [row[None] * np.float32(k) for row, k in zip(rows(8, 16), scales, strict=True)]
    options = npu() | {"batching": batching, "isolation": isolation}
    async with open_session(normalizer(), **options) as session:
        for _ in range(2):
            assert await failures(session, requests, unit) == [k not in (1, 5, 20) for k in scales]


async def test_a_model_that_is_fixed_at_several_rows_is_judged_row_by_row(npu):
    requests = [row[None] * (100 if i == 2 else 1) for i, row in enumerate(rows(6, 16))]
    async with open_session(normalizer(batch=4), **npu()) as session:
        assert await failures(session, requests, unit) == [i == 2 for i in range(6)]


async def test_one_callers_values_neither_vouch_for_anothers_nor_show_in_its_error(npu):
    """The first has the same least and largest value as the second, and does not overflow."""
    spike, flat = np.zeros((2, 1, 16), np.float32)
    spike[0, 0], flat[0, 1:] = 123.25, 123.25
    errors = []
    for others in [], [spike] * 40:
        async with open_session(normalizer(), batching=FOURS, **npu()) as session:
            assert not any(await failures(session, others, unit))
            runs = map(session.run, [*others[:3], flat])
            errors.append(str((await asyncio.gather(*runs, return_exceptions=True))[-1]))
    assert errors[0] == errors[1] and "may overflow" in errors[0]


async def test_a_range_in_which_only_some_rows_overflow_is_never_trusted(npu):
    random = np.random.default_rng(0)
    weights = random.normal(size=(16, 8)).astype(np.float32) * 30
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h h", "squares")]
    nodes.append(node("ArgMax", "squares", "y", axis=1, keepdims=0))
    model = build(nodes, {"x": SPEC}, {"y": (np.int64, ["n"])}, {"w": weights})
    requests = list(random.normal(0, 1.5, (120, 1, 16)).astype(np.float32))
    async with open_session(model, batching=FOURS, examples=[requests[0] / 8], **npu()) as session:
        failed = await failures(session, requests, lambda x: abs(x @ weights).argmax(1))
    assert 10 < sum(failed) < 100


async def test_a_token_that_overflows_shows_in_the_output(npu):
    table = np.random.default_rng(0).uniform(1, 1.1, (64, 16)).astype(np.float32)
    table[41] *= 300
    nodes = [node("Gather", "table ids", "x"), *TO_UNIT]
    model = build(nodes, {"ids": (np.int64, ["n"])}, {"y": SPEC}, {"table": table, "one": [1]})
    usual, odd = np.array([40]), np.array([41])
    async with open_session(model, batching=FOURS, examples=[usual], **npu()) as session:
        assert not any(await failures(session, [usual] * 40, lambda ids: unit(table[ids])))
        assert await failures(session, [odd, usual], lambda ids: unit(table[ids])) == [1, 0]


async def test_a_small_part_of_an_output_that_is_ruined_fails_its_request(npu):
    nodes = [*TO_UNIT, node("Concat", "x y", "both", axis=1)]
    model = build(nodes, {"x": SPEC}, {"both": ["n", 32]}, {"one": [1]})
    async with open_session(model, batching=FOURS, **npu()) as session:
        requests = [rows(1, 16), rows(1, 16) * 100]
        assert await failures(session, requests, lambda x: np.hstack([x, unit(x)])) == [0, 1]


async def test_a_model_for_which_no_request_can_be_made_up_is_guarded(npu):
    nodes = [node("Mul", "given k", "x"), *TO_UNIT]
    model = build(nodes, {"given": [1, 16], "k": []}, {"y": [1, 16]}, {"one": [1]})
    requests = [[rows(1, 16), np.array(k, np.float32)] for k in (1, 100)]
    async with open_session(model, **npu()) as session:
        assert await failures(session, requests, lambda request: unit(request[0])) == [0, 1]


async def test_a_compiled_model_is_guarded(npu, tmp_path):
    await compile_model(normalizer(), tmp_path / "m.onnx", batching=FOURS, **npu())
    async with open_session(tmp_path / "m.onnx", **npu()) as session:
        assert await failures(session, [rows(1, 16), rows(1, 16) * 100], unit) == [0, 1]


async def test_a_model_that_the_cpu_cannot_run_still_refuses_what_float16_cannot_hold(
    npu, tmp_path
):
    await compile_model(normalizer(), tmp_path / "m.onnx", batching=False, **npu())
    (tmp_path / "m.onnx.parts").unlink()
    async with open_session(tmp_path / "m.onnx", **npu()) as session:
        assert await failures(session, [rows(1, 16)], unit) == [0]
        with pytest.raises(InputError, match="'x' holds a value beyond 65504"):
            await session.run(rows(1, 16) * 1e5)


async def test_a_mask_beyond_float16_passes_where_the_answer_is_right(npu):
    nodes = [
        node("Max", "mask least", "bias"),
        node("Add", "x bias", "z"),
        node("Softmax", "z", "y"),
    ]
    model = build(nodes, {"x": SPEC, "mask": SPEC}, {"y": SPEC}, {"least": np.float32(-100)})
    mask = np.float32([[0] * 4 + [-1e9] * 12])
    async with open_session(model, batching=FOURS, **npu()) as session:
        assert_near((await session.run([0 * mask, mask]))[0], (mask == 0) / 4)


def tflite_squares():
    graph = tflite_models.Graph()
    x = graph.input("x", (1, 16))
    graph.op("MUL", [x, x], [graph.output("y", (1, 16))], "MulOptions")
    return tflite_models.build(graph)


@pytest.mark.parametrize("device", ["gpu", "npu"])
async def test_litert_is_guarded(device, monkeypatch, tmp_path):
    """It has no simulator, so its GPU in float16 also stands in for an NPU."""
    need_gpu("litert")
    options = {"software_gpu": True, "precision": "float16"}
    if device == "npu":
        options["npu_dispatch"], real = tmp_path, litert.ENGINE.settings
        on_gpu = {"npu": {"device": "gpu"}, "cpu": {}}
        monkeypatch.setattr(litert.ENGINE, "settings", lambda d, o: real(d, o) | on_gpu[d.kind])
    async with open_session(tflite_squares(), device=device, engine_options=options) as session:
        requests = [rows(1, 16) * k for k in (1, 1000, 20)]
        assert await failures(session, requests, np.square) == [0, 1, 0]


async def test_an_integer_that_webgpu_would_cut_short_fails_its_request():
    need_gpu("onnxruntime", provider="WebGPU")
    nodes = [node("Cast", "x", "floats", to=1), node("Abs", "floats", "y")]
    model = build(nodes, {"x": (np.int64, ["n", 2])}, {"y": ["n", 2]})
    options = {"software_gpu": True, "provider": "WebGPU"}
    async with open_session(model, device="gpu", batching=FOURS, engine_options=options) as session:
        requests = [np.array([[1, n]]) for n in (5, 2**32 + 5, -70_000)]
        assert await failures(session, requests, abs) == [0, 1, 0]


async def test_steady_traffic_needs_no_cpu_and_closing_ends_its_process(npu):
    def started():
        return set(psutil.Process().children()) - before

    before, requests = set(psutil.Process().children()), [rows(1, 16)] * 40
    async with open_session(normalizer(), batching=False, **npu()) as session:
        await failures(session, requests, unit)
        (cpu,) = (p for p in started() if not any("Qnn" in m.path for m in p.memory_maps()))
        cpu.kill()  # It would be replaced if it were asked.
        assert not any(await failures(session, requests, unit))
        assert len(started() - {cpu}) == 1
        assert await failures(session, [requests[0] * 2], unit) == [0]
        assert len(started() - {cpu}) == 2
    assert not started()
