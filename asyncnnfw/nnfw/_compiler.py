"""The on-device compiler. The wheels have its calls, but not the libraries behind them."""

import json
import os
import re

from asyncnnfw._engines.onert import LIBRARY_VARIABLE, plug_ins
from asyncnnfw._errors import StateError, UnsupportedError
from asyncnnfw._options import require
from asyncnnfw.nnfw._inference import Inference
from asyncnnfw.nnfw._order import CONFIGURABLE, READY, blocking, plain
from asyncnnfw.nnfw._values import (
    CodegenPreference,
    PathLike,
    QuantizationType,
    c_path,
    count_of,
)

_QUANTIZER = "libonert_odc.so"


class Compiler(Inference):
    _quantized_path = _codegen_path = b""

    @plain(*CONFIGURABLE)
    def set_quantization_type(self, kind: QuantizationType | str) -> None:
        number = QuantizationType.parse(kind)
        self._apply("quantization", lambda native: native.set_quantization_type(number))

    @plain(*CONFIGURABLE)
    def set_quantized_model_path(self, path: PathLike) -> None:
        self._quantized_path = encoded = c_path(path)
        self._apply("quantized", lambda native: native.set_quantized_model_path(encoded))

    @plain(*CONFIGURABLE)
    def set_codegen_model_path(self, path: PathLike) -> None:
        self._codegen_path = encoded = c_path(path)
        self._apply("codegen", lambda native: native.set_codegen_model_path(encoded))

    @plain(*CONFIGURABLE)
    def set_odc_param_minmax_records_count(self, count: int) -> None:
        """How many runs `run_with_auto_compilation` records before it quantizes."""
        self._needs(_QUANTIZER)
        runs = count_of("count", count)
        self._apply("records", lambda native: native.set_odc_param_minmax_records_count(runs))

    @plain(*CONFIGURABLE)
    def delete_odc_minmax_file(self) -> None:
        self._needs(_QUANTIZER)
        self._native.odc_delete_minmax_file()

    @blocking(*CONFIGURABLE)
    def quantize(self) -> None:
        """Writes the quantized model, and loads it in place of this one."""
        self._needs(_QUANTIZER)
        if not self._quantized_path or "quantization" not in self._settings:
            raise StateError("quantize needs set_quantization_type and set_quantized_model_path")
        self._reopen(self._backends or ["cpu"], by_path=True).quantize()
        self._load(os.fsdecode(self._quantized_path))

    @blocking(*CONFIGURABLE)
    def codegen(self, target: str, preference: CodegenPreference | str = "default") -> None:
        """Compiles the model for a target such as "tvn-gen", and loads the result in its place."""
        name, choice = _target(target), CodegenPreference.parse(preference)
        self._needs(f"lib{target}.so")
        if not self._codegen_path:
            raise StateError("codegen needs set_codegen_model_path first")
        self._reopen(self._backends or ["cpu"], by_path=True).codegen(name, choice)
        # A compiled model has no identifier, so it is read as a member of a package.
        package = self._model.folder / "compiled"
        (package / "metadata").mkdir(parents=True, exist_ok=True)
        manifest = {"models": [os.fsdecode(self._codegen_path)]}
        (package / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
        self._load(package)

    @blocking(*READY)
    def run_with_auto_compilation(
        self, target: str, preference: CodegenPreference | str = "default"
    ) -> None:
        """Runs and records ranges, until it has enough to quantize and compile the model."""
        name, choice = _target(target), CodegenPreference.parse(preference)
        self._needs(_QUANTIZER)  # Without it onert records for ever, and reports success.
        if not (self._quantized_path and self._codegen_path):
            raise StateError("set the quantized and the codegen model paths first")
        self._check_can_record()
        self._stale |= not self._by_path
        self._bind()
        self._finish(lambda: self._native.run_with_auto_compilation(name, choice))

    def _needs(self, library: str) -> None:
        if not plug_ins(self._model.library, library):
            raise UnsupportedError(
                f"this build of onert lacks {library}, as the wheels do; "
                f"set {LIBRARY_VARIABLE} to a build that has it"
            )


def _target(target: str) -> bytes:
    holds = isinstance(target, str) and re.fullmatch(r"[\w-]+-gen", target)
    require(bool(holds), "target", target, "a generator's name, such as 'tvn-gen'")
    return target.encode()
