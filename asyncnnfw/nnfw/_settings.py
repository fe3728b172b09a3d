"""Records what the caller has set, so that it can be replayed on a new native session."""

import ctypes
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from asyncnnfw._engines.onert import check_backends
from asyncnnfw._errors import InputError, ModelError, StateError
from asyncnnfw._options import require
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._values import ExecuteConfig, PathLike, PrepareConfig, c_path, c_string

T = TypeVar("T")
Kernel: TypeAlias = Callable[[list[Array], list[Array], bytes], object]

_SWITCH = "[01]"
_CONFIG_VALUES = {
    "EXECUTOR": "Linear|Dataflow|Parallel",
    "GRAPH_DOT_DUMP": "[012]",
    "NUM_THREADS": "-1|[1-9][0-9]{0,2}",
    "PROFILING_MODE": _SWITCH,
    "USE_SCHEDULER": _SWITCH,
}


class Settings:
    """Owns every setting that is not about one tensor. They outlast a change of model.

    A method that takes the current native session gives it the setting first, so a setting
    that onert refuses is never recorded.
    """

    def __init__(self) -> None:
        self._workspace = b""
        self._kernels: dict[str, Any] = {}
        self._backends: list[str] = []
        self._per_operation: dict[int, str] = {}
        self._config = {"EXECUTOR": "Linear"}
        self._setters: dict[Callable[[NativeSession, Any], None], Any] = {}
        self.prepare_configs: set[PrepareConfig] = set()
        self.execute_configs: set[ExecuteConfig] = set()

    def set_workspace(self, path: PathLike) -> None:
        folder = c_path(path)
        usable = os.path.isdir(folder) and os.access(folder, os.W_OK)  # noqa: PTH112
        require(usable, "the workspace", path, "a folder that can be written to")
        self._workspace = folder

    def set_kernel(self, name: str, kernel: Kernel | int | ctypes.c_void_p) -> None:
        c_string("name", name)
        address = _address(kernel)
        usable = callable(address) or (type(address) is int and 0 < address < 2**64)
        require(usable, "kernel", kernel, "a callable, or a C function or its address")
        self._kernels[name] = kernel

    def drop_kernels(self) -> None:
        """Call it only once no native session is left, as one may hold a kernel's address."""
        self._kernels.clear()

    def set_backends(
        self, native: NativeSession, library: Path, backends: str | Sequence[str]
    ) -> None:
        names = check_backends(library, backends)
        native.set_available_backends(";".join(names).encode())
        self._backends = names

    def set_backends_per_operation(
        self, native: NativeSession, library: Path, backends: str | Mapping[int, str]
    ) -> None:
        if isinstance(backends, Mapping):
            backends = ";".join(f"{index}={name}" for index, name in backends.items())
        holds = isinstance(backends, str) and re.fullmatch(r"([0-9]{1,9}=\w+(;|$))+", backends)
        require(bool(holds), "backends", backends, "such as '0=ruy;1=cpu'")
        pairs = {int(index): name for index, name in re.findall(r"(\d+)=(\w+)", backends)}
        check_backends(library, list(pairs.values()))
        pairs = self._per_operation | pairs
        text = ";".join(f"{index}={name}" for index, name in pairs.items()).encode()
        self.apply(native, NativeSession.set_backends_per_operation, text)
        self._per_operation = pairs

    def set_config(self, native: NativeSession, key: str, value: str | int) -> None:
        keys = ", ".join(_CONFIG_VALUES)
        require(isinstance(key, str) and key in _CONFIG_VALUES, "key", key, f"one of {keys}")
        text, pattern = str(int(value) if isinstance(value, bool) else value), _CONFIG_VALUES[key]
        require(bool(re.fullmatch(pattern, text)), key, value, f"a match for {pattern}")
        native.set_config(key.encode(), text.encode())
        self._config[key] = text

    def set_execute_config(self, native: NativeSession, given: object) -> None:
        key = ExecuteConfig.parse(given)
        profiles = PrepareConfig.PROFILE in self.prepare_configs
        if key is ExecuteConfig.PROFILE and not (profiles or "PROFILING_MODE" in self._config):
            raise StateError("profiling needs set_prepare_config('profile') before prepare")
        native.set_execute_config(key)
        self.execute_configs.add(key)

    def reset_execute_config(self, native: NativeSession) -> None:
        native.reset_execute_config()
        self.execute_configs.clear()

    def apply(
        self, native: NativeSession, setter: Callable[[NativeSession, T], None], value: T
    ) -> None:
        setter(native, value)
        self._setters[setter] = value

    def value_of(self, setter: Callable[[NativeSession, T], None]) -> T | None:
        return self._setters.get(setter)

    def get_config(self, native: NativeSession, key: str) -> str:
        known = isinstance(key, str) and key in ("BACKENDS", *self._config)
        require(known, "key", key, "BACKENDS, EXECUTOR or one that has been set")
        if key in ("BACKENDS", "EXECUTOR"):
            return native.get_config(key.encode())
        return self._config[key]

    def backends(self, default: str = "cpu") -> list[str]:
        return self._backends or [default]

    @property
    def executor(self) -> str:
        return self._config["EXECUTOR"]

    @property
    def internal_outputs(self) -> bool:
        return PrepareConfig.ENABLE_INTERNAL_OUTPUT_ALLOC in self.prepare_configs

    def check_backends_cover_operations(self, backends: Sequence[str]) -> None:
        """onert may crash on an operation that is given to a backend which is not available."""
        if absent := set(self._per_operation.values()) - set(backends):
            raise InputError(
                f"an operation is given to {min(absent)!r}, but the available backends are "
                f"{list(backends)}; add it with set_available_backends"
            )

    # Replaying, in the order that a new native session needs

    def replay_before_load(
        self, native: NativeSession, custom_operators: Iterable[str] = ()
    ) -> None:
        if self._workspace:
            native.set_workspace(self._workspace)
        for name in set(custom_operators):
            if name not in self._kernels:
                raise ModelError(
                    f"the model has the custom operator {name!r}; "
                    "call register_custom_operation for it before prepare"
                )
            native.register_custom_operation(name.encode(), _address(self._kernels[name]))

    def replay_after_load(self, native: NativeSession, backends: Sequence[str]) -> None:
        native.set_available_backends(";".join(backends).encode())
        for key, text in self._config.items():
            native.set_config(key.encode(), text.encode())
        for setter, value in self._setters.items():
            setter(native, value)

    def replay_before_prepare(self, native: NativeSession) -> None:
        for key in self.prepare_configs:
            native.set_prepare_config(key)

    def replay_after_prepare(self, native: NativeSession) -> None:
        for key in self.execute_configs:
            native.set_execute_config(key)


def _address(kernel: Any) -> Any:
    if isinstance(kernel, ctypes._CFuncPtr | ctypes.c_void_p):  # type: ignore[attr-defined]
        return ctypes.cast(kernel, ctypes.c_void_p).value
    return kernel
