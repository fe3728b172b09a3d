"""The on-device compiler. onert's wheels have its calls, but not the libraries behind them."""

import json
import os
import re
from pathlib import Path

from asyncnnfw._engines.onert import LIBRARY_VARIABLE, plug_ins
from asyncnnfw._errors import StateError, UnsupportedError
from asyncnnfw._options import require
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._execution import Execution
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._preparation import Preparation
from asyncnnfw.nnfw._settings import Settings
from asyncnnfw.nnfw._values import CodegenPreference, PathLike, QuantizationType, c_path, count_of

_QUANTIZER = "libonert_odc.so"


class OnDeviceCompiler:
    """Owns the quantization type and the paths to write to. Each is also replayed by Settings."""

    def __init__(
        self, settings: Settings, model: LoadedModel, preparation: Preparation, execution: Execution
    ) -> None:
        self._settings, self._model = settings, model
        self._preparation, self._execution = preparation, execution
        self._type: QuantizationType | None = None
        self._quantized_path = self._codegen_path = b""

    def set_quantization_type(self, kind: QuantizationType | str) -> None:
        kind = QuantizationType.parse(kind)
        self._settings.apply(self._model.native, NativeSession.set_quantization_type, kind)
        self._type = kind

    def set_quantized_path(self, path: PathLike) -> None:
        encoded = c_path(path)
        self._settings.apply(self._model.native, NativeSession.set_quantized_model_path, encoded)
        self._quantized_path = encoded

    def set_codegen_path(self, path: PathLike) -> None:
        encoded = c_path(path)
        self._settings.apply(self._model.native, NativeSession.set_codegen_model_path, encoded)
        self._codegen_path = encoded

    def set_records_count(self, count: int) -> None:
        self._needs(_QUANTIZER)
        setter = NativeSession.set_odc_param_minmax_records_count
        self._settings.apply(self._model.native, setter, count_of("count", count))

    def delete_minmax_file(self) -> None:
        self._needs(_QUANTIZER)
        self._model.native.odc_delete_minmax_file()

    def quantize(self) -> str:
        """Writes the quantized model, and returns its path."""
        self._needs(_QUANTIZER)
        if not self._quantized_path or self._type is None:
            raise StateError("quantize needs set_quantization_type and set_quantized_model_path")
        self._model.reopen(by_path=True).quantize()
        return os.fsdecode(self._quantized_path)

    def codegen(self, target: str, preference: CodegenPreference | str) -> Path:
        """Writes the compiled model, and returns a package that holds it."""
        name, choice = _generator(target), CodegenPreference.parse(preference)
        self._needs(f"lib{target}.so")
        if not self._codegen_path:
            raise StateError("codegen needs set_codegen_model_path first")
        self._model.reopen(by_path=True).codegen(name, choice)
        # Nothing in a compiled file tells its format, so it can be read only through a package.
        package = self._model.copy.folder / "compiled"
        (package / "metadata").mkdir(parents=True, exist_ok=True)
        manifest = {"models": [os.fsdecode(self._codegen_path)]}
        (package / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
        return package

    def run(self, target: str, preference: CodegenPreference | str) -> None:
        name, choice = _generator(target), CodegenPreference.parse(preference)
        self._needs(_QUANTIZER)  # Without it onert records for ever, and reports success.
        if not (self._quantized_path and self._codegen_path):
            raise StateError("set the quantized and the codegen model paths first")
        self._execution.check_can_record()
        self._preparation.require_path()
        self._execution.run(lambda native: native.run_with_auto_compilation(name, choice))

    def _needs(self, library: str) -> None:
        if not plug_ins(self._model.copy.library, library):
            raise UnsupportedError(
                f"this build of onert lacks {library}, as the wheels do; "
                f"set {LIBRARY_VARIABLE} to a build that has it"
            )


def _generator(target: str) -> bytes:
    holds = isinstance(target, str) and re.fullmatch(r"[\w-]+-gen", target)
    require(bool(holds), "target", target, "a generator's name, such as 'tvn-gen'")
    return target.encode()
