"""The public session. Each method names the states that allow it, and delegates its work."""

import ctypes
import os
import sys
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from asyncnnfw._models.source import ModelLike
from asyncnnfw._options import require
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw.nnfw._compiler import OnDeviceCompiler
from asyncnnfw.nnfw._execution import Execution
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._order import (
    CONFIGURABLE,
    READY,
    TRAINING,
    WITH_MODEL,
    CallOrder,
    State,
    blocking,
    quick,
)
from asyncnnfw.nnfw._settings import Kernel, Settings
from asyncnnfw.nnfw._training import Trainer
from asyncnnfw.nnfw._values import (
    AnyCodegenPreference,
    AnyExecuteConfig,
    AnyLayout,
    AnyPrepareConfig,
    AnyQuantizationType,
    ConfigKey,
    PathLike,
    PrepareConfig,
    TrainInfo,
)

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_describes = quick(*WITH_MODEL, only_reads=True)


class Session:
    """An onert session. Use it with `async with`, or await it and later `await aclose()`.

    Load a model, set any options, `prepare`, bind the inputs and `run`; or just load and `infer`.
    A method's `index` is the position of an input or output. Constants may be given by name.

    Args:
        path: A model to load on entering.
        backends: The backends for that model, as `set_available_backends` takes them.
        preflight: Whether to try a model in a worker process first, so that a crash on a bad one
            becomes a ModelError.
    """

    __module__ = "asyncnnfw.nnfw"

    def __init__(
        self,
        path: PathLike | None = None,
        backends: str | Sequence[str] | None = None,
        *,
        preflight: bool = True,
    ) -> None:
        # Each part writes only its own fields, and knows only parts above it. None refers to the
        # session, so a session that is dropped unclosed is finalized at once.
        self._order = order = CallOrder()
        self._settings = settings = Settings()
        self._model = model = LoadedModel(settings, preflight)
        self._execution = Execution(order, settings, model)
        self._compiler = OnDeviceCompiler(settings, model, self._execution)
        self._trainer = Trainer(order, settings, model)
        require(path is not None or backends is None, "backends", backends, "given with a path")
        self._opening = path, backends

    # Opening and closing

    async def __aenter__(self) -> Self:
        self._order.check_open()
        path, backends = self._opening
        if path is not None and self._order.state is State.INITIALIZED:
            try:
                await self.load_model_from_path(path)
                if backends is not None:
                    self.set_available_backends(backends)
            except BaseException:
                self._order.close_in_background(self._release)
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def aclose(self) -> None:
        """Waits for any run, and releases onert. If cancelled, it goes on in the background."""
        if not self._order.is_inherited:
            await self._order.in_turn("aclose", self._release, closing=True)

    def __del__(self, warn: Any = warnings.warn) -> None:
        if not self._order.is_inherited and self.state not in (State.INITIALIZED, State.CLOSED):
            warn(f"unclosed {self!r}; use `async with` or aclose()", ResourceWarning, source=self)
            if not sys.is_finalizing():
                self._order.close_in_background(self._release)

    def __repr__(self) -> str:
        return f"<nnfw.Session, {self.state.value}>"

    @property
    def state(self) -> State:
        return self._order.public_state

    def _release(self) -> None:
        self._execution.release()
        self._order.state = State.CLOSED
        self._model.release()
        self._compiler.quantizer.release()
        self._trainer.release()
        self._settings.drop_kernels()

    # Loading

    @quick(State.INITIALIZED)
    def set_workspace(self, path: PathLike) -> None:
        """Has onert write dumps and traces in the folder `path`, not the working directory."""
        self._settings.set_workspace(path)

    @quick(State.INITIALIZED, State.MODEL_LOADED)
    def register_custom_operation(self, name: str, kernel: Kernel | int | ctypes.c_void_p) -> None:
        """Has `kernel` compute the custom operator `name`.

        It is a ctypes function, a C function's address, or a callable that takes `(inputs, outputs,
        options)` and fills the output arrays in place. Its exception fails the run.
        """
        self._settings.set_kernel(name, kernel)

    @blocking(State.INITIALIZED)
    def load_model_from_path(self, path: PathLike) -> None:
        """Loads the TFLite file, circle file or nnpackage folder at `path`."""
        require(isinstance(path, str | os.PathLike), "path", type(path), "a str or a Path")
        self._load(path)

    @blocking(State.INITIALIZED)
    def load_circle_from_buffer(self, buffer: bytes | bytearray | memoryview) -> None:
        """Loads a copy of `buffer`, which holds a circle or TFLite file."""
        require(not isinstance(buffer, str | os.PathLike), "buffer", buffer, "a model's bytes")
        self._load(buffer)

    def _load(self, source: ModelLike) -> None:
        self._model.load(source)
        self._execution.preparation.reset()
        self._compiler.quantizer.reset()
        self._order.state = State.MODEL_LOADED

    # Configuring and preparing

    @quick(State.MODEL_LOADED)
    def set_available_backends(self, backends: str | Sequence[str]) -> None:
        """Takes `backends` in order of preference, as "ruy;cpu" or a list. The default is "cpu"."""
        self._settings.set_backends(self._model.native, self._model.copy.library, backends)

    @quick(State.MODEL_LOADED)
    def set_backends_per_operation(self, backends: str | Mapping[int, str]) -> None:
        """Takes available `backends` by operator index, as "0=ruy;1=cpu" or a mapping."""
        model = self._model
        self._settings.set_backends_per_operation(model.native, model.copy.library, backends)

    @quick(State.MODEL_LOADED)
    def set_config(self, key: ConfigKey, value: str | int) -> None:
        """Gives one of onert's settings, `key`, a `value` for this session alone."""
        self._settings.set_config(self._model.native, key, value)

    @quick(State.MODEL_LOADED)
    def get_config(self, key: ConfigKey | Literal["BACKENDS"]) -> str:
        """Reads `key`, which must be BACKENDS, EXECUTOR, or one that has been set."""
        return self._settings.get_config(self._model.native, key)

    @quick(State.MODEL_LOADED)
    def set_prepare_config(self, key: AnyPrepareConfig) -> None:
        """Turns on `key` for the next `prepare`."""
        self._settings.prepare_configs.add(PrepareConfig.parse(key))

    @quick(State.MODEL_LOADED)
    def reset_prepare_config(self) -> None:
        self._settings.prepare_configs.clear()

    @quick(*READY)
    def set_execute_config(self, key: AnyExecuteConfig) -> None:
        """Turns on `key` for later runs."""
        self._settings.set_execute_config(self._model.native, key)

    @quick(*READY)
    def reset_execute_config(self) -> None:
        self._settings.reset_execute_config(self._model.native)

    @quick(State.MODEL_LOADED)
    def configure_signature(self, signature: str) -> None:
        """Chooses the `signature` whose tensors the other calls mean, and that will be prepared."""
        self._model.copy.needs_1_31("configure_signature")
        self._model.choose_signature(signature)

    @quick(*READY)
    def set_signature_run(self, signature: str) -> None:
        """Chooses the `signature` to run. Each keeps its own shapes and bound arrays."""
        self._model.copy.needs_1_31("set_signature_run")
        if self._model.choose_signature(signature):
            self._execution.preparation.signature_changed()

    @blocking(*CONFIGURABLE)
    def prepare(self) -> None:
        """Compiles the model. Call it again only after a change, to learn the new output shapes."""
        if not self._execution.preparation.stale:
            self._order.check_state("prepare", [State.MODEL_LOADED])
        self._execution.preparation.prepare()

    # Describing tensors

    @_describes
    def input_size(self) -> int:
        return len(self._model.tensors.inputs)

    @_describes
    def output_size(self) -> int:
        return len(self._model.tensors.outputs)

    @_describes
    def input_tensorinfo(self, index: int) -> TensorInfo:
        return self._model.tensors.input(index).info

    @_describes
    def output_tensorinfo(self, index: int) -> TensorInfo:
        """Gives the true shape after a run. Before it, a size that is not known yet is None."""
        return self._model.tensors.output(index).info

    @_describes
    def get_inputs_tensorinfo(self) -> list[TensorInfo]:
        return [tensor.info for tensor in self._model.tensors.inputs]

    @_describes
    def get_outputs_tensorinfo(self) -> list[TensorInfo]:
        return [tensor.info for tensor in self._model.tensors.outputs]

    @_describes
    def input_tensorindex(self, name: str) -> int:
        """Returns the index of the input called `name`."""
        return self._model.tensors.input_names.position(name)

    @_describes
    def output_tensorindex(self, name: str) -> int:
        """Returns the index of the output called `name`."""
        return self._model.tensors.output_names.position(name)

    @property
    def inputs(self) -> list[Array]:
        """The arrays that are bound."""
        tensors = self._model.tensors.inputs if self.state in WITH_MODEL else []
        return [tensor.array for tensor in tensors if tensor.array is not None]

    @property
    def outputs(self) -> list[Array]:
        """For each output, the array that is bound, or else the last run's result."""
        tensors = self._model.tensors.outputs if self.state in WITH_MODEL else []
        arrays = [tensor.result if tensor.array is None else tensor.array for tensor in tensors]
        return [array for array in arrays if array is not None]

    # Shaping and binding tensors

    @quick(*CONFIGURABLE)
    def set_input_tensorinfo(self, index: int, info: TensorInfo) -> None:
        """Gives an input the shape of `info`. After `prepare`, the next run prepares again."""
        self._execution.set_info(self._model.tensors.input(index), info)

    @quick(*CONFIGURABLE)
    def set_input_layout(self, index: int, layout: AnyLayout) -> None:
        """Has an input and its shape be given in this `layout`."""
        self._execution.set_layout(self._model.tensors.input(index), layout)

    @quick(*CONFIGURABLE)
    def set_output_layout(self, index: int, layout: AnyLayout) -> None:
        """Has an output and its shape be returned in this `layout`."""
        self._execution.set_layout(self._model.tensors.output(index), layout)

    @quick(*CONFIGURABLE)
    def set_input_type(self, index: int, dtype: "DTypeLike") -> None:
        """With a `dtype` of float32, has onert quantize a uint8 input."""
        self._execution.set_type(self._model.tensors.input(index), dtype)

    @quick(*CONFIGURABLE)
    def set_output_type(self, index: int, dtype: "DTypeLike") -> None:
        """With a `dtype` of float32, has onert dequantize a uint8 output."""
        self._execution.set_type(self._model.tensors.output(index), dtype)

    @quick(*READY)
    def set_input(self, index: int, array: object) -> None:
        """Binds the array, with no copy: each run reads what it then holds."""
        self._model.tensors.input(index).bind(array)

    @quick(*READY)
    def set_output(self, index: int, array: object) -> None:
        """Binds the array, with no copy: each run overwrites it."""
        self._model.tensors.output(index).bind(array, writable=True)

    @quick(State.FINISHED)
    def get_output(self, index: int) -> Array:
        """Returns a copy of what the last run gave, in its true shape."""
        result = self._model.tensors.output(index).result
        assert result is not None
        return result.copy()

    @quick(*READY)
    def set_inputs(self, size: int | Sequence[object], inputs_array: object = None) -> None:
        """Converts and binds `inputs_array`, changing shapes to fit. `size` may be left out."""
        if isinstance(size, int | np.integer):
            require(size == len(self._model.tensors.inputs), "size", size, "the number of inputs")
            self._execution.set_inputs([] if inputs_array is None else inputs_array)
        else:
            self._execution.set_inputs(size)

    @quick(*READY)
    def set_outputs(self, size: int | None = None) -> None:
        """Binds new arrays, `outputs`, where shapes are known. `size` must be their number."""
        outputs = self._model.tensors.outputs
        fits = size is None or np.array_equal(size, len(outputs))
        require(fits, "size", size, "the number of outputs")
        for tensor in outputs:
            tensor.bind_zeros()

    # Running

    @blocking(*READY)
    def run(self) -> None:
        self._execution.run()

    @blocking(*READY)
    def run_async(self) -> None:
        """Starts a run. Leave the bound arrays alone until `wait` returns."""
        self._execution.start()

    @blocking(*(state for state in State if state is not State.CLOSED))
    def wait(self) -> None:
        """Waits for `run_async`, or for a call that was cancelled, and raises its error."""
        if self._order.state is State.RUNNING:
            self._execution.wait()
        else:
            self._order.collect_abandoned()

    @blocking(*CONFIGURABLE)
    def infer(self, inputs_array: object, *, measure: bool = False) -> Any:
        """Prepares if need be, runs on `inputs_array`, and returns a list of new arrays.

        With `measure`, returns that and the milliseconds of each step.
        """
        outputs, times = self._execution.infer(inputs_array)
        return (outputs, times) if measure else outputs

    # Training

    @quick(*WITH_MODEL)
    def train_get_traininfo(self) -> TrainInfo:
        """Returns what was set, or else what a circle+ file holds, or else the defaults."""
        return self._trainer.info()

    @quick(State.MODEL_LOADED)
    def train_set_traininfo(self, info: TrainInfo) -> None:
        """Takes the loss, the optimizer and the rest from `info`."""
        self._trainer.set_info(info)

    @blocking(State.MODEL_LOADED)
    def train_prepare(self) -> None:
        """Compiles the model for training. The backend is `train`, unless others were set."""
        self._trainer.prepare()

    @quick(*TRAINING, only_reads=True)
    def train_input_tensorinfo(self, index: int) -> TensorInfo:
        return self._model.tensors.input(index).info

    @quick(*TRAINING, only_reads=True)
    def train_expected_tensorinfo(self, index: int) -> TensorInfo:
        return self._model.tensors.output(index).info

    @quick(*TRAINING)
    def train_set_input(self, index: int, array: object) -> None:
        """Binds an `array` of one batch, with no copy."""
        self._model.tensors.input(index).bind(array)

    @quick(*TRAINING)
    def train_set_expected(self, index: int, array: object) -> None:
        """Binds an `array` of the batch's targets, with no copy."""
        self._trainer.expected(index).bind(array)

    @quick(*TRAINING)
    def train_set_output(self, index: int, array: object) -> None:
        """Binds an array for each step's predictions, or None. They cost a further inference."""
        tensor = self._model.tensors.output(index)
        if array is None:
            tensor.array = None
        else:
            tensor.bind(array, writable=True)

    @blocking(*TRAINING)
    def train_run(self, update_weights: bool = True) -> None:
        """Takes one step on the bound batch. Without `update_weights` it only measures the loss."""
        self._trainer.run(update_weights)

    train = train_run

    @quick(State.TRAINED)
    def train_get_loss(self, index: int) -> float:
        """Returns the last step's loss, from before it updated the weights."""
        return self._trainer.loss(index)

    @blocking(*TRAINING)
    def train_export_circle(self, path: PathLike) -> None:
        """Writes the model with its present weights to `path`."""
        self._trainer.export_circle(path)

    @blocking(*TRAINING)
    def train_export_circleplus(self, path: PathLike) -> None:
        """Writes a circle file that also holds the TrainInfo to `path`."""
        self._trainer.export_circleplus(path)

    @blocking(*TRAINING)
    def train_export_checkpoint(self, path: PathLike) -> None:
        """Writes the weights, the optimizer's state and the step count to `path`."""
        self._trainer.export_checkpoint(path)

    @blocking(*TRAINING)
    def train_import_checkpoint(self, path: PathLike) -> None:
        """Restores the checkpoint at `path`."""
        self._trainer.import_checkpoint(path)

    # The on-device compiler

    @quick(*CONFIGURABLE)
    def set_quantization_type(self, kind: AnyQuantizationType) -> None:
        """Chooses the `kind` of model that `quantize` makes."""
        self._compiler.set_quantization_type(kind)

    @quick(*CONFIGURABLE)
    def set_quantized_model_path(self, path: PathLike) -> None:
        """Has `quantize` write to `path`."""
        self._compiler.set_quantized_path(path)

    @quick(*CONFIGURABLE)
    def set_codegen_model_path(self, path: PathLike) -> None:
        """Has `codegen` write to `path`."""
        self._compiler.set_codegen_path(path)

    @quick(*CONFIGURABLE)
    def set_odc_param_minmax_records_count(self, count: int) -> None:
        """Has `run_with_auto_compilation` record `count` runs before it quantizes."""
        self._compiler.set_records_count(count)

    @quick(*CONFIGURABLE)
    def delete_odc_minmax_file(self) -> None:
        self._compiler.delete_minmax_file()

    @blocking(*CONFIGURABLE)
    def quantize(self) -> None:
        """Writes the quantized model, and loads it in place of this one."""
        self._load(self._compiler.quantize())

    @blocking(*CONFIGURABLE)
    def codegen(self, target: str, preference: AnyCodegenPreference = "default") -> None:
        """Compiles for a `target` such as "tvn-gen", favouring `preference`, and loads that."""
        self._load(self._compiler.codegen(target, preference))

    @blocking(*READY)
    def run_with_auto_compilation(
        self, target: str, preference: AnyCodegenPreference = "default"
    ) -> None:
        """Runs and records ranges, then quantizes, and calls `codegen(target, preference)`."""
        self._compiler.run(target, preference)

    @property
    def auto_compilation(self) -> str | None:
        """How far `run_with_auto_compilation` has got: "recording", "quantized" or "float: why".

        None before its first call, and where onert's own compiler does the work.
        """
        return self._compiler.quantizer.status
