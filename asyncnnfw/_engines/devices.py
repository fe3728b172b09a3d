from collections.abc import Iterator
from dataclasses import dataclass

from asyncnnfw._engines.base import refuse_after_fork
from asyncnnfw._engines.registry import NAMES, engine_named
from asyncnnfw._errors import UnsupportedError
from asyncnnfw._options import DEVICE_KINDS, Device

_MOST_OF_A_KIND = 16


@dataclass(frozen=True)
class DeviceInfo:
    """One engine on one device.

    Attributes:
        engine: The engine's name, as `open_session` takes it.
        device: The device's name, likewise.
        usable: Whether the engine can use the device on this machine.
        detail: The backend and hardware, or why it is not usable.
    """

    __module__ = "asyncnnfw"

    engine: str
    device: str
    usable: bool
    detail: str


def devices() -> list[DeviceInfo]:
    """Lists each engine's "cpu", "gpu" and "npu", usable or not, and any others such as "gpu:1".

    It loads the engines' libraries and asks their drivers, so it may block for a second or more.
    """
    return [found for name in NAMES for kind in DEVICE_KINDS for found in _of_kind(name, kind)]


def _of_kind(name: str, kind: str) -> Iterator[DeviceInfo]:
    engine = engine_named(name)
    for index in range(1 if kind == "cpu" else _MOST_OF_A_KIND):
        device = Device(kind, index)
        try:
            refuse_after_fork(engine)
            yield DeviceInfo(name, str(device), True, engine.describe(device))
        except UnsupportedError as error:
            if index == 0:
                yield DeviceInfo(name, kind, False, str(error))
            return
