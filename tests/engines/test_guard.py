"""While it serves, an accelerator is compared with the CPU on each new shape and range."""

import asyncio
from contextlib import suppress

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


@pytest.mark.parametrize(
    ("kind", "other", "values"),
    [("Equal", "seven", [2**40 + 5, 2**40 + 7]), ("Mul", "x", [40_000, 50_000])],
)
async def test_no_row_vouches_for_an_integer_that_may_wrap_on_the_gpu(kind, other, values):
    need_gpu("onnxruntime", provider="WebGPU")
    nodes = [node(kind, f"x {other}", "result"), node("Cast", "result", "y", to=1)]
    model = build(nodes, {"x": (np.int64, ["n", 1])}, {"y": ["n", 1]}, {"seven": np.int64(7)})
    options = {"software_gpu": True, "provider": "WebGPU"}
    expected = np.square if kind == "Mul" else lambda x: 1.0 * (x == 7)
    async with open_session(model, device="gpu", batching=FOURS, engine_options=options) as session:
        for value, fails in zip(values, [False, True], strict=True):
            assert await failures(session, [np.array([[value]])], expected) == [fails]


async def test_a_feature_that_grows_is_compared_though_its_row_is_of_the_usual_size(npu):
    gains = np.float32([1] * 8 + [300] * 8)
    nodes = [node("Mul", "x gains", "h"), node("Mul", "h h", "squares")]
    nodes.append(node("ArgMax", "squares", "y", axis=1, keepdims=0))
    model = build(nodes, {"x": SPEC}, {"y": (np.int64, ["n"])}, {"gains": gains})
    usual = np.float32([[2, 3] + [0] * 14])
    async with open_session(model, batching=FOURS, examples=[usual], **npu()) as session:
        assert not any(await failures(session, [usual] * 40, lambda x: x.argmax(1)))
        requests = [np.roll(usual, 8), usual]
        assert await failures(session, requests, lambda x: x.argmax(1)) == [1, 0]


async def test_an_int8_weight_does_not_turn_off_the_watch_for_overflow(npu):
    nodes = [node("DequantizeLinear", "q step", "w"), node("MatMul", "given w", "x"), *TO_UNIT]
    weights = {"q": np.eye(16, dtype=np.int8) * 100, "step": np.float32(0.015), "one": [1]}
    async with open_session(
        build(nodes, {"given": SPEC}, {"y": SPEC}, weights), **npu()
    ) as session:
        with suppress(InferenceError):  # Its error is about what int8 allows.
            await session.run(np.full((1, 16), 65, np.float32))
        assert await failures(session, [np.full((1, 16), 127, np.float32)], unit) == [1]


async def test_a_lone_value_of_one_sign_is_judged_by_its_own_size(npu):
    nodes = [*TO_UNIT[:3], node("Reciprocal", "norm", "y")]
    async with open_session(build(nodes, {"x": SPEC}, {"y": ["n", 1]}, {"one": [1]}), **npu()) as s:
        requests = [np.full((1, 16), k, np.float32) for k in (1, 1000)]
        assert await failures(s, requests, lambda x: 0.25 / x[:, :1]) == [0, 1]


async def test_what_is_not_finite_on_the_cpu_may_not_become_a_plain_number(npu):
    model = build([node("Log", "x", "y")], {"x": ["n", 2]}, {"y": ["n", 2]})
    async with open_session(model, batching=FOURS, **npu()) as session:
        requests = [np.float32([[2, value]]) for value in (3, 0, -1)]
        assert await failures(session, requests, np.log) == [0, 1, 1]


@pytest.mark.parametrize("shape", [(1, 32), (40, 1)])
async def test_one_wrong_label_among_many_fails_its_request(npu, shape):
    nodes = [node("Mul", "x x", "squares"), node("ArgMax", "squares", "y", axis=-1, keepdims=0)]
    model = build(nodes, {"x": ["n", shape[1], 4]}, {"y": (np.int64, ["n", shape[1]])})
    usual = np.tile(np.float32([1, 2, 3, 4]), (*shape, 1))
    odd = usual.copy()
    odd[0, 0] *= 3000
    async with open_session(model, batching=False, **npu()) as session:
        assert await failures(session, [usual, odd], lambda x: x.argmax(-1)) == [0, 1]


@pytest.mark.parametrize("outputs", ["y", "y best", "label", "label scores", "least"])
async def test_a_near_tie_fails_no_request(npu, outputs):
    """Ids cannot be jittered, so scores must decide. For an ArgMin there are none."""
    table = np.random.default_rng(0).normal(size=(60, 50)).astype(np.float32)
    table[:, 1] = 5 + table[:, 1] / 10
    table[4:, 2], table[4:, 3] = table[4:, 1] + 1e-4, table[4:, 1] - 1e-4  # Equal in float16.
    by_id, first = outputs != "least", outputs.split()[0]
    nodes = [node("Gather", "table x", "scores") if by_id else node("Neg", "x", "scores")]
    if first == "y":
        nodes.append(node("TopK", "scores k", "best y"))
    else:
        nodes.append(node("ArgMax" if by_id else "ArgMin", "scores", first, axis=1, keepdims=0))
    specs = {"y": (np.int64, ["n", 5]), "best": ["n", 5], "scores": ["n", 50]}
    specs = {name: specs.get(name, (np.int64, ["n"])) for name in outputs.split()}
    given = (np.int64, ["n"]) if by_id else ["n", 50]
    model = build(nodes, {"x": given}, specs, {"table": table, "k": [5]})
    requests = list(np.arange(60)[:, None] if by_id else table[:, None])
    async with open_session(model, batching=FOURS, examples=requests[:4], **npu()) as session:
        results = await asyncio.gather(*map(session.run, requests))
    labels = np.array([result[0].flat[0] for result in results])
    assert set(labels) <= {1, 2, 3} and (labels != table.argmax(1)).any()


async def test_a_padded_tagger_passes_its_near_ties_and_not_its_overflows(npu):
    table = np.float32([[1, 2, 3, 4], [1, 2, 4, 4.0002], [3e3, 6e3, 9e3, 12e3]])
    nodes = [node("Gather", "table ids", "x"), node("Mul", "x x", "squares")]
    nodes.append(node("ArgMax", "squares", "y", axis=-1, keepdims=0))
    ids = np.int64, ["n", "length"]
    model = build(nodes, {"ids": ids}, {"y": ids}, {"table": table})
    plain, tie, wrong = (np.array([[0] * 24 + [last]]) for last in range(3))
    async with open_session(model, batching=FOURS, examples=[plain], **npu()) as session:
        results = await asyncio.gather(*map(session.run, [tie, wrong]), return_exceptions=True)
    assert results[0][0].tolist() == [[3] * 24 + [2]] and isinstance(results[1], InferenceError)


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
