"""Drives onert's on-device compiler, or LiteRT's quantizer where onert's build lacks one."""

import json
import logging
import os
import re
from pathlib import Path

from asyncnnfw._compiling.quantizing.quantize import require_tool, write_quantized
from asyncnnfw._compiling.quantizing.tasks import Scheme
from asyncnnfw._engines.onert import LIBRARY_VARIABLE
from asyncnnfw._errors import Error, StateError, UnsupportedError
from asyncnnfw._models.source import read_file
from asyncnnfw._options import require
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.made_up import made_up_requests
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._execution import Execution
from asyncnnfw.nnfw._io_tensors import Recording
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._settings import Settings
from asyncnnfw.nnfw._values import CodegenPreference, PathLike, QuantizationType, c_path, count_of

_QUANTIZER = "libonert_odc.so"
_DEFAULT_RECORDS = 100
log = logging.getLogger("asyncnnfw")

_SCHEMES: dict[QuantizationType, Scheme] = {
    QuantizationType.U8_ASYM: "uint8",
    QuantizationType.WO_I8_SYM: "weights",
}
_MOST_ERROR = 0.25  # These calls return no report, so a result that is worse must not load.


class OnDeviceCompiler:
    """Owns the quantization type and the paths to write to. Settings replays each of them."""

    def __init__(self, settings: Settings, model: LoadedModel, execution: Execution) -> None:
        self._settings, self._model, self._execution = settings, model, execution
        self.quantizer, self._records = Quantizer(model, execution), _DEFAULT_RECORDS
        self._type: QuantizationType | None = None
        self._quantized_path = self._codegen_path = b""

    def set_quantization_type(self, given: object) -> None:
        kind = QuantizationType.parse(given)
        self._settings.apply(self._model.native, NativeSession.set_quantization_type, kind)
        self._type = kind
        if not self._has(_QUANTIZER):
            self.quantizer.expect(kind)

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
        self._execution.recording.clear()

    def quantize(self) -> str:
        if not self._quantized_path or self._type is None:
            raise StateError("quantize needs set_quantization_type and set_quantized_model_path")
        path = os.fsdecode(self._quantized_path)
        if self._has(_QUANTIZER):
            self._model.reopen(by_path=True).quantize()
        else:
            self.quantizer.write(self._type, path)
        return path

    def codegen(self, target: str, preference: object) -> Path:
        """Writes the compiled model, and returns a package that holds it."""
        name, choice = _generator(target), CodegenPreference.parse(preference)
        if not self._has(library := f"lib{target}.so"):
            raise UnsupportedError(
                f"this build of onert lacks {library}, as the wheels do; "
                f"set {LIBRARY_VARIABLE} to a build that has it"
            )
        if not self._codegen_path:
            raise StateError("codegen needs set_codegen_model_path first")
        self._model.reopen(by_path=True).codegen(name, choice)
        # Nothing in a compiled file tells its format, so it can be read only through a package.
        package = self._model.copy.folder / "compiled"
        (package / "metadata").mkdir(parents=True, exist_ok=True)
        manifest = {"models": [os.fsdecode(self._codegen_path)]}
        (package / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
        return package

    def run(self, target: str, preference: object) -> None:
        name, choice = _generator(target), CodegenPreference.parse(preference)
        if not self._has(_QUANTIZER):  # onert would record for ever, and report success.
            if not self._quantized_path:
                raise StateError("run_with_auto_compilation needs set_quantized_model_path first")
            kind = self._type or QuantizationType.U8_ASYM
            self.quantizer.run(kind, os.fsdecode(self._quantized_path), self._records)
            return
        if not (self._quantized_path and self._codegen_path):
            raise StateError("set the quantized and the codegen model paths first")
        self._execution.check_can_record()
        self._execution.preparation.require_path()
        self._execution.run(lambda native: native.run_with_auto_compilation(name, choice))

    def _has(self, library: str) -> bool:
        return library in self._model.copy.plug_ins


def _generator(target: str) -> bytes:
    holds = isinstance(target, str) and re.fullmatch(r"[\w-]+-gen", target)
    require(bool(holds), "target", target, "a generator's name, such as 'tvn-gen'")
    return target.encode()


class Quantizer:
    """Owns the progress of automatic compilation, and says which runs are recorded."""

    def __init__(self, model: LoadedModel, execution: Execution) -> None:
        self._model, self._execution = model, execution
        self._preparation, self._recording = execution.preparation, execution.recording
        self.reset()

    def reset(self) -> None:
        self.status: str | None = None
        self.release()

    def release(self) -> None:
        self._result: bytes | None = None  # The model that the next automatic run changes to.
        self._recording.wanted = False
        self._recording.clear()

    def expect(self, kind: QuantizationType) -> None:
        self._recording.wanted = kind is QuantizationType.U8_ASYM or self.status == "recording"

    def write(self, kind: QuantizationType, path: str) -> None:
        """Leaves the file as it was, unless onert has run the result in another process."""
        model, requests = self._checked_model(kind), self._requests(kind)
        signature = self._model.tensors.signature.name or None
        options = {"engine": "onert", "signature": signature}
        report = write_quantized(
            model, path, requests, Job(), _SCHEMES[kind], _MOST_ERROR, **options
        )
        log.info("wrote %r from %d requests: %s", path, len(requests), report)

    def run(self, kind: QuantizationType, path: str, records: int) -> None:
        """Runs once. The run that completes the records also quantizes, and the next switches."""
        if self._result:
            self._switch(self._result)
            return
        if self.status is None:
            try:
                self._checked_model(kind)
                self.status, self._recording.wanted = "recording", True
            except UnsupportedError as error:
                self._give_up(error)
        self._execution.run()
        if self.status == "recording" and self._recording.runs >= records:
            try:
                self.write(kind, path)
                result = read_file(Path(path), repr(path))
            except Error as error:
                self._give_up(error)
            else:
                self.release()
                self._result = result

    def _switch(self, result: bytes) -> None:
        try:
            with self._model.replaced(result):
                self._preparation.model_changed()
                self._execution.run()
        except Error as error:
            self._preparation.model_changed()
            self._execution.run()  # If this fails too, the request is at fault, and not the model.
            self._give_up(error)
        else:
            self.status = "quantized"
            self.release()

    def _give_up(self, error: Error) -> None:
        log.warning("run_with_auto_compilation goes on in float: %s", error)
        self.status = f"float: {error}"
        self.release()

    def _checked_model(self, kind: QuantizationType) -> memoryview:
        if (model := self._model.copy.tflite) is None or kind not in _SCHEMES:
            raise UnsupportedError(
                "this build of onert lacks libonert_odc.so, as the wheels do, and without it only "
                "a lone TFLite model can be quantized, to 'u8_asym' or 'wo_i8_sym'; "
                f"for any other, set {LIBRARY_VARIABLE} to a build that has it"
            )
        require_tool("tflite")
        return model

    def _requests(self, kind: QuantizationType) -> list[list[Array]]:
        tensors = self._model.tensors
        if recorded := self._recording.requests_for(tensors):
            return recorded
        calibrates, bound = kind is QuantizationType.U8_ASYM, Recording()
        if all(tensor.array is not None for tensor in tensors.inputs):
            bound.add(tensors)
        if requests := bound.requests_for(tensors):
            if calibrates:
                log.warning("no run was recorded, so quantize has only the inputs that are bound")
            return requests
        if calibrates:
            raise StateError(
                "'u8_asym' is calibrated on real inputs; run the model on some after "
                "set_quantization_type, and then call quantize"
            )
        return made_up_requests([tensor.declared for tensor in tensors.inputs], 4)
