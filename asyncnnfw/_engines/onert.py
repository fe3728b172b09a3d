"""onert, the runtime of Samsung ONE."""

import os
from collections.abc import Mapping
from pathlib import Path

from asyncnnfw._engines.base import Engine, Wheel
from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._options import Device

LIBRARY_VARIABLE = "ASYNCNNFW_ONERT_LIBRARY"

# In order of preference. The pool cannot use `train`, which crashes in nnfw_prepare.
_BACKENDS = {
    "cpu": ("cpu", "acl_neon", "xnnpack", "ruy"),
    "gpu": ("acl_cl",),
    "npu": ("trix",),
}


def plug_ins(library: Path, pattern: str) -> list[Path]:
    """Finds a build's libraries, which wheels and boards' packages put in different folders."""
    folder = library.resolve().parent
    return sorted(
        path for depth in ("", "nnfw/", "nnfw/*/") for path in folder.glob(depth + pattern)
    )


def installed_backends(library: Path) -> list[str]:
    return [path.stem.removeprefix("libbackend_") for path in plug_ins(library, "libbackend_*.so")]


def check_backends(library: Path, backends: object) -> list[str]:
    """Reads "a;b" or ["a", "b"]. onert itself would skip an absent backend in silence."""
    names = backends.split(";") if isinstance(backends, str) else backends
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise InputError(f"backends must be such as 'cpu' or ['ruy', 'cpu'], got {backends!r}")
    installed = installed_backends(library)
    for name in names:
        if name not in installed:
            raise UnsupportedError(
                f"onert's backend {name!r} is not installed; this build has {', '.join(installed)}"
                f". Set {LIBRARY_VARIABLE} to a build that has it"
            )
    return list(dict.fromkeys(names))


class Onert(Engine):
    name = "onert"
    formats = frozenset({"tflite", "circle", "nnpackage"})
    options = frozenset({"backends", "dispatch"})
    checks_late = True
    input_shapes = "narrower"  # It runs a dense layer on an input of any width.

    def locate(self) -> Path:
        if chosen := os.environ.get(LIBRARY_VARIABLE):
            if not os.path.isfile(chosen):  # noqa: PTH113 (Path.is_file raises where it may not look)
                raise UnsupportedError(
                    f"{LIBRARY_VARIABLE} is {chosen!r}, which is no file; point it at libonert.so"
                )
            return Path(chosen).absolute()
        wheel = Wheel.find(
            "onert",
            install=f"run `pip install onert` (Python 3.12 or earlier), or set {LIBRARY_VARIABLE}",
        )
        wheel.require("onert", "0.1.0", "0.2.1")
        return wheel.file("onert/native/libonert.so")

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        library = self.locate()
        dispatch = options.get("dispatch", "run")
        if dispatch not in ("run", "run_async"):
            raise InputError(f"dispatch must be 'run' or 'run_async', got {dispatch!r}")
        backends = check_backends(library, options.get("backends", _default(library, device)))
        # With a CPU backend in the list, onert would fall back to it and say nothing.
        if not set(backends) <= set(_BACKENDS[device.kind]):
            raise InputError(
                f"backends for device {str(device)!r} must be among "
                f"{', '.join(_BACKENDS[device.kind])}, got {options['backends']!r}"
            )
        return {"library": str(library), "backends": ";".join(backends), "dispatch": str(dispatch)}

    def describe(self, device: Device) -> str:
        return f"{_default(self.locate(), device)} backend"


def _default(library: Path, device: Device) -> str:
    if device.index:
        raise UnsupportedError(f"onert cannot choose among devices; use {device.kind!r}")
    installed = installed_backends(library)
    for name in _BACKENDS[device.kind]:
        if name in installed:
            return name
    raise UnsupportedError(
        f"this build of onert has no {device.kind.upper()} backend "
        f"({' or '.join(_BACKENDS[device.kind])}); set {LIBRARY_VARIABLE} to a build that has"
    )


ENGINE = Onert()
