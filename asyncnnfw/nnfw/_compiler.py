"""The on-device compiler. onert's wheels lack its libraries, so `_quantizer.py` stands in."""

import json
import os
import re
from pathlib import Path

from asyncnnfw._engines.onert import LIBRARY_VARIABLE
from asyncnnfw._errors import StateError, UnsupportedError
from asyncnnfw._options import require
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._execution import Execution
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._preparation import Preparation
from asyncnnfw.nnfw._quantizer import Quantizer
from asyncnnfw.nnfw._settings import Settings
from asyncnnfw.nnfw._values import CodegenPreference, PathLike, QuantizationType, c_path, count_of

_QUANTIZER = "libonert_odc.so"
_DEFAULT_RECORDS = 100


class OnDeviceCompiler:
    """Owns the quantization type and the paths to write to. Each is also replayed by Settings."""

    def __init__(
        self,
        settings: Settings,
        model: LoadedModel,
        preparation: Preparation,
        execution: Execution,
        quantizer: Quantizer,
    ) -> None:
        self._settings, self._model = settings, model
        self._preparation, self._execution = preparation, execution
        self._quantizer, self._records = quantizer, _DEFAULT_RECORDS
        self._type: QuantizationType | None = None
        self._quantized_path = self._codegen_path = b""

    def set_quantization_type(self, kind: QuantizationType | str) -> None:
        kind = QuantizationType.parse(kind)
        self._settings.apply(self._model.native, NativeSession.set_quantization_type, kind)
        self._type = kind
        if not self._has(_QUANTIZER):
            self._quantizer.expect(kind)

    def set_quantized_path(self, path: PathLike) -> None:
        encoded = c_path(path)
        self._settings.apply(self._model.native, NativeSession.set_quantized_model_path, encoded)
        self._quantized_path = encoded

    def set_codegen_path(self, path: PathLike) -> None:
        encoded = c_path(path)
        self._settings.apply(self._model.native, NativeSession.set_codegen_model_path, encoded)
        self._codegen_path = encoded

    def set_records_count(self, count: int) -> None:
        self._records = count_of("count", count)
        if self._has(_QUANTIZER):
            setter = NativeSession.set_odc_param_minmax_records_count
            self._settings.apply(self._model.native, setter, self._records)

    def delete_minmax_file(self) -> None:
        if self._has(_QUANTIZER):
            self._model.native.odc_delete_minmax_file()
        self._quantizer.forget_runs()

    def quantize(self) -> str:
        """Writes the quantized model, and returns its path."""
        if not self._quantized_path or self._type is None:
            raise StateError("quantize needs set_quantization_type and set_quantized_model_path")
        path = os.fsdecode(self._quantized_path)
        if self._has(_QUANTIZER):
            self._model.reopen(by_path=True).quantize()
        else:
            self._quantizer.write(self._type, path)
        return path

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
        if not self._has(_QUANTIZER):  # onert would record for ever, and report success.
            if not self._quantized_path:
                raise StateError("run_with_auto_compilation needs set_quantized_model_path first")
            kind = self._type or QuantizationType.U8_ASYM
            self._quantizer.run(kind, os.fsdecode(self._quantized_path), self._records)
            return
        if not (self._quantized_path and self._codegen_path):
            raise StateError("set the quantized and the codegen model paths first")
        self._execution.check_can_record()
        self._preparation.require_path()
        self._execution.run(lambda native: native.run_with_auto_compilation(name, choice))

    def _has(self, library: str) -> bool:
        return self._model.copy.has_plug_in(library)

    def _needs(self, library: str) -> None:
        if not self._has(library):
            raise UnsupportedError(
                f"this build of onert lacks {library}, as the wheels do; "
                f"set {LIBRARY_VARIABLE} to a build that has it"
            )


def _generator(target: str) -> bytes:
    holds = isinstance(target, str) and re.fullmatch(r"[\w-]+-gen", target)
    require(bool(holds), "target", target, "a generator's name, such as 'tvn-gen'")
    return target.encode()
