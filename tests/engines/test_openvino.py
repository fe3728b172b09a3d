"""What OpenVINO's adapter does about the runtime's habits. The contract suite has the rest."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import marks, onnx_models, tflite_models
from support.adapter import in_new_process, rows
from support.engines import EngineAndFormat, require
from support.onnx_models import node
from support.pools import outcomes

import asyncnnfw
from asyncnnfw import InferenceError, InputError, ModelError, UnsupportedError
from asyncnnfw._engines import base, openvino

pytestmark = pytest.mark.asyncio
open_session = EngineAndFormat("openvino", "onnx").open


@pytest.fixture
def stock():
    require("openvino")
    import openvino

    return openvino


@pytest.fixture
def ir(stock, tmp_path):
    path = tmp_path / "dense.xml"
    model = stock.Core().read_model(onnx_models.dense(batch=1))
    stock.save_model(model, path, compress_to_fp16=False)
    return path


async def test_ir_is_batched_from_a_private_copy_of_its_weights(ir):
    async with asyncnnfw.open_session(ir) as session:
        assert (session.engine, session.batching.enabled) == ("openvino", True)
        assert [info.name for info in session.inputs + session.outputs] == ["x", "y"]
        os.truncate(ir.with_suffix(".bin"), 0)
        (y,) = await session.run(rows(5, 16))
    assert_allclose(y, onnx_models.dense_reference(rows(5, 16)), atol=1e-4)


async def test_ir_with_short_or_missing_weights_is_refused(ir):
    with pytest.raises(ModelError, match="open it by its path"):
        await open_session(ir.read_bytes())
    os.truncate(ir.with_suffix(".bin"), 100)
    with pytest.raises(ModelError, match="weights"):
        await open_session(ir)
    ir.with_suffix(".bin").unlink()
    with pytest.raises(ModelError, match=r"dense\.bin"):
        await open_session(ir)


def quantized_convolutions(format):
    """Three convolutions with int8 weights, on (n, 16, 16, 16)."""
    shape = (None, 16, 16, 16)
    weights = np.random.default_rng(0).integers(-99, 99, (3, 16, 1, 1, 16), np.int8)
    if format == "tflite":
        graph = tflite_models.Graph()
        x = graph.input("x", shape)
        for y, w in zip(
            [graph.tensor(shape), graph.tensor(shape), graph.output("y", shape)],
            weights,
            strict=True,
        ):
            constants = graph.constant(w, quantization=(0.01, 0)), graph.constant(np.ones(16, "f"))
            graph.op("CONV_2D", [x, *constants], [x := y], "Conv2DOptions", strideW=1, strideH=1)
        return tflite_models.build(graph)
    nodes, constants = [], {"scale": np.float32(0.01)}
    for i, w in enumerate(weights):
        constants[f"q{i}"] = w.reshape(16, 16, 1, 1)
        nodes.append(onnx_models.node("DequantizeLinear", f"q{i} scale", f"w{i}"))
        nodes.append(onnx_models.node("Conv", f"x{i} w{i}", f"x{i + 1}"))
    return onnx_models.build(nodes, {"x0": list(shape)}, {"x3": list(shape)}, constants)


@pytest.mark.parametrize("format", ["tflite", "onnx"])
@pytest.mark.parametrize("int8_kernels", [False, True])
async def test_workers_do_not_spoil_each_others_quantized_weights(format, int8_kernels):
    model, x = quantized_convolutions(format), rows(256, 16).reshape(1, 16, 16, 16)
    options = {"engine_options": {"int8_kernels": int8_kernels}, "batching": False}
    async with open_session(model, workers=1, **options) as session:
        (alone,) = await session.run(x)
    async with open_session(model, workers=3, **options) as session:
        for (y,) in await outcomes(session, [x] * 30):
            assert_array_equal(y, alone)


@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.uint64])
async def test_an_integer_that_it_would_truncate_is_refused(dtype):
    async with open_session(onnx_models.identity(dtype, [1])) as session:
        with pytest.raises(InputError, match=r"'x' holds 2147483648.*32"):
            await session.run(np.array([2**31], dtype))


async def test_float64_is_rounded_only_when_asked():
    model, x = onnx_models.add([1], np.float64), np.array([0.1])
    with pytest.raises(UnsupportedError, match="precision"):
        await open_session(model)
    async with open_session(model, engine_options={"precision": "float32"}) as session:
        assert_allclose((await session.run([x, x]))[0], 2 * x, rtol=1e-6, strict=True)


async def test_a_worker_serves_on_after_runs_are_cancelled():
    x = rows(512, 512)
    async with open_session(onnx_models.dense(512, 8), workers=1, batching=False) as session:
        await outcomes(session, [x] * 20, timeout=0.003)
        (y,) = await session.run(x)
    assert_allclose(y, onnx_models.dense_reference(x, 8), atol=1e-2)


async def test_impossible_shapes_do_not_reach_the_engine():
    marked = marks.Marked("onnx")
    requests = [[np.ones((1, t, marks.WIDTH), "f"), [[1]]] for t in (9, 10, 3, 11, 8)]
    async with open_session(marked.model, batching=False) as session:
        results = [(await outcomes(session, [x]))[0] for x in requests]
    # Shape inference words its objection in one way, and the CPU's kernels theirs in another.
    assert all("While validating" in str(results[i]) for i in (0, 1, 3))
    assert (results[2][0].shape[1], results[4][0].shape[1]) == (3, 8)


@pytest.mark.parametrize("wrong", [(2, 2), (1, 4), (3, 5), (4, 4)])
async def test_a_size_that_the_weights_do_not_take_fails(wrong):
    nodes = [node("Flatten", "x", "flat"), node("MatMul", "flat w", "y")]
    weights = {"w": np.eye(8, dtype="f")}
    model = onnx_models.build(nodes, {"x": ["n", "h", "w"]}, {"y": ["n", 8]}, weights)
    async with open_session(model) as session:
        for shape in (1, 8), (8, 1), (2, 4):
            assert (await session.run(np.ones((1, *shape), "f")))[0].sum() == 8
        with pytest.raises(InferenceError):
            await session.run(np.ones((1, *wrong), "f"))


@pytest.mark.parametrize("workers", [1, 2])
async def test_values_that_have_failed_are_not_run_again(workers):
    inputs = {"x": ["n"], "shape": (np.int64, [2])}
    model = onnx_models.build([node("Reshape", "x shape", "y")], inputs, {"y": [None, None]})
    x = np.arange(6, dtype="f")
    async with open_session(model, workers=workers, threads=1) as session:
        # The first runs show that the model is quick enough to run on a worker's own thread.
        for shape in *[[2, 3]] * 20, [4, 4], [4, 4], [2, 3], [4, 4], [3, 2]:
            (result,) = await outcomes(session, [[x, np.array(shape)]])
            assert isinstance(result, InferenceError) or result[0].shape == tuple(shape)
        assert (session.stats().failed, session.stats().batches) == (3, 23)


async def test_a_shape_that_fails_in_one_branch_may_suit_the_other():
    def branch(size):
        nodes = [node("Add", f"x w{size}", f"y{size}")]
        return onnx_models.graph(nodes, {}, {f"y{size}": ["n", None]})

    nodes = [node("Greater", "score zero", "wide")]
    nodes += [node("If", "wide", "y", then_branch=branch(4), else_branch=branch(2))]
    weights = {f"w{size}": np.ones(size, "f") for size in (2, 4)} | {"zero": np.float32(0)}
    inputs = {"x": ["n", "t"], "score": []}
    model = onnx_models.build(nodes, inputs, {"y": ["n", None]}, weights)
    async with open_session(model, batching=False) as session:
        for value, size, wide in (1, 2, True), (2, 2, True), (3, 2, False), (4, 4, True):
            (result,) = await outcomes(
                session, [[np.full((1, size), value, "f"), np.float32(wide)]]
            )
            if wide == (size == 4):
                assert result[0].tolist() == [[value + 1] * size]
            else:
                assert isinstance(result, InferenceError)
                assert ("While validating" in str(result)) == (value == 2)  # It was screened.


async def test_it_pins_no_thread_and_leaves_no_file(stock, tmp_path, monkeypatch):
    """In a new process, because the stock binding pins threads in this one."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = in_new_process(
        """
        import asyncio, os, asyncnnfw
        from support import tflite_models

        async def main():
            model = tflite_models.dense(256)
            async with asyncnnfw.open_session(model, engine="openvino", workers=2) as session:
                await asyncio.gather(*(session.run(rows(64, 256)) for _ in range(20)))
                for thread in os.listdir("/proc/self/task"):
                    assert os.sched_getaffinity(int(thread)) == os.sched_getaffinity(0)

        asyncio.run(main())
        """
    )
    assert not list(tmp_path.iterdir())
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"int8_kernels": "yes"}])
async def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        await open_session(onnx_models.add(), engine_options=options)


async def test_an_untested_version_is_refused_with_the_range(monkeypatch, tmp_path):
    monkeypatch.setattr(base.Wheel, "find", lambda *_, **__: base.Wheel("2025.3.0", tmp_path))
    with pytest.raises(UnsupportedError, match=r"openvino>=2025\.4"):
        await asyncnnfw.open_session(onnx_models.add(), engine="openvino")


async def test_an_index_picks_among_several_devices(monkeypatch):
    require("openvino")
    found = [("CPU", "c"), ("GPU.0", "Intel UHD"), ("GPU.1", "Intel Arc"), ("NPU", "n")]
    monkeypatch.setattr(openvino, "backends", lambda *_: found)
    assert openvino.ENGINE.settings(base.Device("gpu", 1), {})["device"] == "GPU.1"
    listed = [d.device for d in asyncnnfw.devices() if d.engine == "openvino" and d.usable]
    assert listed == ["cpu", "gpu", "gpu:1", "npu"]
