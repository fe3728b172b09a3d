"""Loading, configuring and preparing.

onert cannot undo a failed prepare, and crashes if some shapes change after a good one. So every
setting is recorded, and each prepare replays them on a new nnfw session.
"""

import ctypes
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from asyncnnfw._engines.onert import check_backends
from asyncnnfw._errors import InferenceError, InputError, ModelError, StateError
from asyncnnfw._graphs.source import ModelLike
from asyncnnfw._options import require
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.nnfw._binding import Native
from asyncnnfw.nnfw._model import Model
from asyncnnfw.nnfw._order import CONFIGURABLE, READY, Ordered, State, blocking, plain
from asyncnnfw.nnfw._ports import Ports
from asyncnnfw.nnfw._values import ExecuteConfig, PathLike, PrepareConfig, c_path, c_string

Kernel: TypeAlias = Callable[[list[Array], list[Array], bytes], object]

_SWITCH = "[01]"
_CONFIG_VALUES = {
    "EXECUTOR": "Linear|Dataflow|Parallel",
    "GRAPH_DOT_DUMP": "[012]",
    "NUM_THREADS": "-1|[1-9][0-9]{0,2}",
    "PROFILING_MODE": _SWITCH,
    "USE_SCHEDULER": _SWITCH,
}


class Setup(Ordered):
    # These exist from the load to the close.
    _model: Model
    _native: Native
    _ports: Ports  # Of the chosen signature.
    _signatures: dict[str, Ports]

    def __init__(self, preflight: bool) -> None:
        super().__init__()
        self._preflight = preflight
        self._workspace = b""
        self._kernels: dict[str, Any] = {}
        self._backends: list[str] = []
        self._per_operation: dict[int, str] = {}
        self._config = {"EXECUTOR": "Linear"}
        self._settings: dict[str, Callable[[Native], None]] = {}
        self._prepare_configs: set[PrepareConfig] = set()
        self._execute_configs: set[ExecuteConfig] = set()
        self._stale = False  # Whether the next run must prepare again.
        self._proven = False  # Whether a run has shown that runs like it do not fail.
        self._by_path = False  # Whether `_native` knows the model's path.
        self._can_switch = False  # Whether `_native` can run any signature as it is declared.

    @plain(State.INITIALIZED)
    def set_workspace(self, path: PathLike) -> None:
        """The folder for onert's dumps and traces, in place of the working directory."""
        folder = c_path(path)
        usable = os.path.isdir(folder) and os.access(folder, os.W_OK)  # noqa: PTH112
        require(usable, "the workspace", path, "a folder that can be written to")
        self._workspace = folder

    @plain(State.INITIALIZED, State.MODEL_LOADED)
    def register_custom_operation(self, name: str, kernel: Kernel | int | ctypes.c_void_p) -> None:
        """Takes `kernel(inputs, outputs, options)`, or a C function: by ctypes, or its address.

        The callable fills the output arrays in place, and its exception fails the run.
        """
        c_string("name", name)
        address = _address(kernel)
        usable = callable(address) or (type(address) is int and 0 < address < 2**64)
        require(usable, "kernel", kernel, "a callable, or a C function or its address")
        self._kernels[name] = kernel

    @blocking(State.INITIALIZED)
    def load_model_from_path(self, path: PathLike) -> None:
        """Takes a TFLite or circle file, or an nnpackage folder."""
        require(isinstance(path, str | os.PathLike), "path", type(path), "a str or a Path")
        self._load(path)

    @blocking(State.INITIALIZED)
    def load_circle_from_buffer(self, buffer: bytes | bytearray | memoryview) -> None:
        """Takes a copy of a circle or TFLite file's bytes."""
        require(not isinstance(buffer, str | os.PathLike), "buffer", buffer, "a model's bytes")
        self._load(buffer)

    @plain(State.MODEL_LOADED)
    def set_available_backends(self, backends: str | Sequence[str]) -> None:
        """In order of preference, as "ruy;cpu" or a list."""
        self._use_backends(backends)

    @plain(State.MODEL_LOADED)
    def set_backends_per_operation(self, backends: str | Mapping[int, str]) -> None:
        """By operator index, as "0=ruy;1=cpu" or a mapping. Each must be an available backend."""
        if isinstance(backends, Mapping):
            backends = ";".join(f"{index}={name}" for index, name in backends.items())
        holds = isinstance(backends, str) and re.fullmatch(r"([0-9]{1,9}=\w+(;|$))+", backends)
        require(bool(holds), "backends", backends, "such as '0=ruy;1=cpu'")
        pairs = {int(index): name for index, name in re.findall(r"(\d+)=(\w+)", backends)}
        check_backends(self._model.library, list(pairs.values()))
        pairs = self._per_operation | pairs
        text = ";".join(f"{index}={name}" for index, name in pairs.items()).encode()
        self._apply("operations", lambda native: native.set_backends_per_operation(text))
        self._per_operation = pairs

    @plain(State.MODEL_LOADED)
    def set_config(self, key: str, value: str | int) -> None:
        keys = ", ".join(_CONFIG_VALUES)
        require(isinstance(key, str) and key in _CONFIG_VALUES, "key", key, f"one of {keys}")
        text, pattern = str(int(value) if isinstance(value, bool) else value), _CONFIG_VALUES[key]
        require(bool(re.fullmatch(pattern, text)), key, value, f"a match for {pattern}")
        self._native.set_config(key.encode(), text.encode())
        self._config[key] = text

    @plain(State.MODEL_LOADED)
    def get_config(self, key: str) -> str:
        """BACKENDS, EXECUTOR, or a key that has been set."""
        known = isinstance(key, str) and key in ("BACKENDS", *self._config)
        require(known, "key", key, "BACKENDS, EXECUTOR or one that has been set")
        if key in ("BACKENDS", "EXECUTOR"):
            return self._native.get_config(key.encode())
        return self._config[key]

    @plain(State.MODEL_LOADED)
    def set_prepare_config(self, key: PrepareConfig | str) -> None:
        self._prepare_configs.add(PrepareConfig.parse(key))

    @plain(State.MODEL_LOADED)
    def reset_prepare_config(self) -> None:
        self._prepare_configs.clear()

    @plain(*READY)
    def set_execute_config(self, key: ExecuteConfig | str) -> None:
        key = ExecuteConfig.parse(key)
        profiles = PrepareConfig.PROFILE in self._prepare_configs
        if key is ExecuteConfig.PROFILE and not (profiles or "PROFILING_MODE" in self._config):
            raise StateError("profiling needs set_prepare_config('profile') before prepare")
        self._native.set_execute_config(key)
        self._execute_configs.add(key)

    @plain(*READY)
    def reset_execute_config(self) -> None:
        self._native.reset_execute_config()
        self._execute_configs.clear()

    @plain(State.MODEL_LOADED)
    def configure_signature(self, signature: str) -> None:
        """Chooses the signature whose tensors the other calls mean, and that will be prepared."""
        self._model.needs_1_31("configure_signature")
        self._choose(signature)

    @plain(*READY)
    def set_signature_run(self, signature: str) -> None:
        """Chooses the signature to run. Each keeps its own shapes and bound arrays."""
        self._model.needs_1_31("set_signature_run")
        before = self._ports
        self._choose(signature)
        if self._ports is not before:
            self._stale, self._proven, self._state = True, False, State.PREPARED

    @blocking(*CONFIGURABLE)
    def prepare(self) -> None:
        """Compiles the model. Call it again only after a change, to learn the new output shapes."""
        if not self._stale:
            self._check_state("prepare", [State.MODEL_LOADED])
        self._prepare()

    def _load(self, source: ModelLike) -> None:
        model = Model(source, self._preflight)
        graph = model.graph()
        native = model.open(graph, self._before_load, by_path=False)
        specs = native.specs(True), native.specs(False)  # It refuses the types that onert lacks.
        self._configure(native, self._backends or ["cpu"])
        self._ports = Ports(graph, *(specs if graph.is_opaque else (graph.inputs, graph.outputs)))
        self._model, self._native = model, native
        self._signatures = {graph.signature: self._ports}
        self._state, self._proven, self._can_switch = State.MODEL_LOADED, False, False

    def _use_backends(self, backends: str | Sequence[str]) -> None:
        names = check_backends(self._model.library, backends)
        self._native.set_available_backends(";".join(names).encode())
        self._backends = names

    def _apply(self, key: str, setting: Callable[[Native], None]) -> None:
        setting(self._native)
        self._settings[key] = setting

    def _choose(self, signature: str) -> None:
        names = self._ports.graph.signatures
        known = isinstance(signature, str) and signature in names
        require(known, "signature", signature, f"one of the model's, {list(names)}")
        if signature not in self._signatures:
            graph = self._model.graph(signature)
            self._signatures[signature] = Ports(graph, graph.inputs, graph.outputs)
        self._ports = self._signatures[signature]

    def _changed(self) -> None:
        """After a change to a shape, layout or type."""
        if self._state in READY:
            self._ports.forget_outputs()
            self._stale, self._proven, self._state = True, False, State.PREPARED

    def _before_load(self, native: Native) -> None:
        if self._workspace:
            native.set_workspace(self._workspace)

    def _configure(self, native: Native, backends: Sequence[str]) -> None:
        native.set_available_backends(";".join(backends).encode())
        for key, value in self._config.items():
            native.set_config(key.encode(), value.encode())
        for setting in self._settings.values():
            setting(native)

    def _reopen(self, backends: Sequence[str], by_path: bool) -> Native:
        """A new nnfw session, with all that the caller has set."""
        graph = self._ports.graph
        if absent := set(self._per_operation.values()) - set(backends):  # onert may crash on it.
            raise InputError(
                f"an operation is given to {min(absent)!r}, but the available backends are "
                f"{list(backends)}; add it with set_available_backends"
            )

        def before_load(native: Native) -> None:
            self._before_load(native)
            for name in set(graph.custom_operators):
                if name not in self._kernels:
                    raise ModelError(
                        f"the model has the custom operator {name!r}; "
                        "call register_custom_operation for it before prepare"
                    )
                native.register_custom_operation(name.encode(), _address(self._kernels[name]))

        native = self._model.open(graph, before_load, by_path or bool(graph.custom_operators))
        self._configure(native, backends)
        self._ports.configure(native)
        return native

    @property
    def _outputs_inside(self) -> bool:
        return PrepareConfig.ENABLE_INTERNAL_OUTPUT_ALLOC in self._prepare_configs

    def _prepare(self) -> None:
        ports, graph = self._ports, self._ports.graph
        if "train" in self._backends:  # nnfw_prepare crashes on it.
            raise InputError("the backend 'train' is for train_prepare; set another for prepare")
        if self._can_switch and ports.as_declared and not self._outputs_inside:
            self._model.check(graph)
            self._native.set_signature_run(graph.signature.encode())
        else:
            # onert needs the model's path to switch signatures, and to quantize it.
            several = len(graph.signatures) > 1
            by_path = several or "quantized" in self._settings
            native = self._reopen(self._backends or ["cpu"], by_path)
            for key in self._prepare_configs:
                native.set_prepare_config(key)
            parallel = self._config["EXECUTOR"] == "Parallel"
            if parallel and not self._proven:  # That executor aborts if the run fails.
                native.set_config(b"EXECUTOR", b"Linear")
            try:
                native.prepare()
            except InferenceError as error:
                raise (ModelError if ports.as_declared else InputError)(str(error)) from None
            self._native, self._by_path = native, by_path
            ordinary = self._config["EXECUTOR"] == "Linear" and not graph.custom_operators
            self._can_switch = several and ordinary and graph.is_first and ports.as_declared
            self._can_switch &= self._model.is_1_31 and not self._outputs_inside
        ports.adopt_shapes(self._native)
        for index in range(len(ports.outputs) * self._outputs_inside):
            self._native.leave_output_inside(index)
        for setting in self._execute_configs:
            self._native.set_execute_config(setting)
        self._stale, self._state = False, State.PREPARED


def _address(kernel: Any) -> Any:
    """The address of a ctypes function. Any other kernel stays as it is."""
    if isinstance(kernel, ctypes._CFuncPtr | ctypes.c_void_p):  # type: ignore[attr-defined]
        return ctypes.cast(kernel, ctypes.c_void_p).value
    return kernel
