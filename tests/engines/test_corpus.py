"""Public models give their recorded results under load, on every engine that can run them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.engines import require
from support.needs import corpus, corpus_cases
from support.pools import outcomes

import asyncnnfw
from asyncnnfw import ModelError

pytestmark = pytest.mark.asyncio

# The first is the one that `auto` must pick.
ENGINES = {
    "ad01_float.tflite": "litert onert openvino armnn",
    "add_nnpackage": "onert",
    "blazeface_fp16.tflite": "litert openvino",
    "dtln1_float.tflite": "litert onert openvino",
    "hello_world_float.tflite": "litert onert openvino armnn",
    "kws_int8.tflite": "litert openvino armnn",
    "mnist.onnx": "onnxruntime openvino",
    "mnist_conv_float.tflite": "litert onert openvino",
    "mobilenet_v1_025_128_uint8.tflite": "litert onert openvino",
    "multi_signatures.tflite": "litert onert openvino",
    "person_detect_int8.tflite": "onert",
    "resnet8_float.tflite": "litert onert openvino",
    "resnet8_int8.tflite": "litert openvino",
    "silero_vad.onnx": "onnxruntime",
}
BATCHES = {"ad01_float.tflite": True, "blazeface_fp16.tflite": False, "dtln1_float.tflite": False}


def assert_recorded(name, session, outputs, case):
    _, recorded, label = case
    for info, got, expected in zip(session.outputs, outputs, recorded, strict=bool(recorded)):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        allowed = 10 if info.is_quantized else 1e-3 * np.abs(expected).max()
        assert_allclose(got.astype(float), expected.astype(float), rtol=0, atol=allowed)
    if name.startswith("blazeface"):
        assert (outputs[1] > 0).any() == label
    elif label is not None:
        assert outputs[0].argmax() == label


@pytest.mark.parametrize("name", ENGINES)
async def test_every_engine_gives_the_recorded_results_to_concurrent_callers(name, subtests):
    path, cases, ports = corpus("models", name), corpus_cases(name), set()
    for position, engine in enumerate(ENGINES[name].split()):
        with subtests.test(engine):
            require(engine)
            # CpuRef is a plain reference, tens of times slower than the others.
            load = [cases[i % len(cases)] for i in range(8 if engine == "armnn" else 128)]
            options = {"engine": engine} if position else {}
            async with asyncnnfw.open_session(path, **options) as session:
                results = await outcomes(session, [inputs for inputs, _, _ in load])
                stats = session.stats()
            assert session.engine == engine
            for outputs, case in zip(results, load, strict=True):
                assert_recorded(name, session, outputs, case)
            if name in BATCHES and engine != "armnn":
                assert (stats.mean_batch_size > 1) == session.batching.enabled == BATCHES[name]
            sides = session.inputs, session.outputs
            ports.add(tuple((i.name, i.dtype, i.scale) for side in sides for i in side))
    assert len(ports) <= 1


async def test_onert_batches_a_model_that_is_declared_at_one_row():
    require("onert")
    name, policy = "mobilenet_v1_025_128_uint8.tflite", asyncnnfw.BatchPolicy(max_size=4)
    path, cases = corpus("models", name), corpus_cases(name) * 8
    async with asyncnnfw.open_session(path, engine="onert", batching=policy) as session:
        results = await outcomes(session, [inputs for inputs, _, _ in cases])
        assert session.stats().mean_batch_size > 1
    for outputs, case in zip(results, cases, strict=True):
        assert_recorded(name, session, outputs, case)


async def test_a_circle_file_runs_on_onert():
    require("onert")
    async with asyncnnfw.open_session(corpus("models", "test_onnx.circle")) as session:
        request = [np.ones(info.shape, info.dtype) for info in session.inputs]
        first, *others = await outcomes(session, [request] * 16)
        assert session.engine == "onert"
        assert [y.shape for y in first] == [info.shape for info in session.outputs]
    assert all(np.allclose(outputs[0], first[0], atol=1e-4) for outputs in others)


@pytest.mark.parametrize(
    ("name", "engine", "words"),
    [
        ("kws_int8.tflite", "onert", "(?i)FullyConnected.*unsupported"),
        ("while_000.circle", "auto", "onert.*crashed"),
        ("mnist_lstm_float.tflite", "onert", "state="),
    ],
)
async def test_a_model_that_cannot_run_is_a_clear_error_at_open(name, engine, words):
    require("onert")
    with pytest.raises(ModelError, match=words):
        await asyncnnfw.open_session(corpus("models", name), engine=engine)
