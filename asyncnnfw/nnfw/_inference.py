"""Describing and binding tensors, and running."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncnnfw._errors import InputError, StateError, UnsupportedError
from asyncnnfw._options import require
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.inputs import InputReader, as_array, convert
from asyncnnfw.nnfw._order import CONFIGURABLE, READY, WITH_MODEL, State, blocking, plain
from asyncnnfw.nnfw._ports import Port, Shape
from asyncnnfw.nnfw._setup import Setup
from asyncnnfw.nnfw._values import ExecuteConfig, Layout, PrepareConfig

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_describes = plain(*WITH_MODEL, only_reads=True)


class Inference(Setup):
    _targets: list[Array]  # What the run in progress writes into, unless onert allocates.

    @_describes
    def input_size(self) -> int:
        return len(self._ports.inputs)

    @_describes
    def output_size(self) -> int:
        return len(self._ports.outputs)

    @_describes
    def input_tensorinfo(self, index: int) -> TensorInfo:
        return self._ports.input(index).info

    @_describes
    def output_tensorinfo(self, index: int) -> TensorInfo:
        """After a run, the true shape. Before it, a size that is not known yet is None."""
        return self._ports.output(index).info

    @_describes
    def get_inputs_tensorinfo(self) -> list[TensorInfo]:
        return [port.info for port in self._ports.inputs]

    @_describes
    def get_outputs_tensorinfo(self) -> list[TensorInfo]:
        return [port.info for port in self._ports.outputs]

    @_describes
    def input_tensorindex(self, name: str) -> int:
        return self._ports.input_names.position(name)

    @_describes
    def output_tensorindex(self, name: str) -> int:
        return self._ports.output_names.position(name)

    @property
    def inputs(self) -> list[Array]:
        """The arrays that are bound."""
        ports = self._ports.inputs if self.state in WITH_MODEL else []
        return [port.array for port in ports if port.array is not None]

    @property
    def outputs(self) -> list[Array]:
        """For each output, the array that is bound, or else the last run's result."""
        ports = self._ports.outputs if self.state in WITH_MODEL else []
        arrays = [port.result if port.array is None else port.array for port in ports]
        return [array for array in arrays if array is not None]

    @plain(*CONFIGURABLE)
    def set_input_tensorinfo(self, index: int, info: TensorInfo) -> None:
        """Changes an input's shape. After prepare, the next run prepares again."""
        port = self._ports.input(index)
        require(isinstance(info, TensorInfo), "info", info, "a TensorInfo")
        require(info.dtype == port.info.dtype, f"the dtype of {port}", info, str(port.info.dtype))
        self._ports.check_shape(port, info.shape)
        self._resize(port, info.shape)

    @plain(*CONFIGURABLE)
    def set_input_layout(self, index: int, layout: Layout | str) -> None:
        self._set_layout(self._ports.input(index), layout)

    @plain(*CONFIGURABLE)
    def set_output_layout(self, index: int, layout: Layout | str) -> None:
        self._set_layout(self._ports.output(index), layout)

    @plain(*CONFIGURABLE)
    def set_input_type(self, index: int, dtype: "DTypeLike") -> None:
        """With float32, has onert quantize a uint8 input."""
        self._set_type(self._ports.input(index), dtype)

    @plain(*CONFIGURABLE)
    def set_output_type(self, index: int, dtype: "DTypeLike") -> None:
        """With float32, has onert dequantize a uint8 output."""
        self._set_type(self._ports.output(index), dtype)

    @plain(*READY)
    def set_input(self, index: int, array: object) -> None:
        """Binds the array, with no copy: each run reads what it then holds."""
        port = self._ports.input(index)
        port.array = port.view(array)

    @plain(*READY)
    def set_output(self, index: int, array: object) -> None:
        """Binds the array, with no copy: each run overwrites it."""
        port = self._ports.output(index)
        port.array, port.replaceable = port.view(array, writable=True), False

    @plain(State.FINISHED)
    def get_output(self, index: int) -> Array:
        """A copy of what the last run gave, in its true shape."""
        result = self._ports.output(index).result
        assert result is not None
        return result.copy()

    @plain(*READY)
    def set_inputs(self, size: int | Sequence[object], inputs_array: object = None) -> None:
        """Converts and binds every input, changing shapes to fit. `size` may be left out."""
        if isinstance(size, int | np.integer):
            require(size == len(self._ports.inputs), "size", size, "the number of inputs")
            self._set_inputs([] if inputs_array is None else inputs_array)
        else:
            self._set_inputs(size)

    @plain(*READY)
    def set_outputs(self, size: int | None = None) -> None:
        """Binds a new array to every output whose shape is known. They are in `outputs`."""
        fits = size is None or np.array_equal(size, len(self._ports.outputs))
        require(fits, "size", size, "the number of outputs")
        for port in self._ports.outputs:
            shape = port.known_shape
            port.array = None if shape is None else np.zeros(shape, port.info.dtype)
            port.replaceable = True

    @blocking(*READY)
    def run(self) -> None:
        self._bind()
        self._finish(self._native.run)

    @blocking(*READY)
    def run_async(self) -> None:
        """Starts a run. Leave the bound arrays alone until `wait` returns."""
        self._bind()
        # A dump that cannot be written is an error too.
        self._native.run_async(may_fail=not self._proven or bool(self._execute_configs))
        self._state = State.RUNNING

    @blocking(*(state for state in State if state is not State.CLOSED))
    def wait(self) -> None:
        """Waits for `run_async`, or for a call that was cancelled, and raises its error."""
        if self._state is State.RUNNING:
            self._finish(self._native.wait)
        elif not self._abandoned:
            raise StateError("wait needs a run to wait for; await run_async() first")
        elif self._abandoned.error:
            raise self._abandoned.error

    @blocking(*CONFIGURABLE)
    def infer(self, inputs_array: object, *, measure: bool = False) -> Any:
        """Prepares if need be, runs, and returns a list of new arrays.

        With `measure`, returns that and the milliseconds of each step.
        """
        times: dict[str, float] = {}

        def timed(name: str, step: Callable[[], None]) -> None:
            start = time.perf_counter()
            step()
            times[f"{name}_time_ms"] = (time.perf_counter() - start) * 1000

        timed("input", lambda: self._set_inputs(inputs_array))
        for port in self._ports.outputs:
            port.array = None
        if self._state is State.MODEL_LOADED:
            self._stale = True
        timed("prepare", self._bind)
        timed("run", lambda: self._finish(self._native.run))
        outputs: list[Array] = []
        timed("output", lambda: outputs.extend(self.outputs))
        return (outputs, times) if measure else outputs

    def _resize(self, port: Port, shape: Shape) -> None:
        if shape != port.shape:
            port.shape, port.array = shape, None
            self._changed()

    def _set_layout(self, port: Port, layout: Layout | str) -> None:
        first = Layout.parse(layout) is Layout.CHANNELS_FIRST
        if first:
            self._model.needs_1_31("the channels-first layout", "gives wrong results with")
        if first != port.channels_first:
            port.set_channels_first(first)
            self._changed()

    def _set_type(self, port: Port, dtype: "DTypeLike") -> None:
        self._model.needs_1_31(f"set_{port.kind}_type")
        declared, wanted = port.declared, TensorInfo(shape=(), dtype=dtype).dtype
        as_float = wanted != declared.dtype
        if as_float and not (wanted == np.float32 and declared.is_quantized):
            raise InputError(
                f"only a quantized tensor can change type, and only to float32; "
                f"{port} is {declared!r}, and got {wanted}"
            )
        if as_float and declared.dtype != np.uint8:
            raise UnsupportedError(
                f"onert up to 1.31 converts only uint8, and {port} is {declared.dtype}; "
                "use its TensorInfo's quantize and dequantize"
            )
        if as_float != port.as_float:
            port.as_float, port.array = as_float, None
            self._changed()

    def _set_inputs(self, values: object) -> None:
        ports = self._ports
        reader = InputReader(ports.input_names, [None] * len(ports.inputs), any_rows=False)
        arrays = []
        for port, value in zip(ports.inputs, reader.by_position(values), strict=True):
            array = convert(as_array(value, port.info), port.info, copy=False)
            ports.check_shape(port, array.shape)
            arrays.append(np.require(array, requirements="A"))
        for port, array in zip(ports.inputs, arrays, strict=True):
            self._resize(port, array.shape)
            port.array = array.view()

    def _bind(self) -> None:
        """Hands onert the arrays for a run, once nothing about them can make it fail."""
        outputs = self._ports.outputs
        if ExecuteConfig.DUMP_MINMAX in self._execute_configs:
            self._check_can_record()
        if self._stale:
            self._prepare()
        if self._ports.follow_data and not (self._outputs_inside or self._ports.graph.is_chained):
            # onert can give an output whose shape depends on the data only in its own memory.
            self._prepare_configs.add(PrepareConfig.ENABLE_INTERNAL_OUTPUT_ALLOC)
            self._prepare()

        inputs = self._ports.bound_inputs("set_input")
        targets = [] if self._outputs_inside else [self._target(port) for port in outputs]
        for index, target in enumerate(targets):
            if any(np.may_share_memory(target, other) for other in inputs + targets[:index]):
                raise InputError(f"{outputs[index]} shares memory with another tensor")
        for index, array in enumerate(inputs):
            self._native.set_input(index, array)
        for index, array in enumerate(targets):
            self._native.set_output(index, array)
        self._targets = targets

    def _check_can_record(self) -> None:
        """onert's recorder of ranges crashes on a tensor that is not the cpu backend's."""
        if self._ports.converted or self._backends not in ([], ["cpu"]):
            raise UnsupportedError(
                "onert records min and max only on the backend 'cpu', "
                "with the model's own layouts and types"
            )

    @staticmethod
    def _target(port: Port) -> Array:
        if port.array is None:
            return np.empty(port.known_shape or (), port.info.dtype)
        port.check_size(port.array, roomy=True)
        return port.array

    def _finish(self, run: Callable[[], None]) -> None:
        outputs, executor = self._ports.outputs, self._config["EXECUTOR"]
        self._state = State.PREPARED
        for port in outputs:
            port.result = None
        try:
            run()
        except BaseException:
            self._stale = executor != "Linear"  # Dataflow crashes in the run after a failed one.
            raise
        if self._outputs_inside:
            results = [self._native.get_output(index) for index in range(len(outputs))]
            for port, result in zip(outputs, results, strict=True):
                port.fill(result)
        else:
            shapes = [[size or 0 for size in spec.shape] for spec in self._native.specs(False)]
            results = [
                target.reshape(-1)[: math.prod(shape)].reshape(shape)
                for target, shape in zip(self._targets, shapes, strict=True)
            ]
        for port, result in zip(outputs, results, strict=True):
            port.result = result
        if not (self._proven or self._ports.follow_data):
            self._proven, self._stale = True, executor == "Parallel"
        self._state = State.FINISHED
