"""Finding ONNX Runtime's providers, and the hardware behind them."""

import itertools
import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnxruntime as stock
import pytest
from support import npus
from support import onnx_models as models
from support.adapter import in_new_process, load, rows, runner
from support.needs import missing

from asyncnnfw import InputError, UnsupportedError
from asyncnnfw._engines import litert, providers
from asyncnnfw._engines.gpus import has_hexagon, may_have_intel_gpu, npu_drivers, webgpu_adapter
from asyncnnfw._engines.model import Model
from asyncnnfw._engines.onnxruntime import ENGINE
from asyncnnfw._models.source import read_model
from asyncnnfw._options import Device


def provider_options(settings):
    return {k.partition(":")[2]: v for k, v in settings.items() if "provider_option" in k}


def beside(wheel):
    """The environment of a process that finds this wheel first. `.ci/other-wheels` installs it."""
    folder = Path(os.environ.get("ASYNCNNFW_OTHER_WHEELS", "/nonexistent"), wheel)
    if not folder.is_dir():
        missing(f'{wheel} is not installed apart; run eval "$(.ci/other-wheels)"')
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.fixture
def cuda_build(monkeypatch):
    """The Python side believes in a CUDA provider and two GPUs, which the library lacks."""
    if "CUDAExecutionProvider" in stock.get_available_providers():
        pytest.skip("this build has CUDA")
    monkeypatch.setattr(providers, "backends", lambda *_: [("CUDAExecutionProvider", "")])
    monkeypatch.setattr(providers, "cuda_device", lambda device: ["first", "second"][device.index])


def on_cuda(model, **options):
    settings = ENGINE.settings(Device("gpu", 1), {"provider_options": options})
    return settings | ENGINE.fit(read_model(model), settings).settings


def convolutions(count, dtype=np.float32):
    names = ["x", *(f"h{i}" for i in range(count - 1)), "y"]
    nodes = [models.node("Conv", f"{a} w", b) for a, b in itertools.pairwise(names)]
    spec = (dtype, ["n", 1, 4])
    return models.build(nodes, {"x": spec}, {"y": spec}, {"w": np.full((1, 1, 1), 2, dtype)})


def test_cuda_gets_the_numbered_gpu_and_full_float32(cuda_build):
    settings = on_cuda(models.dense(), gpu_mem_limit=1 << 30)
    assert settings["hardware"] == "CUDA provider on second"
    expected = {"device_id": "1", "use_tf32": "0", "gpu_mem_limit": "1073741824"}
    assert provider_options(settings) == expected | {"cudnn_conv_algo_search": "HEURISTIC"}


def test_a_float16_model_keeps_the_tensor_cores_unless_the_user_says_no(cuda_build):
    halved = convolutions(1, np.float16)
    assert provider_options(on_cuda(halved))["use_tf32"] == "1"
    assert provider_options(on_cuda(halved, use_tf32=0))["use_tf32"] == "0"


def test_a_convolutional_model_gets_a_cuda_session_for_each_batch_size(cuda_build):
    assert "session_per_size" not in on_cuda(convolutions(1))
    assert "session_per_size" in on_cuda(convolutions(4))
    # The CPU stands in for CUDA.
    settings = ENGINE.settings(Device("cpu"), {}) | {"session_per_size": "1"}
    run = Model("onnxruntime", read_model(convolutions(4)), settings).runner().run
    for count in 1, 4, 16, 1, 3, 0, 2000, 4:
        x = rows(count, 4)[:, None]
        np.testing.assert_allclose(run([x])[0], 16 * x)


@pytest.mark.parametrize(("maker", "is_taken"), [("NVIDIA", False), ("Intel", True)])
def test_openvinos_provider_takes_only_intels_gpus(monkeypatch, maker, is_taken):
    search = providers.ProviderSearch(None, Path(), Device("gpu"), False, {})
    monkeypatch.setattr(providers.ProviderSearch, "_devices", lambda *_: [(maker, {})])
    with nullcontext() if is_taken else pytest.raises(UnsupportedError, match="no gpu of Intel's"):
        search._openvino({"plugin": "one"})


def test_a_provider_that_cannot_start_is_not_replaced_by_the_cpu(cuda_build):
    with pytest.raises(UnsupportedError, match="cannot start the CUDA provider"):
        load("onnxruntime", models.dense(), device="gpu", options={"cpu_fallback": True})


def test_an_absent_provider_is_named():
    with pytest.raises(UnsupportedError, match="has no VitisAI provider"):
        ENGINE.settings(Device("npu"), {"provider": "VitisAI"})


def test_qualcomms_plug_in_leaves_the_cpu_working():
    npus.need_hexagon()
    x = rows(2, 16)
    np.testing.assert_allclose(
        runner("onnxruntime", models.dense())(x)[0], models.dense_reference(x), atol=1e-4
    )


def test_the_simulator_is_no_npu_unless_it_is_asked_for(monkeypatch):
    npus.need_hexagon()
    if has_hexagon():
        pytest.skip("this machine has the real NPU")
    with pytest.raises(UnsupportedError, match=r"only its simulator.*software_npu"):
        ENGINE.describe(Device("npu"))
    with pytest.raises(UnsupportedError, match="no npu:1"):
        ENGINE.settings(Device("npu", 1), npus.HEXAGON)
    monkeypatch.setattr(providers, "has_hexagon", lambda: True)
    settings = ENGINE.settings(Device("npu"), {})
    assert settings["hardware"] == "QNN provider on a Hexagon NPU"
    assert "soc_model" not in provider_options(settings)


def test_qnn_is_never_given_two_backends_or_another_than_the_npu():
    def given(**options):
        options = npus.HEXAGON | {"provider_options": options}
        return provider_options(ENGINE.settings(Device("npu"), options))

    npus.need_hexagon()
    assert Path(given()["backend_path"]).is_file()
    assert "backend_path" not in given(backend_type="htp")
    for options in {"backend_type": "cpu"}, {"backend_path": "/htp/libQnnCpu.so"}:
        with pytest.raises(InputError, match="not the NPU's"):
            given(**options)


def test_the_warning_that_openvino_falls_back_to_its_cpu_is_an_error():
    """With no Intel NPU to fail, the words reach the log as the name of an unused weight."""
    unused, spec = {"Falling back to OV CPU for execution": np.ones(1, np.float32)}, ["n", 4]
    with pytest.raises(UnsupportedError, match="would run it on the CPU"):
        load(
            "onnxruntime",
            models.build([models.node("Relu", "x", "y")], {"x": spec}, {"y": spec}, unused),
        )


def need_a_machine_with_no_accelerator():
    try:
        real = not webgpu_adapter(Device("gpu"), True).endswith("in software")
    except UnsupportedError as error:
        missing(f"no GPU: {error}")
    if real or may_have_intel_gpu() or npu_drivers():
        pytest.skip("this machine may have the hardware")


@pytest.mark.parametrize(
    ("wheel", "reason"),
    [
        ("onnxruntime-openvino", "WebGPU: Vulkan finds no GPU"),
        ("onnxruntime-migraphx", "MIGraphX: "),
        ("onnxruntime-ep-openvino", "OpenVINO: it finds no gpu"),
    ],
)
def test_a_provider_without_its_hardware_lists_none_and_hides_no_other(wheel, reason):
    need_a_machine_with_no_accelerator()
    done = in_new_process(
        """
        import asyncnnfw.sync, json
        from support import onnx_models
        found = [d for d in asyncnnfw.devices() if d.engine == "onnxruntime"]
        print(json.dumps({d.device: (d.usable, d.detail) for d in found}))
        model = onnx_models.dense(4, 1)
        options = dict(engine="onnxruntime", batching=False, engine_options={"software_gpu": True})
        with asyncnnfw.sync.open_session(model, device="gpu", **options) as session:
            x = rows(1, 4)
            assert np.allclose(session.run(x)[0], onnx_models.dense_reference(x, 1), atol=1e-4)
        """,
        env=beside(wheel),
    )
    found = json.loads(done.stdout)
    assert {name: usable for name, (usable, _) in found.items()} == {"cpu": 1, "gpu": 0, "npu": 0}
    assert reason in found["gpu"][1]


def test_intels_build_finds_no_device_where_only_the_kernel_has_one():
    need_a_machine_with_no_accelerator()
    done = in_new_process(
        """
        from asyncnnfw._engines import devices, onnxruntime
        onnxruntime.may_have_intel_gpu = lambda: True
        print(*(d for d in devices.devices() if d.engine == "onnxruntime"), sep="\\n")
        """,
        env=beside("onnxruntime-openvino"),
    )
    cpu, gpu, npu = done.stdout.splitlines()
    assert "usable=True" in cpu
    assert "usable=False" in gpu and "OpenVINO: it finds no gpu" in gpu
    assert "usable=False" in npu and "OpenVINO: it finds no npu" in npu


def test_intels_provider_serves_with_its_cpu_in_the_place_of_an_npu():
    in_new_process(
        """
        import asyncnnfw.sync
        from asyncnnfw._engines import onnxruntime, providers
        from support import npus, onnx_models

        on_its_cpu = providers.Provider("OpenVINO", "", {"device_type": "CPU"})
        onnxruntime.may_have_intel_gpu = lambda: True
        providers.ProviderSearch._openvino = lambda *_: on_its_cpu
        options = dict(device="npu", engine_options={"provider": "OpenVINO"})
        with asyncnnfw.sync.open_session(onnx_models.dense(), **options) as session:
            assert session.batching.max_size == 16
            npus.assert_near(session.run(x := rows(9, 16))[0], onnx_models.dense_reference(x))
        """,
        env=beside("onnxruntime-openvino"),
    )


@pytest.fixture
def intel_npu(monkeypatch):
    if not any(litert.ENGINE.locate().parent.glob("vendors/intel_openvino/*/*.so")):
        pytest.skip(f"this LiteRT has no plug-ins for Intel's NPU on {sys.platform}")
    monkeypatch.setattr(litert, "npu_drivers", lambda: ["intel_vpu"])


def test_litert_names_the_openvino_that_its_intel_plug_ins_need(intel_npu, tmp_path, monkeypatch):
    """A plug-in looks for the openvino package beside its own, where there is none at first."""
    library = litert.ENGINE.locate()
    shutil.copytree(library.parent / "vendors", tmp_path / "ai_edge_litert" / "vendors")
    monkeypatch.setattr(litert.ENGINE, "locate", lambda: tmp_path / "ai_edge_litert" / library.name)
    with pytest.raises(UnsupportedError, match=r"run: pip install openvino==20\d\d\.\d\.\d$"):
        litert.ENGINE.describe(Device("npu"))
