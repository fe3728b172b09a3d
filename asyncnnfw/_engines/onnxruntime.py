"""ONNX Runtime, from any of its makers' wheels."""

import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from asyncnnfw._engines.base import Device, Engine, Wheel, doubling
from asyncnnfw._engines.gpus import cuda_device, webgpu_adapter
from asyncnnfw._engines.model import backends
from asyncnnfw._engines.options import choice, entries, files, flag
from asyncnnfw._errors import UnsupportedError

# These builds install into the plain wheel's folder. Where both are installed, they come first.
_VARIANTS = ("gpu", "webgpu", "openvino", "migraphx", "qnn", "vitisai")
_PROVIDERS = {
    "gpu": ("CUDA", "MIGraphX", "OpenVINO", "WebGPU"),
    "npu": ("QNN", "VitisAI", "OpenVINO"),
}
_OPTIMIZATIONS = {"all": "99", "extended": "2", "basic": "1", "none": "0"}
# Where NVIDIA's wheels put what the CUDA provider links to, each after what it needs itself.
_CUDA_LIBRARIES = ("cudart", "nvJitLink", "nvrtc", "cublasLt", "cublas", "cufft", "curand", "cudnn")


@dataclass(frozen=True)
class _Provider:
    name: str
    hardware: str = "its default device"
    options: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)


class OnnxRuntime(Engine):
    name = "onnxruntime"
    formats = frozenset({"onnx"})
    options = frozenset(
        {
            "cpu_fallback",
            "custom_op_libraries",
            "optimization",
            "provider",
            "provider_options",
            "session_config",
            "software_gpu",
        }
    )
    survives_fork = True

    def thread_steps(self, cpus: int) -> list[int]:
        return doubling(cpus)

    def locate(self) -> Path:
        wheel = _wheel()
        wheel.require("onnxruntime", "1.21", "2")
        return wheel.file(f"onnxruntime/capi/libonnxruntime.so.1.{wheel.release[1]}.*")

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        settings = {
            "library": str(self.locate()),
            "optimization": _OPTIMIZATIONS[choice(options, "optimization", *_OPTIMIZATIONS)],
            "hardware": "CPU provider",
            **_prefixed("session_config", entries(options, "session_config")),
        }
        if libraries := files(options, "custom_op_libraries"):
            settings |= _in_order("custom_op_library", libraries)
            folder, version = sysconfig.get_config_vars("LIBDIR", "LDVERSION")
            settings["python_library"] = f"{folder}/libpython{version}.so.1.0"
        wanted = choice(options, "provider", "auto", *sorted(set().union(*_PROVIDERS.values())))
        software, own = flag(options, "software_gpu"), entries(options, "provider_options")
        if flag(options, "cpu_fallback"):
            settings["cpu_fallback"] = "1"
        if device.kind != "cpu":
            provider = _choose(device, wanted, software, settings["library"])
            settings["provider"] = provider.name
            settings["hardware"] = f"{provider.name} provider on {provider.hardware}"
            settings |= provider.settings
            settings |= _prefixed("provider_option", {**provider.options, **own})
        elif device.index:
            raise UnsupportedError(f"ONNX Runtime has no {device}; use 'cpu'")
        return settings

    def describe(self, device: Device) -> str:
        return self.settings(device, {})["hardware"]


def _wheel() -> Wheel:
    with suppress(UnsupportedError):
        return Wheel.find(*(f"onnxruntime-{variant}" for variant in _VARIANTS), install="")
    return Wheel.find("onnxruntime", install="run: pip install 'onnxruntime>=1.21,<2'")


def _prefixed(prefix: str, values: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}:{key}": value for key, value in values.items()}


def _in_order(prefix: str, paths: Iterable[Path]) -> dict[str, str]:
    """Settings are kept in the order of their keys."""
    return _prefixed(prefix, {f"{i:04}": str(path) for i, path in enumerate(paths)})


def _choose(device: Device, wanted: str, software: bool, library: str) -> _Provider:
    """The first provider that is installed and finds the device."""
    names = _PROVIDERS[device.kind]
    if wanted not in ("auto", *names):
        raise UnsupportedError(f"the {wanted} provider does not run on {device}")
    built_in = {name.lower() for name, _ in backends("onnxruntime", {"library": library})}
    absent, reasons = [], []
    for name in names if wanted == "auto" else [wanted]:
        present = f"{name}ExecutionProvider".lower() in built_in
        try:
            if name == "WebGPU":
                plugin = {} if present else {"plugin": str(_webgpu_plugin())}
                # In its default layout, the plug-in 0.4.0 gets a Conv of 129 channels wrong.
                layout = {"preferredLayout": "NCHW"}
                return _Provider(name, webgpu_adapter(device, software), layout, plugin)
            if present:
                return _built_in(name, device)
            absent.append(name)
        except UnsupportedError as error:
            reasons.append(f"{name}: {error}")
    if absent:
        hint = " (onnxruntime-gpu has CUDA)" if "CUDA" in absent else ""
        reasons.append(f"this build of ONNX Runtime has no {' or '.join(absent)} provider{hint}")
    raise UnsupportedError("; ".join(reasons))


def _webgpu_plugin() -> Path:
    plugin = Wheel.find("onnxruntime-ep-webgpu", install="run: pip install onnxruntime-ep-webgpu")
    _wheel().require("onnxruntime", "1.24.4", "2")
    return plugin.file("onnxruntime_ep_webgpu/libonnxruntime_providers_webgpu.so")


def _built_in(name: str, device: Device) -> _Provider:
    number = {"device_id": str(device.index)}
    if name == "CUDA":
        # TF32, the default, keeps only 10 bits of each factor.
        return _Provider(name, cuda_device(device), number | {"use_tf32": "0"}, _cuda_libraries())
    if name == "MIGraphX":
        return _Provider(name, f"AMD GPU {device.index}", number)
    if name == "OpenVINO":
        target = device.kind.upper() + (f".{device.index}" if device.index else "")
        precision = {"precision": "FP32"} if device.kind == "gpu" else {}
        return _Provider(name, target, {"device_type": target} | precision)
    if device.index:
        raise UnsupportedError(f"it has no {device}")
    return _Provider(name, options={"backend_path": "libQnnHtp.so"} if name == "QNN" else {})


def _cuda_libraries() -> dict[str, str]:
    """Those of NVIDIA's wheels, which are not on the loader's path."""
    root = _wheel().root
    paths = [path for n in _CUDA_LIBRARIES for path in root.glob(f"nvidia/*/lib/lib{n}.so.*")]
    return _in_order("preload", paths)


ENGINE = OnnxRuntime()
