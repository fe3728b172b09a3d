import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path

from asyncnnfw._engines.base import Engine, Wheel, doubling
from asyncnnfw._engines.gpus import npu_drivers, webgpu_adapter
from asyncnnfw._engines.options import FOR_NPUS, choice, flag
from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._options import Device


class LiteRT(Engine):
    name = "litert"
    formats = frozenset({"tflite"})
    options = frozenset(
        {"cpu_fallback", "npu_compiler", "npu_dispatch", "precision", "software_gpu", *FOR_NPUS}
    )
    checks_late = True
    checks_indices = True
    survives_fork = True

    def thread_steps(self, cpus: int) -> list[int]:
        return doubling(cpus)

    def locate(self) -> Path:
        wheel = _wheel()
        wheel.require("ai-edge-litert", "2.3", "2.5")
        return wheel.file("ai_edge_litert/libLiteRt.so")

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        library = self.locate()
        settings = {
            "library": str(library),
            "device": device.kind,
            "precision": choice(options, "precision", "float32", "float16"),
            "hardware": "XNNPACK",
        }
        software, folders = flag(options, "software_gpu"), _npu_folders(options)
        if flag(options, "cpu_fallback"):
            if _wheel().release < (2, 4):  # It cannot tell whether the CPU took everything.
                raise UnsupportedError("cpu_fallback needs ai-edge-litert 2.4 or later")
            settings["cpu_fallback"] = "1"
        if device.kind == "gpu":
            if not library.with_name("libLiteRtWebGpuAccelerator.so").exists():
                raise UnsupportedError("this ai-edge-litert wheel has no GPU accelerator")
            settings["hardware"] = f"WebGPU on {webgpu_adapter(device, software)}"
        elif device.index:
            raise UnsupportedError(f"LiteRT has no {device}; use {device.kind!r}")
        elif device.kind == "npu":
            settings |= folders if "npu_dispatch" in folders else _intel_npu(library) | folders
            settings["fixed_shapes"] = "1"
            settings["hardware"] = f"the NPU behind {settings['npu_dispatch']}"
        return settings


def _wheel() -> Wheel:
    return Wheel.find("ai-edge-litert", install="run: pip install ai-edge-litert")


def _npu_folders(options: Mapping[str, object]) -> dict[str, str]:
    folders = {}
    for key in options.keys() & {"npu_compiler", "npu_dispatch"}:
        folder = options[key]
        if not isinstance(folder, str | os.PathLike) or not Path(folder).is_dir():
            raise InputError(f"{key} must be the folder of the NPU maker's plug-in, got {folder!r}")
        folders[key] = str(Path(folder).absolute())
    return folders


def _intel_npu(library: Path) -> dict[str, str]:
    """Finds the plug-ins for Intel's NPU, the only one that the wheel can drive by itself."""
    vendor = library.parent / "vendors" / "intel_openvino"
    if "intel_vpu" not in npu_drivers() or not (vendor / "dispatch").is_dir():
        raise UnsupportedError(
            "there is no Intel NPU; for another maker's, give the folders of its LiteRT plug-ins "
            "as engine_options={'npu_dispatch': ..., 'npu_compiler': ...}"
        )
    for plugin in vendor.glob("*/*.so"):
        _require_its_openvino(plugin)
    return {"npu_dispatch": str(vendor / "dispatch"), "npu_compiler": str(vendor / "compiler")}


def _require_its_openvino(plugin: Path) -> None:
    """A plug-in links to one exact release, which it looks for in the openvino wheel."""
    try:
        ctypes.CDLL(str(plugin))
    except OSError as error:
        if not (needed := re.search(r"libopenvino\w*\.so\.(\d\d)(\d)(\d)", str(error))):
            raise UnsupportedError(f"LiteRT's Intel NPU plug-in does not load: {error}") from None
        raise UnsupportedError(
            f"LiteRT's Intel NPU plug-ins need {needed[0]}; run: "
            f"pip install openvino==20{'.'.join(needed.groups())}"
        ) from None


ENGINE = LiteRT()
