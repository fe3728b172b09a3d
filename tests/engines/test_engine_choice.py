"""Which engine `auto` picks, what it says when none will do, and what devices() lists."""

import importlib.metadata

import numpy as np
import pytest
from support import onnx_models, tflite_models
from support.adapter import in_new_process
from support.engines import require

import asyncnnfw
from asyncnnfw import ModelError, UnsupportedError
from asyncnnfw._engines import gpus, openvino
from asyncnnfw._engines.registry import NAMES
from asyncnnfw._options import Device


@pytest.fixture
def uninstall(monkeypatch):
    """Hides distributions."""

    def hide(*names):
        def others(*, name):
            return () if name in names else installed(name=name)

        monkeypatch.setattr(importlib.metadata, "distributions", others)

    installed = importlib.metadata.distributions
    return hide


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("models", "absent", "engine"),
    [
        (tflite_models, [], "litert"),
        (tflite_models, ["ai-edge-litert"], "onert"),
        (tflite_models, ["ai-edge-litert", "onert"], "openvino"),
        (onnx_models, [], "onnxruntime"),
        (onnx_models, ["onnxruntime"], "openvino"),
    ],
)
async def test_auto_takes_the_first_engine_that_is_installed(uninstall, models, absent, engine):
    require(engine)
    uninstall(*absent)
    async with asyncnnfw.open_session(models.add()) as session:
        assert session.engine == engine


@pytest.mark.asyncio
async def test_when_no_engine_can_run_a_model_each_says_why(uninstall):
    graph = tflite_models.Graph()
    graph.op("CALL", [graph.input("x", (1, 4))], [graph.output("y", (1, 4))])
    uninstall("openvino")
    with pytest.raises(ModelError, match=r"litert: .+\n  onert: .+\n  openvino: .*pip install"):
        await asyncnnfw.open_session(tflite_models.build(graph))


@pytest.mark.asyncio
async def test_a_missing_engine_names_the_command_that_installs_it(uninstall):
    uninstall("onnxruntime", "openvino")
    with pytest.raises(UnsupportedError, match=r"install 'onnxruntime>=.*\n.*install 'openvino>="):
        await asyncnnfw.open_session(onnx_models.add())
    (entry,) = [d for d in asyncnnfw.devices() if (d.engine, d.device) == ("openvino", "cpu")]
    assert not entry.usable
    assert "pip install 'openvino>=" in entry.detail


@pytest.mark.asyncio
async def test_every_device_that_is_listed_as_usable_runs_a_model():
    found = asyncnnfw.devices()
    assert {(d.engine, d.device) for d in found} >= {
        (engine, kind) for engine in NAMES for kind in ("cpu", "gpu", "npu")
    }
    assert all(d.detail for d in found)
    usable, x = [d for d in found if d.usable], np.ones((1, 4), np.float32)
    assert usable
    for d in usable:
        model = (onnx_models if d.engine == "onnxruntime" else tflite_models).add((1, 4))
        async with asyncnnfw.open_session(model, engine=d.engine, device=d.device) as session:
            assert (await session.run([x, x]))[0].tolist() == [[2] * 4]


def test_listing_devices_imports_no_binding_and_leaves_engines_usable_after_a_fork(tmp_path):
    (tmp_path / "add.tflite").write_bytes(tflite_models.add())
    script = """
        import asyncio, os, asyncnnfw
        engines = [d.engine for d in asyncnnfw.devices() if d.usable and d.device == "cpu"]
        assert not {"ai_edge_litert", "onert", "onnxruntime", "openvino"} & set(sys.modules)

        async def main():
            for engine in set(engines) - {"onnxruntime"}:
                async with asyncnnfw.open_session("add.tflite", engine=engine) as session:
                    await session.run([rows(1, 4)] * 2)

        if os.fork():
            sys.exit(os.wait()[1] != 0)
        asyncio.run(main())
    """
    in_new_process(script, cwd=tmp_path, timeout=60)


@pytest.mark.parametrize("order", ["stock, ours, stock", "ours, stock, ours"])
def test_all_engines_work_beside_their_stock_bindings(tmp_path, order):
    for engine in NAMES:
        require(engine)
    (tmp_path / "dense.tflite").write_bytes(tflite_models.dense())
    (tmp_path / "dense.onnx").write_bytes(onnx_models.dense())
    script = f"""
        import asyncio, asyncnnfw
        from support.dense_reference import dense_reference
        x = rows(1, 16)

        def stock():
            import onert, onnxruntime, openvino
            from ai_edge_litert.interpreter import Interpreter
            yield Interpreter("dense.tflite").get_signature_runner()(x=x)["y"]
            yield onnxruntime.InferenceSession("dense.onnx").run(None, dict(x=x))[0]
            exact = dict(INFERENCE_PRECISION_HINT="f32")  # Some CPUs default to bfloat16.
            yield openvino.Core().compile_model("dense.onnx", "CPU", exact)(x)[0]
            session = onert.infer.session("dense.tflite", "cpu")
            if hasattr(session, "infer"):
                yield session.infer([x])[0]
            else:
                session.set_inputs(1, [x])
                yield session.inference()[0]

        async def run(engine):
            model = "dense.onnx" if engine == "onnxruntime" else "dense.tflite"
            async with asyncnnfw.open_session(model, engine=engine) as session:
                return (await session.run(x))[0]

        def ours():
            return [asyncio.run(run(engine)) for engine in {NAMES}]

        for side in {order}:
            for y in side():
                assert np.allclose(y, dense_reference(x), atol=1e-4)
    """
    in_new_process(script, cwd=tmp_path)


@pytest.mark.asyncio
async def test_auto_never_moves_on_to_openvino_for_another_makers_gpu(monkeypatch):
    require("openvino")
    found = [("CPU", "Intel(R) Xeon(R)"), ("GPU.0", "NVIDIA GeForce RTX 4090 (dGPU)")]
    monkeypatch.setattr(openvino, "backends", lambda *_: found)
    monkeypatch.setattr(gpus, "_vulkan_devices", lambda: ())
    with pytest.raises(UnsupportedError, match=r"openvino: .*NVIDIA.*needs an Intel GPU"):
        await asyncnnfw.open_session(tflite_models.add(), device="gpu")
    found.append(("GPU.1", "Intel(R) Arc(TM) A770 Graphics (dGPU)"))
    assert openvino.ENGINE.settings(Device("gpu"), {})["device"] == "GPU.1"
