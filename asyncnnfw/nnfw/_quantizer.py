"""Quantizes with LiteRT's tool, in the forms that onert runs, where onert has no quantizer."""

import logging
from pathlib import Path

from asyncnnfw._compiling.quantizing.child import require_tool
from asyncnnfw._compiling.quantizing.quantize import write_quantized
from asyncnnfw._compiling.quantizing.tasks import Scheme
from asyncnnfw._engines.onert import LIBRARY_VARIABLE
from asyncnnfw._errors import Error, StateError, UnsupportedError
from asyncnnfw._models.source import read_file
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.made_up import made_up_requests
from asyncnnfw.nnfw._execution import Execution
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._preparation import Preparation
from asyncnnfw.nnfw._recording import Recording
from asyncnnfw.nnfw._values import QuantizationType

log = logging.getLogger("asyncnnfw")

_SCHEMES: dict[QuantizationType, Scheme] = {
    QuantizationType.U8_ASYM: "uint8",
    QuantizationType.WO_I8_SYM: "weights",
}
_MOST_ERROR = 0.25  # These calls return no report, so a result that is worse must not load.


class Quantizer:
    """Owns the progress of automatic compilation, and says which runs are recorded."""

    def __init__(
        self,
        model: LoadedModel,
        preparation: Preparation,
        execution: Execution,
        recording: Recording,
    ) -> None:
        self._model, self._preparation, self._execution = model, preparation, execution
        self._recording = recording
        self.reset()

    def reset(self) -> None:
        """Forgets everything, as a newly loaded model needs."""
        self.status: str | None = None
        self.release()

    def release(self) -> None:
        self._result: bytes | None = None  # The model that the next automatic run changes to.
        self._recording.wanted = False
        self._recording.clear()

    def expect(self, kind: QuantizationType) -> None:
        """Records the runs from now on, if this type needs calibrating."""
        self._recording.wanted = kind is QuantizationType.U8_ASYM or self.status == "recording"

    def forget_runs(self) -> None:
        self._recording.clear()

    def write(self, kind: QuantizationType, path: str) -> None:
        """Leaves the file as it was, unless onert has run the result in another process."""
        model, requests = self._checked_model(kind), self._requests(kind)
        signature = self._model.tensors.signature.name or None
        report = write_quantized(
            model,
            path,
            requests,
            Job(),
            _SCHEMES[kind],
            _MOST_ERROR,
            engine="onert",
            signature=signature,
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
        """The recorded runs' inputs, or else those that are bound."""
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
