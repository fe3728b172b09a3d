"""ONNX Runtime's execution providers: which are installed, and which of them find their device.

A provider is either built into ONNX Runtime's library, or a plug-in from a wheel of its own. That
the library lists a provider says nothing of the hardware.
"""

import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asyncnnfw._engines.base import Wheel
from asyncnnfw._engines.gpus import (
    claim_drivers,
    cuda_device,
    has_hexagon,
    hip_device,
    may_have_intel_gpu,
    npu_drivers,
    webgpu_adapter,
)
from asyncnnfw._engines.model import backends
from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._options import Device

PROVIDERS = {
    "gpu": ("CUDA", "MIGraphX", "OpenVINO", "WebGPU"),
    "npu": ("QNN", "VitisAI", "OpenVINO"),
}
COMPILING = frozenset({"QNN", "VitisAI", "OpenVINO"})  # These can write an EPContext model.


class _Plugin(NamedTuple):
    distribution: str
    file: str
    provider: str
    """Its devices have this name. QNN takes whatever name it is registered under."""
    least_runtime: tuple[int, ...]


_PLUGINS = {
    "OpenVINO": _Plugin(
        "onnxruntime-ep-openvino",
        "onnxruntime_ep_openvino/libonnxruntime_providers_openvino_plugin.so",
        "OpenVINOExecutionProvider",
        (1, 23),
    ),
    "QNN": _Plugin(
        "onnxruntime-qnn",
        "onnxruntime_qnn/libonnxruntime_providers_qnn.so",
        "QNNExecutionProvider",
        (1, 24, 2),
    ),
    "WebGPU": _Plugin(
        "onnxruntime-ep-webgpu",
        "onnxruntime_ep_webgpu/libonnxruntime_providers_webgpu.so",
        "WebGpuExecutionProvider",
        (1, 24, 4),
    ),
}
_BUILDS = {"CUDA": "onnxruntime-gpu", "MIGraphX": "onnxruntime-migraphx"}
# Where NVIDIA's wheels put what the CUDA provider links to, each after what it needs itself.
_CUDA_LIBRARIES = ("cudart", "nvJitLink", "nvrtc", "cublasLt", "cublas", "cufft", "curand", "cudnn")


@dataclass(frozen=True)
class Provider:
    name: str
    hardware: str
    options: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)


def prefixed(prefix: str, values: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}:{key}": value for key, value in values.items()}


def in_order(prefix: str, paths: Iterable[Path]) -> dict[str, str]:
    """Numbers the keys, because native settings are sorted by key."""
    return prefixed(prefix, {f"{i:04}": str(path) for i, path in enumerate(paths)})


@dataclass(frozen=True)
class ProviderSearch:
    runtime: Wheel
    library: Path
    device: Device
    software: bool
    """Whether a driver or simulator that runs on the CPU will do."""
    given: Mapping[str, str]  # The user's `provider_options`.

    def first(self, wanted: str) -> Provider:
        names = PROVIDERS[self.device.kind]
        if wanted not in ("auto", *names):
            raise UnsupportedError(f"the {wanted} provider does not run on {self.device}")
        listed = backends("onnxruntime", {"library": str(self.library)})
        built_in = {name.lower() for name, _ in listed}
        absent, reasons = [], []
        for name in names if wanted == "auto" else [wanted]:
            try:
                if f"{name}ExecutionProvider".lower() in built_in:
                    return self._find(name, {})
                if plugin := self._plugin(name):
                    return self._find(name, plugin)
                absent.append(name)
            except UnsupportedError as error:
                reasons.append(f"{name}: {error}")
        if absent:
            wheels = _BUILDS | {name: plugin.distribution for name, plugin in _PLUGINS.items()}
            hints = ", ".join(f"{wheels[name]} has {name}" for name in absent if name in wheels)
            lack = f"this build of ONNX Runtime has no {' or '.join(absent)} provider"
            reasons.append(f"{lack} ({hints})" if hints else lack)
        raise UnsupportedError("; ".join(reasons))

    def _plugin(self, name: str) -> dict[str, str]:
        if not (plugin := _PLUGINS.get(name)) or not (wheel := Wheel.look_for(plugin.distribution)):
            return {}
        if self.runtime.release < plugin.least_runtime:
            raise UnsupportedError(
                f"{plugin.distribution} needs ONNX Runtime "
                f"{'.'.join(map(str, plugin.least_runtime))} or later, and the build that is "
                f"installed is {self.runtime.version}; install a newer onnxruntime in its place"
            )
        return {"plugin": str(wheel.file(plugin.file)), "plugin_name": plugin.provider}

    def _devices(self, plugin: Mapping[str, str], *kinds: str) -> list[tuple[str, dict[str, str]]]:
        """Returns the maker and the settings of each of a plug-in's devices of these kinds."""
        found = backends("onnxruntime", {"library": str(self.library), **plugin})
        return [
            (about.partition(" ")[2], {**plugin, "plugin_device": str(place)})
            for place, (provider, about) in enumerate(found)
            if provider == plugin["plugin_name"] and about.partition(" ")[0] in kinds
        ]

    def _start(self, provider: Provider) -> Provider:
        """Raises unless a provider that is built in loads, and accepts its options."""
        options = prefixed("provider_option", provider.options)
        backends("onnxruntime", {"library": str(self.library), "provider": provider.name} | options)
        return provider

    def _find(self, name: str, plugin: Mapping[str, str]) -> Provider:
        claim_drivers()
        number = {"device_id": str(self.device.index)}
        if name == "WebGPU":
            # In its default layout, the plug-in 0.4.0 gets a Conv of 129 channels wrong.
            layout = {"preferredLayout": "NCHW"}
            adapter = webgpu_adapter(self.device, self.software)
            return Provider(name, adapter, layout, plugin and {**plugin, "plugin_device": "0"})
        if name == "CUDA":
            # The default search is slow, and runs again whenever a convolution's shape changes.
            options = number | {"cudnn_conv_algo_search": "HEURISTIC"}
            return Provider(name, cuda_device(self.device), options, self._cuda_libraries())
        if name == "MIGraphX":
            self._start(Provider(name, ""))
            library = self.library.with_name("libonnxruntime_providers_migraphx.so")
            return Provider(name, hip_device(self.device, library), number)
        if name == "OpenVINO":
            return self._openvino(plugin)
        if self.device.index:
            raise UnsupportedError(f"it has no {self.device}")
        if name == "QNN":
            return self._qnn(plugin)
        if "amdxdna" not in npu_drivers():
            raise UnsupportedError("there is no AMD NPU")
        return Provider(name, "an AMD NPU")

    def _cuda_libraries(self) -> dict[str, str]:
        """Finds the libraries in NVIDIA's wheels, which are not on the loader's path."""
        root = self.runtime.root
        paths = [path for n in _CUDA_LIBRARIES for path in root.glob(f"nvidia/*/lib/lib{n}.so.*")]
        return in_order("preload", paths)

    def _openvino(self, plugin: Mapping[str, str]) -> Provider:
        kind, index = self.device.kind, self.device.index
        target = self.given.get("device_type", "")
        if "CPU" in target or target == "AUTO":
            raise InputError(f"device_type {target!r} may run on the CPU, and not on {self.device}")
        # OpenVINO lists any maker's GPU that has OpenCL, but supports only Intel's.
        devices = self._devices(plugin, kind) if plugin else []
        found = [device for device in devices if "intel" in device[0].lower()]
        if not plugin and (kind != "gpu" or may_have_intel_gpu()):
            target = kind.upper() + (f".{index}" if index else "")
            options = {"device_type": target} | ({"precision": "FP32"} if kind == "gpu" else {})
            try:
                return self._start(Provider("OpenVINO", target, options))
            except UnsupportedError as error:
                if "is not available" not in str(error):
                    raise
        elif index < len(found):
            maker, settings = found[index]
            exact = json.dumps({"GPU": {"INFERENCE_PRECISION_HINT": "f32"}})
            options = {"load_config": exact} if kind == "gpu" else {}
            return Provider("OpenVINO", f"{maker}'s {kind.upper()} {index}", options, settings)
        raise UnsupportedError(f"it finds no {self.device} of Intel's")

    def _qnn(self, plugin: Mapping[str, str]) -> Provider:
        # On x86-64 the library is a simulator, and the plug-in's device for it is the CPU. Some
        # versions give a real NPU that same device.
        real = self._devices(plugin, "npu") if plugin else []
        found = real or (self._devices(plugin, "cpu") if plugin else [("", {})])
        folder = Path(plugin["plugin"] if plugin else self.library).parent
        options = {"backend_path": str(folder / "libQnnHtp.so")}
        if "backend_type" in self.given:  # It refuses both together.
            options = {}
        backend = self.given.get("backend_type") or self.given.get("backend_path", "htp")
        if "htp" not in Path(backend).name.lower():
            raise InputError(f"QNN's backend {backend!r} is not the NPU's; leave that option out")
        # Its default is to leave the quantization of inputs and outputs to the CPU.
        options["offload_graph_io_quantization"] = "0"
        if found and (real or has_hexagon()):
            return Provider("QNN", "a Hexagon NPU", options, found[0][1])
        if not found or platform.machine() != "x86_64":
            raise UnsupportedError("there is no Hexagon NPU, or no /dev/fastrpc-cdsp")
        if not self.software:
            raise UnsupportedError(
                "there is no Hexagon NPU, only its simulator, which runs on the CPU; "
                "engine_options={'software_npu': True} accepts it"
            )
        if "soc_model" not in self.given:
            # With no chip named it computes in float32, as no chip does, and has no float Gather.
            options["soc_model"] = "57"  # Snapdragon 8 Gen 3.
        return Provider("QNN", "a Hexagon NPU, in software", options, found[0][1])
