"""LiteRT and ONNX Runtime on WebGPU: a real GPU, or the software driver of .ci/vulkan."""

import asyncio
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import onnx_models, tflite_models
from support.adapter import in_new_process, load, rows, runner
from support.dense_reference import dense_reference
from support.gpus import need_gpu
from support.needs import corpus, corpus_cases, missing

from asyncnnfw import BatchPolicy, UnsupportedError, open_session
from asyncnnfw._engines import gpus
from asyncnnfw._engines.base import Wheel
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._options import Device

MODELS = {"litert": tflite_models, "onnxruntime": onnx_models}
ANY_GPU = {"software_gpu": True}


@pytest.fixture(params=MODELS)
def engine(request):
    need_gpu(request.param)
    return request.param


def partly_for_the_cpu(engine, with_gpu_part=True):
    """An operator that the GPU lacks, after one that it has."""
    if engine == "onnxruntime":
        nodes = [onnx_models.node("Add", "x x", "z")] * with_gpu_part
        nodes.append(onnx_models.node("Hardmax", "z" if with_gpu_part else "x", "y"))
        return onnx_models.build(nodes, {"x": [1, 4]}, {"y": [1, 4]})
    graph = tflite_models.Graph()
    x = graph.input("x", (1, 4))
    if with_gpu_part:
        graph.op("MUL", [x, x], [x := graph.tensor((1, 4))], "MulOptions")
    graph.op("LOG_SOFTMAX", [x], [graph.output("y", (1, 4))], "LogSoftmaxOptions")
    return tflite_models.build(graph)


def test_every_row_is_right_as_shapes_come_and_go(engine):
    run = runner(engine, MODELS[engine].dense(4, 1), device="gpu", options=ANY_GPU)
    for turn, count in enumerate([1, 4, 1, 4, *range(2, 10), 1]):
        x = rows(count, 4) + turn
        assert_allclose(run(x)[0], dense_reference(x, 1), atol=1e-4)


def test_it_computes_in_float32(engine):
    a, b = np.array([[2e6, 1 + 2**-20, -1e30, 1e-20]], "f4"), np.array([[1, 1, 0, 0]], "f4")
    (y,) = runner(engine, MODELS[engine].add(), device="gpu", options=ANY_GPU)(a, b)
    assert_array_equal(y, a + b)


@pytest.mark.parametrize("engine", ["litert"], indirect=True)
def test_float16_is_there_for_the_asking(engine):
    """Only the accelerator has this setting, so the rounding shows that it did the work."""
    half, x = {**ANY_GPU, "precision": "float16"}, np.full((1, 4), 1 + 2**-20, "f4")
    assert_array_equal(runner(engine, tflite_models.add(), device="gpu", options=half)(x, x)[0], 2)


def test_without_a_driver_the_engine_fails_rather_than_use_the_cpu(engine):
    in_new_process(
        f"""
        import pytest
        from asyncnnfw import Error
        from asyncnnfw._engines import gpus
        from support import {MODELS[engine].__name__.split(".")[-1]} as models
        gpus._vulkan_devices = lambda: [(2, "a GPU whose driver then fails")]
        with pytest.raises(Error):
            runner({engine!r}, models.dense(), device="gpu")(rows(1, 16))
        """,
        env=os.environ | {"VK_ICD_FILENAMES": "/dev/null", "VK_DRIVER_FILES": "/dev/null"},
    )


def test_the_cpu_helps_only_when_asked_and_never_takes_everything(engine):
    if engine == "litert" and Wheel.find("ai-edge-litert", install="").release < (2, 4):
        missing("cpu_fallback needs LiteRT 2.4")
    data, helped = partly_for_the_cpu(engine), {**ANY_GPU, "cpu_fallback": True}
    with pytest.raises(UnsupportedError, match=r"(Hardmax|LOG_SOFTMAX).*cpu_fallback"):
        load(engine, data, device="gpu", options=ANY_GPU)
    (y,) = runner(engine, data, device="gpu", options=helped)(rows(1, 4))
    assert_allclose(y, runner(engine, data)(rows(1, 4))[0], atol=1e-4)
    with pytest.raises(UnsupportedError, match="every operator"):
        load(engine, partly_for_the_cpu(engine, False), device="gpu", options=helped)


@pytest.mark.asyncio
async def test_both_devices_serve_a_mixed_pool(engine):
    options = {"device": ["gpu", "cpu"], "workers": 2, "batching": BatchPolicy(max_size=4)}
    model = MODELS[engine].dense(4, 1)
    async with open_session(model, engine_options=ANY_GPU, **options) as session:
        x = rows(512, 4)
        while not all(device.completed > 8 for device in session.stats().devices.values()):
            results = await asyncio.gather(*(session.run(row[None]) for row in x))
            assert_allclose(
                np.concatenate([y for (y,) in results]), dense_reference(x, 1), atol=1e-4
            )
        assert session.engine == engine
        assert list(session.stats().devices) == ["gpu", "cpu"]
        assert all(device.batching.enabled for device in session.stats().devices.values())


@pytest.mark.parametrize("engine", ["onnxruntime"], indirect=True)
def test_sessions_of_both_engines_open_run_and_close_at_once(engine):
    in_new_process(
        f"""
        import asyncio, asyncnnfw
        from support import onnx_models, tflite_models

        async def use(models):
            options = dict(device="gpu", workers=2, batching=False, engine_options={ANY_GPU})
            async with asyncnnfw.open_session(models.dense(4, 1), **options) as session:
                x = rows(1, 4)
                for (y,) in await asyncio.gather(*(session.run(x) for _ in range(50))):
                    assert np.allclose(y, models.dense_reference(x, 1), atol=1e-4)

        async def main():
            await asyncio.gather(*map(use, [onnx_models, tflite_models] * 2))

        asyncio.run(main())
        """
    )


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ("litert", "mnist_conv_float.tflite"),
        ("onnxruntime", "mnist.onnx"),
        ("onnxruntime", "silero_vad.onnx"),
    ],
    indirect=["engine"],
)
async def test_a_trained_model_gives_its_recorded_results(engine, name):
    path, options = corpus("models", name), {**ANY_GPU, "cpu_fallback": "silero" in name}
    async with open_session(path, device="gpu", batching=False, engine_options=options) as session:
        for inputs, outputs, _ in corpus_cases(name):
            for got, wanted in zip(await session.run(inputs), outputs, strict=True):
                assert_allclose(got, wanted, atol=1e-3 * abs(wanted).max())


@pytest.mark.parametrize("engine", MODELS)
@pytest.mark.parametrize(
    ("adapters", "device", "words"),
    [
        ([], "gpu", "finds no GPU"),
        ([(4, "llvmpipe")], "gpu", "only llvmpipe, which runs on the CPU.*software_gpu"),
        ([(2, "first"), (2, "second")], "gpu:1", "only the first GPU"),
    ],
)
def test_a_gpu_that_cannot_be_had_is_refused(monkeypatch, engine, adapters, device, words):
    monkeypatch.setattr(gpus, "_vulkan_devices", lambda: adapters)
    options = {"provider": "WebGPU"} if engine == "onnxruntime" else {}
    with pytest.raises(UnsupportedError, match=words):
        engine_named(engine).settings(Device.parse(device), options)


def test_hardware_is_named_ahead_of_software(monkeypatch):
    adapters = [(4, "llvmpipe"), (1, "integrated"), (2, "discrete")]
    monkeypatch.setattr(gpus, "_vulkan_devices", lambda: adapters)
    assert engine_named("litert").describe(Device("gpu")) == "WebGPU on discrete"


def test_a_forked_child_is_refused_the_drivers_that_its_parent_started(monkeypatch):
    monkeypatch.setattr(gpus, "_first_process", os.getppid)
    with pytest.raises(UnsupportedError, match="forked"):
        engine_named("litert").describe(Device("gpu"))
