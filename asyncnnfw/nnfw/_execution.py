"""Shapes and binds the tensors for inference, and runs the model."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from asyncnnfw._errors import InferenceError, InputError, ModelError, UnsupportedError
from asyncnnfw._options import require
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.inputs import InputReader, as_array, convert
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._io_tensors import IOTensor, Recording, Shape
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._order import READY, CallOrder, State
from asyncnnfw.nnfw._settings import Settings
from asyncnnfw.nnfw._values import ExecuteConfig, Layout, PrepareConfig

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

T = TypeVar("T")


class Preparation:
    """Owns what is known of how the model's native session was prepared.

    In the states PREPARED and FINISHED, that session matches the chosen signature's shapes,
    layouts and types, unless `stale` is true. Every run calls `refresh` first.
    """

    def __init__(self, order: CallOrder, settings: Settings, model: LoadedModel) -> None:
        self._order, self._settings, self._model = order, settings, model
        self.reset()

    def reset(self) -> None:
        self.stale = False  # Whether the next run must prepare again.
        # Whether a run at these shapes has succeeded, and no input values could fail the next.
        self.proven = False
        self._by_path = False  # Whether the native session knows the model's path.
        self._can_switch = False  # Whether it can run any signature as that is declared.

    def tensor_changed(self) -> None:
        if self._order.state in READY:
            self._model.tensors.forget_outputs()
            self.signature_changed()

    def signature_changed(self) -> None:
        self.stale, self.proven = True, False
        self._order.state = State.PREPARED

    def model_changed(self) -> None:
        self.reset()
        self.signature_changed()

    def require_path(self) -> None:
        """Makes the next run prepare again, unless the native session knows the model's path."""
        self.stale |= not self._by_path

    def run_failed(self) -> None:
        # The Dataflow executor crashes in the run after a failed one.
        self.stale = self._settings.executor != "Linear"

    def run_succeeded(self) -> None:
        if not (self.proven or self._model.tensors.shapes_follow_data):
            # The Linear executor stood in for Parallel until now, and the next run changes over.
            self.proven, self.stale = True, self._settings.executor == "Parallel"

    def refresh(self) -> None:
        settings, tensors = self._settings, self._model.tensors
        if self.stale or self._order.state is State.MODEL_LOADED:
            self.prepare()
        chained = tensors.signature.is_chained
        if tensors.shapes_follow_data and not (settings.internal_outputs or chained):
            # onert can give an output whose shape depends on the data only in its own memory.
            settings.prepare_configs.add(PrepareConfig.ENABLE_INTERNAL_OUTPUT_ALLOC)
            self.prepare()

    def prepare(self) -> None:
        settings, model, tensors = self._settings, self._model, self._model.tensors
        if "train" in settings.backends():  # nnfw_prepare crashes on it.
            raise InputError("the backend 'train' is for train_prepare; set another for prepare")
        if self._can_switch and tensors.as_declared and not settings.internal_outputs:
            model.copy.check(tensors.signature)
            model.native.set_signature_run(tensors.signature.name.encode())
        else:
            self._prepare_anew()
        tensors.adopt_shapes(model.native)
        if settings.internal_outputs:
            for index in range(len(tensors.outputs)):
                model.native.leave_output_inside(index)
        settings.replay_after_prepare(model.native)
        self.stale = False
        self._order.state = State.PREPARED

    def _prepare_anew(self) -> None:
        settings, model, tensors = self._settings, self._model, self._model.tensors
        signature = tensors.signature
        # onert needs the model's path to switch signatures, and to quantize it.
        several = len(signature.all_names) > 1
        by_path = several or bool(settings.value_of(NativeSession.set_quantized_model_path))
        native = model.reopen(by_path)
        settings.replay_before_prepare(native)
        if settings.executor == "Parallel" and not self.proven:
            native.set_config(b"EXECUTOR", b"Linear")  # Parallel aborts the process if a run fails.
        try:
            native.prepare()
        except InferenceError as error:
            raise (ModelError if tensors.as_declared else InputError)(str(error)) from None
        model.native = native
        self._by_path = by_path
        self._can_switch = (
            several
            and model.copy.is_1_31
            and signature.is_first
            and tensors.as_declared
            and settings.executor == "Linear"
            and not (signature.custom_operators or settings.internal_outputs)
        )


class Execution:
    """Runs the model, and owns the arrays that the run in progress writes into.

    Every change to a tensor's shape, layout or type goes through here, so that the preparation
    hears of it. A run ends in the state FINISHED with every result, or in PREPARED with none.
    """

    def __init__(self, order: CallOrder, settings: Settings, model: LoadedModel) -> None:
        self._order, self._settings, self._model = order, settings, model
        self.preparation, self.recording = Preparation(order, settings, model), Recording()
        self._destinations: list[Array] = []  # Empty if onert keeps the outputs in its own memory.

    def set_info(self, tensor: IOTensor, info: TensorInfo) -> None:
        require(isinstance(info, TensorInfo), "info", info, "a TensorInfo")
        dtype = tensor.info.dtype
        require(info.dtype == dtype, f"the dtype of {tensor}", info, str(dtype))
        self._model.tensors.check_shape(tensor, info.shape)
        self._resize(tensor, info.shape)

    def set_layout(self, tensor: IOTensor, layout: object) -> None:
        first = Layout.parse(layout) is Layout.CHANNELS_FIRST
        if first:
            self._model.copy.needs_1_31("the channels-first layout", "gives wrong results with")
        if first != tensor.channels_first:
            tensor.set_channels_first(first)
            self.preparation.tensor_changed()

    def set_type(self, tensor: IOTensor, dtype: "DTypeLike") -> None:
        self._model.copy.needs_1_31(f"set_{tensor.kind}_type")
        declared, wanted = tensor.declared, TensorInfo(shape=(), dtype=dtype).dtype
        as_float = wanted != declared.dtype
        if as_float and not (wanted == np.float32 and declared.is_quantized):
            raise InputError(
                f"only a quantized tensor can change type, and only to float32; "
                f"{tensor} is {declared!r}, and got {wanted}"
            )
        if as_float and declared.dtype != np.uint8:
            raise UnsupportedError(
                f"onert up to 1.31 converts only uint8, and {tensor} is {declared.dtype}; "
                "use its TensorInfo's quantize and dequantize"
            )
        if as_float != tensor.as_float:
            tensor.as_float, tensor.array = as_float, None
            self.preparation.tensor_changed()

    def set_inputs(self, values: object) -> None:
        """Converts and binds every input, changing shapes to fit. If one is refused, none is."""
        tensors = self._model.tensors
        reader = InputReader(tensors.input_names, [None] * len(tensors.inputs), any_rows=False)
        arrays = []
        for tensor, value in zip(tensors.inputs, reader.by_position(values), strict=True):
            array = convert(as_array(value, tensor.info), tensor.info, copy=False)
            tensors.check_shape(tensor, array.shape)
            arrays.append(np.require(array, requirements="A"))
        for tensor, array in zip(tensors.inputs, arrays, strict=True):
            self._resize(tensor, array.shape)
            tensor.bind_checked(array)

    def _resize(self, tensor: IOTensor, shape: Shape) -> None:
        if shape != tensor.shape:
            tensor.shape, tensor.array = shape, None
            self.preparation.tensor_changed()

    def run(self, call: Callable[[NativeSession], None] = NativeSession.run) -> None:
        self._hand_over_arrays()
        self._finish(call)

    def start(self) -> None:
        self._hand_over_arrays()
        # Any execute config can fail a run, as its dump or trace may not be writable.
        may_fail = not self.preparation.proven or bool(self._settings.execute_configs)
        self._model.native.run_async(may_fail)
        self._order.state = State.RUNNING

    def wait(self) -> None:
        self._finish(NativeSession.wait)

    def infer(self, values: object) -> tuple[list[Array], dict[str, float]]:
        """Returns the outputs in new arrays, and the milliseconds of each step."""
        outputs = self._model.tensors.outputs
        times: dict[str, float] = {}

        def timed(name: str, step: Callable[[], T]) -> T:
            start = time.perf_counter()
            result = step()
            times[f"{name}_time_ms"] = (time.perf_counter() - start) * 1000
            return result

        timed("input", lambda: self.set_inputs(values))
        for tensor in outputs:
            tensor.array = None
        timed("prepare", self._hand_over_arrays)
        timed("run", lambda: self._finish(NativeSession.run))
        results = timed("output", lambda: [y.result for y in outputs if y.result is not None])
        return results, times

    def check_can_record(self) -> None:
        """onert's recorder of min and max crashes on a tensor that is not the cpu backend's."""
        if self._model.tensors.converted or self._settings.backends() != ["cpu"]:
            raise UnsupportedError(
                "onert records min and max only on the backend 'cpu', "
                "with the model's own layouts and types"
            )

    def release(self) -> None:
        if self._order.state is State.RUNNING:
            with contextlib.suppress(BaseException):  # No caller is waiting for this run's error.
                self._model.native.wait()
        self._destinations = []

    def _hand_over_arrays(self) -> None:
        settings, tensors = self._settings, self._model.tensors
        if ExecuteConfig.DUMP_MINMAX in settings.execute_configs:
            self.check_can_record()
        self.preparation.refresh()
        inputs = tensors.bound_inputs("set_input")
        destinations = [] if settings.internal_outputs else list(map(_destination, tensors.outputs))
        for index, array in enumerate(destinations):
            if any(np.may_share_memory(array, other) for other in inputs + destinations[:index]):
                raise InputError(f"{tensors.outputs[index]} shares memory with another tensor")
        for index, array in enumerate(inputs):
            self._model.native.set_input(index, array)
        for index, array in enumerate(destinations):
            self._model.native.set_output(index, array)
        self._destinations = destinations

    def _finish(self, call: Callable[[NativeSession], None]) -> None:
        """Makes a native call that returns when the run has ended, and collects the results."""
        self._order.state = State.PREPARED
        self._model.tensors.set_results([None] * len(self._model.tensors.outputs))
        try:
            call(self._model.native)
        except BaseException:
            self.preparation.run_failed()
            raise
        self._model.tensors.set_results(self._results())
        self.preparation.run_succeeded()
        self._order.state = State.FINISHED
        if self.recording.wanted or ExecuteConfig.DUMP_MINMAX in self._settings.execute_configs:
            self.recording.add(self._model.tensors)

    def _results(self) -> list[Array]:
        model, outputs = self._model, self._model.tensors.outputs
        if self._settings.internal_outputs:
            results = [model.native.get_output(index) for index in range(len(outputs))]
            for tensor, result in zip(outputs, results, strict=True):
                tensor.fill(result)
            return results
        shapes = [[size or 0 for size in spec.shape] for spec in model.native.specs(False)]
        return [
            array.reshape(-1)[: math.prod(shape)].reshape(shape)
            for array, shape in zip(self._destinations, shapes, strict=True)
        ]


def _destination(output: IOTensor) -> Array:
    if output.array is None:
        return np.empty(output.known_shape or (), output.info.dtype)
    output.check_size(output.array, may_be_longer=True)
    return output.array
