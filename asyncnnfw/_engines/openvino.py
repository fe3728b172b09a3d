from collections.abc import Mapping
from pathlib import Path

from asyncnnfw._engines.base import Engine, Wheel, claim
from asyncnnfw._engines.model import backends
from asyncnnfw._engines.options import FOR_NPUS, choice, flag
from asyncnnfw._errors import UnsupportedError
from asyncnnfw._options import Device

_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class OpenVino(Engine):
    name = "openvino"
    formats = frozenset({"ir", "onnx", "tflite"})
    options = frozenset({"int8_kernels", "precision", *FOR_NPUS})
    skips_empty = True

    def thread_steps(self, cpus: int) -> list[int]:
        return sorted({1, cpus})  # Each step is another compiled model.

    def locate(self) -> Path:
        wheel = Wheel.find("openvino", install="run: pip install 'openvino>=2025.4,<2026.6'")
        wheel.require("openvino", "2025.4", "2026.6")
        return wheel.file("openvino/libs/libopenvino_c.so.*")

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        settings = {"library": str(self.locate())}
        if "precision" in options:
            settings["precision"] = _PRECISIONS[choice(options, "precision", *_PRECISIONS)]
        if "int8_kernels" in options:
            settings["int8_kernels"] = "yes" if flag(options, "int8_kernels") else "no"
        # The CPU is not looked up, because a search for devices loads every plug-in and driver.
        if device == Device("cpu"):
            return settings | {"device": "CPU"}
        claim(self)
        if device.kind == "npu":
            settings["fixed_shapes"] = "1"
        return settings | {"device": self._find(device)[0]}

    def describe(self, device: Device) -> str:
        name, hardware = self._find(device)
        return f"{name} plug-in on {hardware.strip()}"

    def exports(self, settings: Mapping[str, str]) -> bool:
        return True

    def _find(self, device: Device) -> tuple[str, str]:
        found = backends(self.name, {"library": str(self.locate())})
        # A lone device is "GPU", and several are "GPU.0", "GPU.1" and so on.
        alike = [entry for entry in found if entry[0].partition(".")[0] == device.kind.upper()]
        if device.kind == "gpu":  # It lists any maker's that has OpenCL, but supports only Intel's.
            alike = [entry for entry in alike if "intel" in entry[1].lower()]
        if device.index < len(alike):
            return alike[device.index]
        advice = "" if alike else f"; it needs an Intel {device.kind.upper()} and its driver"
        names = ", ".join(f"{name} ({hardware.strip()})" for name, hardware in found)
        raise UnsupportedError(f"OpenVINO finds no {device}, only {names}{advice}")


ENGINE = OpenVino()
