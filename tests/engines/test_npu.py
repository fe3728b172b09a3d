"""Serving on an NPU, which compiles the model for each shape. See support/npus.py for which."""

import asyncio
import os
import signal

import numpy as np
import psutil
import pytest
from support import npus, onnx_models, tflite_models
from support.adapter import in_new_process, rows
from support.dense_reference import dense_reference
from support.needs import corpus, corpus_cases
from support.npus import assert_encoded, assert_near, encoder, sentence
from support.onnx_models import build, node

from asyncnnfw import BatchPolicy, InferenceError, InputError, UnsupportedError, open_session
from asyncnnfw._engines import litert
from asyncnnfw._engines.gpus import npu_drivers

pytestmark = pytest.mark.asyncio
hexagon_only = pytest.mark.parametrize("npu", ["onnxruntime"], indirect=True)
FOURS = BatchPolicy(max_size=4)


@pytest.fixture(params=["onnxruntime", "openvino"])
def npu(request, monkeypatch):
    return npus.on_npu(request.param, monkeypatch)


async def check_rows(session, count, width=16):
    x = rows(count, width)
    results = await asyncio.gather(*(session.run(row[None]) for row in x))
    assert_near(np.concatenate([y for (y,) in results]), dense_reference(x))


@pytest.mark.parametrize("batch", ["n", None, 1], ids=["named", "unnamed", "fixed"])
async def test_requests_share_batches_of_a_few_sizes(npu, batch):
    async with open_session(onnx_models.dense(batch=batch), **npu()) as session:
        assert session.inputs[0].shape == (1 if batch == 1 else None, 16)
        assert (session.batching.max_size, session.batching.evidence) == (16, "proved")
        await check_rows(session, 100)
        assert session.stats().batches < 50
        for count in 2, 7, 37:
            assert_near((await session.run(x := rows(count, 16)))[0], dense_reference(x))


async def test_lengths_are_padded_up_to_a_few_and_trimmed_again(npu):
    options = npu(lengths=[8, 24])
    async with open_session(encoder(), batching=FOURS, **options) as session:
        assert_encoded(request := sentence(5), await session.run(request))
        assert session.stats().padding_share == pytest.approx(3 / 8)
        requests = [sentence(length) for length in [*range(1, 25), 30]]
        for request, outputs in zip(
            requests, await asyncio.gather(*map(session.run, requests)), strict=True
        ):
            assert_encoded(request, outputs)
        assert session.stats().batches < 20


@hexagon_only  # OpenVINO 2026.5's CPU does not notice that this model is given too many tokens.
@pytest.mark.parametrize("longest", [20, 40])
async def test_a_request_runs_at_its_own_length_where_the_next_is_too_long(npu, longest):
    async with open_session(encoder(longest), batching=FOURS, **npu()) as session:
        assert session.batching.reason is None
        assert_encoded(request := sentence(longest - 3), await session.run(request))
        with pytest.raises(InferenceError, match=rf"cannot compile .* \(1, {longest + 1}\)"):
            await session.run(sentence(longest + 1))
        assert_encoded(request := sentence(3), await session.run(request))


@hexagon_only
async def test_a_length_that_was_asked_for_must_work(npu):
    """The proof finds how long a row may be. Without it, only the device can tell."""
    async with open_session(encoder(40), batching=FOURS, **npu(lengths=[64])) as session:
        await session.run(sentence(40))
    trusted = BatchPolicy(max_size=4, pad=0, verify=False)
    with pytest.raises(UnsupportedError, match="length 64"):
        await open_session(encoder(40), batching=trusted, **npu(lengths=[64]))


@pytest.mark.parametrize("lengths", [5, [0], [1.5], list(range(1, 10))], ids=str)
async def test_bad_lengths_are_refused(npu, lengths):
    with pytest.raises(InputError, match="lengths must be"):
        await open_session(encoder(), **npu(lengths=lengths))


async def test_a_bad_index_fails_only_its_own_request(npu):
    async with open_session(encoder(), batching=FOURS, **npu()) as session:
        requests = [sentence(6, seed) for seed in range(4)]
        requests[1]["ids"][0, 2], requests[2]["ids"][0, 0] = 50, 2**32 + 1
        results = await asyncio.gather(*map(session.run, requests), return_exceptions=True)
        assert [isinstance(result, InputError) for result in results] == [0, 1, 1, 0]
        assert_encoded(requests[0], results[0])
        assert_encoded(requests[3], results[3])


@hexagon_only
@pytest.mark.parametrize("lengths", [[8], [32]], ids=["found while serving", "found at open"])
async def test_a_batch_that_the_npu_gets_wrong_runs_row_by_row(npu, lengths):
    """QNN 2.7 gets this wrong from the second row on at 32 tokens, and right at 8."""
    words, places = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    nodes = [
        node("Gather", "words ids", "tokens"),
        node("Shape", "ids", "length", start=1),
        node("Slice", "places zero length one", "own_places"),
        node("Add", "tokens own_places", "sum"),
        node("LayerNormalization", "sum scale", "y"),
    ]
    weights = {"words": words, "places": places[None], "scale": np.ones(64, np.float32)}
    weights |= {"zero": np.array([0]), "one": np.array([1])}
    model = build(nodes, {"ids": (np.int64, ["n", "length"])}, {"y": ["n", "length", 64]}, weights)
    options = npu(lengths=lengths)
    async with open_session(model, batching=BatchPolicy(max_size=4, pad=0), **options) as session:
        if lengths == [32]:
            assert not session.batching.enabled
            assert "gets a batch of 4 rows of length 32 wrong" in session.batching.reason
        else:
            assert (session.batching.enabled, session.batching.reason) == (True, None)
        for seed in range(2):
            ids = np.random.default_rng(seed).integers(0, 64, (4, 30))
            sums = words[ids] + places[:30]
            expected = (sums - sums.mean(2, keepdims=True)) / sums.std(2, keepdims=True)
            assert_near((await session.run(ids))[0], expected)
        assert session.stats().padding_share == pytest.approx(2 / 32)


async def test_rows_that_run_singly_are_still_padded(npu):
    options = npu(lengths=[8])
    async with open_session(encoder(), batching=BatchPolicy(max_size=1), **options) as session:
        assert (session.batching.enabled, session.batching.reason) == (False, "max_size is 1")
        assert_encoded(request := sentence(6), await session.run(request))
        assert session.stats().padding_share == pytest.approx(2 / 8)


async def test_rows_that_affect_each_other_never_share_a_batch(npu):
    model = build([node("Softmax", "x", "y", axis=0)], {"x": ["n", 4]}, {"y": ["n", 4]})
    async with open_session(model, **npu()) as session:
        assert "Softmax" in session.batching.reason
        requests = [rows(count, 4) for count in (1, 3, 3, 1)]
        for x, (y,) in zip(
            requests, await asyncio.gather(*map(session.run, requests)), strict=True
        ):
            assert_near(y, np.exp(x) / np.exp(x).sum(0))


async def test_both_devices_serve_a_mixed_pool(npu):
    options = npu(lengths=[16]) | {"device": ["npu", "cpu"], "workers": 2, "batching": FOURS}
    async with open_session(encoder(), **options) as session:
        requests = [sentence(1 + i % 16, i) for i in range(200)]
        while not all(device.completed > 8 for device in session.stats().devices.values()):
            results = await asyncio.gather(*map(session.run, requests))
            for request, outputs in zip(requests, results, strict=True):
                assert_encoded(request, outputs)
        assert all(device.batching.enabled for device in session.stats().devices.values())


async def test_it_serves_in_a_process_of_its_own_and_outlives_that(npu):
    before = set(psutil.Process().children())
    options = npu() | {"isolation": "process", "batching": FOURS}
    async with open_session(onnx_models.dense(), **options) as session:
        await check_rows(session, 20)
        children = set(psutil.Process().children()) - before
        assert len(children) == 2  # The other has the model on the CPU, to compare with.
        for child in children:
            os.kill(child.pid, signal.SIGKILL)
        await check_rows(session, 20)
        assert session.stats().crashes == 1


@pytest.mark.parametrize("npu", ["openvino"], indirect=True)
async def test_openvino_fixes_the_shapes_of_a_tflite_model_too(npu):
    async with open_session(tflite_models.dense(), **npu()) as session:
        assert session.batching.max_size == 16
        await check_rows(session, 40)


async def test_litert_has_few_sizes_with_its_cpu_in_the_place_of_an_npu(monkeypatch, tmp_path):
    real = litert.ENGINE.settings
    monkeypatch.setattr(litert.ENGINE, "settings", lambda *given: real(*given) | {"device": "cpu"})
    options = {"device": "npu", "engine_options": {"npu_dispatch": tmp_path}}
    async with open_session(tflite_models.dense(), **options) as session:
        assert (session.engine, session.batching.max_size) == ("litert", 16)
        await check_rows(session, 40)


async def test_accepting_a_simulator_never_accepts_the_cpu():
    if npu_drivers():
        pytest.skip("this machine has an NPU")
    with pytest.raises(UnsupportedError, match="litert: there is no Intel NPU"):
        await open_session(tflite_models.dense(), device="npu", engine_options=npus.HEXAGON)


@hexagon_only
async def test_the_npu_does_the_work(npu):
    """The CPU would keep this difference, which float16 cannot hold."""
    x = np.full((1, 4), 1 + 2**-14, np.float32)
    async with open_session(onnx_models.add(), batching=False, **npu()) as session:
        assert np.all(np.abs((await session.run([x, x]))[0] - 2) < 2**-16)


@hexagon_only
@pytest.mark.parametrize("more", [{}, {"accept_mismatch": True}], ids=str)
@pytest.mark.parametrize("batching", [False, BatchPolicy(max_size=2)], ids=["alone", "batched"])
async def test_the_cpu_helps_only_when_asked_and_never_takes_everything(npu, more, batching):
    def opened(nodes, **options):
        model = build(nodes, {"x": ["n", 2, 2]}, {"y": ["n"]})
        return open_session(model, batching=batching, **npu(**more, **options))

    partly = [node("Add", "x x", "z"), node("Det", "z", "y")]
    with pytest.raises(UnsupportedError, match=r"Det, which the QNN .*cpu_fallback"):
        await opened(partly)
    async with opened(partly, cpu_fallback=True) as session:
        assert_near((await session.run(np.eye(2, dtype="f4")[None]))[0], [4])
    with pytest.raises(UnsupportedError, match="every operator to the CPU: Det"):
        await opened([node("Det", "x", "y")], cpu_fallback=True)


@hexagon_only
async def test_the_defaults_of_optional_inputs_are_compiled_in(npu):
    two, spec = np.full(4, 2, np.float32), ["n", 4]
    model = build([node("Mul", "x k", "y")], {"x": spec, "k": [4]}, {"y": spec}, {"k": two})
    async with open_session(model, batching=False, **npu()) as session:
        assert_near((await session.run(x := rows(1, 4)))[0], 2 * x)
        with pytest.raises(InputError, match="optional inputs"):
            await session.run({"x": x, "k": two})


@hexagon_only
async def test_a_trained_model_labels_its_digits(npu):
    cases = corpus_cases("mnist.onnx")
    async with open_session(corpus("models", "mnist.onnx"), batching=FOURS, **npu()) as session:
        assert session.batching.enabled
        results = await asyncio.gather(*(session.run(inputs) for inputs, _, _ in cases))
    for (y,), (_, (expected,), _) in zip(results, cases, strict=True):
        assert_near(y, expected)


@hexagon_only
@pytest.mark.parametrize("embedded", [0, 1])
async def test_a_context_that_onnx_runtime_is_asked_for_is_written_once(npu, tmp_path, embedded):
    path = tmp_path / "context.onnx"
    config = {"ep.context_enable": 1, "ep.context_file_path": str(path)}
    options = npu(session_config=config | {"ep.context_embed_mode": embedded})
    async with open_session(onnx_models.dense(batch=1), batching=FOURS, **options) as session:
        await check_rows(session, 8)
    with pytest.raises(InputError, match="will not write over"):
        await open_session(onnx_models.dense(batch=1), **options)
    async with open_session(path, **npu()) as session:
        await check_rows(session, 8)


@hexagon_only
async def test_it_works_beside_the_stock_binding(npu):
    in_new_process(
        f"""
        import asyncnnfw.sync, onnxruntime, onnxruntime_qnn
        from support import npus, onnx_models
        onnxruntime.register_execution_provider_library("QNN", onnxruntime_qnn.get_library_path())
        with asyncnnfw.sync.open_session(onnx_models.dense(), batching=False, **{npu()}) as session:
            npus.assert_near(session.run(x := rows(1, 16))[0], onnx_models.dense_reference(x))
        """
    )


@hexagon_only
async def test_a_float_beyond_float16_is_refused_unless_that_is_accepted(npu):
    model = build(
        [node("Mul", "x k", "y")], {"x": ["n", 2]}, {"y": ["n", 2]}, {"k": np.float32(1e-3)}
    )
    largest, beyond = np.float32([[65504, -65504]]), np.float32([[1, -2e5]])
    async with open_session(model, batching=FOURS, **npu()) as session:
        runs = map(session.run, [largest, beyond, largest])
        first, refused, last = await asyncio.gather(*runs, return_exceptions=True)
    assert isinstance(refused, InputError)
    assert "'x' holds a value beyond 65504" in str(refused)
    assert_near(np.concatenate([*first, *last]), np.concatenate([largest, largest]) / 1000)
    accepting = npu(accept_mismatch=True)
    async with open_session(model, batching=False, **accepting) as session:
        assert (await session.run(beyond))[0].shape == (1, 2)
