import os
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from asyncnnfw._engines.base import Engine, Wheel, doubling
from asyncnnfw._engines.gpus import may_have_intel_gpu, npu_drivers
from asyncnnfw._engines.options import FOR_NPUS, choice, entries, files, flag
from asyncnnfw._engines.providers import COMPILING, PROVIDERS, ProviderSearch, in_order, prefixed
from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._models.blob import narrowest_type
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.rewrites.accelerating import accelerate
from asyncnnfw._models.source import ModelSource
from asyncnnfw._options import Device

# These builds install into the plain wheel's folder. Where both are installed, they come first.
_VARIANTS = ("gpu", "webgpu", "openvino", "migraphx", "qnn", "vitisai")
_OPTIMIZATIONS = {"all": "99", "extended": "2", "basic": "1", "none": "0"}
# These options of providers trade digits for speed.
_LOW_PRECISION = {("use_tf32", "1"), ("precision", "FP16"), ("migraphx_fp16_enable", "1")}
# Transformers use these operators, and the provider would leave them to the CPU.
_LACKING = {"WebGPU": ("GatherND", "IsNaN"), "QNN": ("GatherND",)}
_CONVOLUTIONS = ("Conv", "ConvTranspose", "com.microsoft:FusedConv")
_FEW_CONVOLUTIONS = 3  # A transformer's stem has so many, and plans them again quickly.
_WORTH_COPYING = 256 << 20  # Bytes of weights.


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
            *FOR_NPUS,
        }
    )
    survives_fork = True
    checks_indices = True

    def thread_steps(self, cpus: int) -> list[int]:
        return doubling(cpus)

    def locate(self) -> Path:
        wheel = _wheel()
        wheel.require("onnxruntime", "1.21", "2")
        return wheel.file(_library(wheel))

    def can_be_isolated(self, settings: Mapping[str, str]) -> bool:
        """Operators that are also a Python module need Python's shared library in a worker."""
        libraries = (Path(path) for key, path in settings.items() if key.startswith("custom_op_"))
        has_python = Path(settings.get("python_library", "")).is_file()
        return has_python or not any(b"PyInit_" in library.read_bytes() for library in libraries)

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        library = self.locate()
        settings = {
            "library": str(library),
            "optimization": _OPTIMIZATIONS[choice(options, "optimization", *_OPTIMIZATIONS)],
            "hardware": "CPU provider",
            **prefixed("session_config", config := entries(options, "session_config")),
        }
        if libraries := files(options, "custom_op_libraries"):
            settings |= in_order("custom_op_library", libraries)
            folder, version = sysconfig.get_config_vars("LIBDIR", "LDVERSION")
            settings["python_library"] = f"{folder}/libpython{version}.so.1.0"
        wanted = choice(options, "provider", "auto", *sorted(set().union(*PROVIDERS.values())))
        software = {kind: flag(options, f"software_{kind}") for kind in PROVIDERS}
        given = entries(options, "provider_options")
        if flag(options, "cpu_fallback"):
            settings["cpu_fallback"] = "1"
        if device.kind != "cpu":
            _refuse_to_overwrite(config)
            provider = ProviderSearch(
                _wheel(), library, device, software[device.kind], given
            ).first(wanted)
            settings["provider"] = provider.name
            settings["hardware"] = f"{provider.name} provider on {provider.hardware}"
            settings |= provider.settings
            if provider.name == "WebGPU" and "cpu_fallback" not in settings:
                # Without this the CPU casts an int64 mask. With it, such integers have 32 bits.
                given = {"enableInt64": "1", **given}
            settings |= prefixed("provider_option", {**provider.options, **given})
        elif device.index:
            raise UnsupportedError(f"ONNX Runtime has no {device}; use 'cpu'")
        if device.kind == "npu":
            settings["fixed_shapes"] = "1"
        return settings

    def fit(self, source: ModelSource, settings: Mapping[str, str]) -> ModelSource:
        if not (provider := settings.get("provider")):
            return source
        source = accelerate(source, _LACKING.get(provider, ()))
        if provider == "CUDA":
            return replace(source, settings={**source.settings, **_for_cuda(source, settings)})
        return source

    def computes_in_half(self, device: Device, options: Mapping[str, object]) -> bool:
        lowered = _LOW_PRECISION & entries(options, "provider_options").items()
        return device.kind == "npu" or bool(lowered)

    def exports(self, settings: Mapping[str, str]) -> bool:
        return settings.get("provider") in COMPILING


def _for_cuda(source: ModelSource, settings: Mapping[str, str]) -> dict[str, str]:
    """Both settings follow core/providers/cuda/nn/conv.cc in ONNX Runtime's source."""
    convolutions, is_half = 0, False
    with suppress(Exception):  # If the file is damaged, the engine says how.
        convolutions = sum(n.kind in _CONVOLUTIONS for n in read_graph(source, "").main.nodes)
        is_half = narrowest_type(source.blob, source.format) == "float16"
    added = {}
    # TF32, the default, keeps only 10 bits of each factor. So does float16, whose convolutions
    # would lose the tensor cores if TF32 were off.
    if "provider_option:use_tf32" not in settings:
        added["provider_option:use_tf32"] = "1" if is_half else "0"
    # A convolution remembers one input shape, and plans again whenever that changes.
    if convolutions > _FEW_CONVOLUTIONS and source.size <= _WORTH_COPYING:
        added["session_per_size"] = "1"
    return added


def _library(wheel: Wheel) -> str:
    return f"onnxruntime/capi/libonnxruntime.so.{'.'.join(map(str, wheel.release[:2]))}.*"


def _build(name: str) -> Wheel | None:
    """From version 2 on, onnxruntime-qnn is a plug-in and has no such library."""
    wheel = Wheel.look_for(name)
    return wheel if wheel and any(wheel.root.glob(_library(wheel))) else None


def _only_holds_back(intels: Wheel) -> bool:
    """Intel's build is too old for the plug-ins, and adds nothing without Intel's hardware."""
    plain = _build("onnxruntime")
    newer = plain is not None and plain.release > intels.release
    return newer and not (may_have_intel_gpu() or "intel_vpu" in npu_drivers())


def _wheel() -> Wheel:
    for variant in _VARIANTS:
        wheel = _build(f"onnxruntime-{variant}")
        if wheel and not (variant == "openvino" and _only_holds_back(wheel)):
            return wheel
    return Wheel.find("onnxruntime", install="run: pip install 'onnxruntime>=1.21,<2'")


def _refuse_to_overwrite(config: Mapping[str, str]) -> None:
    path = config.get("ep.context_file_path", "")
    if config.get("ep.context_enable") == "1" and os.path.lexists(path):
        raise InputError(
            f"ep.context_file_path is {path!r}, which ONNX Runtime will not write over; "
            "remove it, or use asyncnnfw.compile_model"
        )


ENGINE = OnnxRuntime()
