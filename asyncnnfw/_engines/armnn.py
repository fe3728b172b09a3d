"""Arm NN, from the system, if its headers were there when this package was built."""

import importlib.resources
from collections.abc import Mapping
from pathlib import Path

from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.model import backends
from asyncnnfw._engines.options import choice
from asyncnnfw._errors import UnsupportedError
from asyncnnfw._options import Device

_BACKENDS = {Device("cpu"): ("CpuAcc", "CpuRef"), Device("gpu"): ("GpuAcc",)}


class ArmNn(Engine):
    name = "armnn"
    formats = frozenset({"tflite"})
    options = frozenset({"backend"})
    input_shapes = "none"
    checks_late = True

    def locate(self) -> Path:
        adapter = importlib.resources.files("asyncnnfw") / "libasyncnnfw-armnn.so"
        if not adapter.is_file():
            raise UnsupportedError(
                "asyncnnfw was built without Arm NN; install its development packages "
                "(libarmnn-dev and libarmnntfliteparser-dev on Debian), then reinstall from source"
            )
        return Path(str(adapter))

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        settings = {"library": str(self.locate())}
        if device not in _BACKENDS:
            raise UnsupportedError(f"Arm NN has no backend for {device}; use 'cpu' or 'gpu'")
        chosen = choice(options, "backend", "auto", *_BACKENDS[device])
        wanted = [name for name in _BACKENDS[device] if chosen in ("auto", name)]
        installed = sorted(name for name, _ in backends(self.name, settings))
        if not (usable := [name for name in wanted if name in installed]):
            raise UnsupportedError(
                f"Arm NN has no {' or '.join(wanted)} backend here (it has "
                f"{', '.join(installed) or 'none'}); install the package of that backend"
            )
        return settings | {"backends": ";".join(usable)}

    def describe(self, device: Device) -> str:
        return self.settings(device, {})["backends"].replace(";", " and ") + " backend"


ENGINE = ArmNn()
