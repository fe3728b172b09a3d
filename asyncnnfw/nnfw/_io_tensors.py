"""Keeps what the caller has set for each of a signature's tensors, and the array bound to it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from asyncnnfw._errors import InputError, StateError
from asyncnnfw._options import require
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.inputs import as_array
from asyncnnfw._tensors.lists import list_tensors
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._signature import SignatureInfo
from asyncnnfw.nnfw._values import Layout

Shape = tuple[int | None, ...]
_MOST_BYTES = 256 << 20
_MOST_REQUESTS = 10_000


@dataclass
class IOTensor:
    """One input or output.

    A bound array always has the dtype and layout that are set, so changing either unbinds it.
    Its size is checked again at each run, because a prepare can change an output's shape.
    """

    kind: str
    declared: TensorInfo
    shape: Shape
    """The shape is in the caller's layout. An output's is what is known of it before a run."""
    channels_first: bool = False
    as_float: bool = False
    array: Array | None = None
    replaceable: bool = False
    """Whether the array is one that we made, and may drop when it no longer fits."""
    result: Array | None = None
    """An output's values from the last run."""

    @property
    def info(self) -> TensorInfo:
        shape = self.shape if self.result is None else self.result.shape
        if self.as_float:
            return TensorInfo(name=self.declared.name, shape=shape, dtype=np.float32)
        return replace(self.declared, shape=shape)

    @property
    def known_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape if size is not None)
        return sizes if len(sizes) == len(self.shape) else None

    def in_model_layout(self, shape: Shape) -> Shape:
        return (shape[0], *shape[2:], shape[1]) if self.channels_first else shape

    def set_channels_first(self, first: bool) -> None:
        if first and self.declared.rank != 4:
            raise InputError(f"channels-first needs rank 4, but {self} has {self.declared.rank}")
        shape = self.in_model_layout(self.shape)
        self.shape = (shape[0], shape[3], *shape[1:3]) if first else shape
        self.channels_first, self.array = first, None

    def bind(self, value: object, writable: bool = False) -> None:
        """Binds the value's own memory, or refuses it if onert cannot use that as it is."""
        info = replace(self.info, shape=self.shape)
        array = value if type(value) is np.ndarray else as_array(value, info)
        if writable and isinstance(value, list | tuple | int | float | np.generic):
            raise InputError(f"{self} needs an array to write into, got {type(value).__name__}")
        if array.dtype != info.dtype:
            raise InputError(f"{self} needs {info.dtype}, got {array.dtype}; use astype()")
        if not (array.flags.c_contiguous and array.flags.aligned):
            raise InputError(f"{self} needs contiguous, aligned memory; use copy(order='C')")
        if writable and not array.flags.writeable:
            raise InputError(f"{self} needs a writable array, got a read-only one")
        self.check_size(array, may_be_longer=writable)
        self.bind_checked(array)

    def bind_checked(self, array: Array) -> None:
        # The caller could reshape or resize its own array object, so we keep a view of it.
        self.array, self.replaceable = array.view(), False

    def bind_zeros(self) -> None:
        shape = self.known_shape
        self.array = None if shape is None else np.zeros(shape, self.info.dtype)
        self.replaceable = True

    def check_size(self, array: Array, may_be_longer: bool) -> None:
        """Sizes of 1 are ignored, and a flat array may stand for any shape with as many values."""
        if (shape := self.known_shape) is None:
            return
        spare = array.size - math.prod(shape)
        flat = array.ndim == 1 and (spare == 0 or (may_be_longer and spare > 0))
        if not flat and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            resize = "reshape it, or call set_input_tensorinfo"
            hint = "bind another array" if may_be_longer else resize
            raise InputError(f"{self} needs shape {shape}, got {array.shape}; {hint}")

    def fill(self, values: Array) -> None:
        if self.array is None:
            return
        if self.array.size < values.size:
            raise InputError(f"{self} has shape {values.shape} this time; bind a larger array")
        self.array.reshape(-1)[: values.size] = values.reshape(-1)

    def __str__(self) -> str:
        return f"{self.kind} {self.declared.name!r}"


class IOTensors:
    """The inputs and outputs of one signature. They outlast any one native session."""

    def __init__(
        self, signature: SignatureInfo, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> None:
        self.signature = signature
        self.input_names = list_tensors("input", inputs)
        self.output_names = list_tensors("output", outputs)
        self.inputs = [IOTensor("input", info, info.shape) for info in self.input_names.infos]
        self.outputs = [IOTensor("output", info, info.shape) for info in self.output_names.infos]

    def input(self, index: int) -> IOTensor:
        return self.inputs[checked_index("input", index, len(self.inputs))]

    def output(self, index: int) -> IOTensor:
        return self.outputs[checked_index("output", index, len(self.outputs))]

    @property
    def converted(self) -> bool:
        return any(each.channels_first or each.as_float for each in self.inputs + self.outputs)

    @property
    def shapes_follow_data(self) -> bool:
        """Whether input values can decide the prepared model's shapes, and so fail a run."""
        unknown = any(tensor.known_shape is None for tensor in self.outputs)
        return unknown or self.signature.shapes_may_follow_data

    @property
    def as_declared(self) -> bool:
        same = all(tensor.known_shape == tensor.declared.shape for tensor in self.inputs)
        return same and not self.converted

    def check_shape(self, tensor: IOTensor, shape: Shape) -> None:
        """Refuses a shape that the weights do not fit. onert would read past the end of them."""
        declared = tensor.declared.shape
        if len(shape) != len(declared) or not all(shape) or math.prod(n or 1 for n in shape) >> 31:
            raise InputError(
                f"{tensor} needs {len(declared)} sizes of at least 1, and under 2**31 elements, "
                f"got {shape}"
            )
        sizes = tensor.in_model_layout(shape)
        fixed: Iterable[int] = range(1, len(declared))
        if not self.signature.has_dense_layer:
            fixed = range(1, len(declared))[-1:] if self.signature.has_convolution else ()
        if any(declared[axis] not in (None, sizes[axis]) for axis in fixed):
            raise InputError(f"the model's weights need {tensor} to fit {declared}, got {sizes}")

    def forget_outputs(self) -> None:
        for tensor in self.outputs:
            tensor.shape, tensor.result = (None,) * len(tensor.shape), None
            if tensor.replaceable:
                tensor.array = None

    def set_results(self, results: Sequence[Array | None]) -> None:
        for tensor, result in zip(self.outputs, results, strict=True):
            tensor.result = result

    def configure(self, native: NativeSession) -> None:
        """Tells an unprepared session the shapes, layouts and types. A size never set is 1."""
        for index, tensor in enumerate(self.inputs):
            if tensor.shape:  # onert 1.30 refuses the shape of a scalar.
                shape = [size or 1 for size in tensor.in_model_layout(tensor.shape)]
                native.set_input_tensorinfo(index, replace(tensor.declared, shape=tuple(shape)))
        for of_input, tensors in (True, self.inputs), (False, self.outputs):
            for index, tensor in enumerate(tensors):
                if tensor.channels_first:
                    native.set_layout(of_input, index, Layout.CHANNELS_FIRST)
                if tensor.as_float:
                    native.set_float_type(of_input, index)

    def adopt_shapes(self, native: NativeSession) -> None:
        for of_inputs, tensors in (True, self.inputs), (False, self.outputs):
            # In training, onert lists the expected outputs too, after the inputs.
            for tensor, spec in zip(tensors, native.specs(of_inputs), strict=False):
                tensor.shape, tensor.result = spec.shape, None

    def bound_inputs(self, call: str) -> list[Array]:
        """Checks the inputs' arrays for a run. An error names `call` as the way to bind one."""
        arrays = []
        for index, tensor in enumerate(self.inputs):
            if tensor.array is None:
                raise StateError(f"{tensor} is not set; call {call}({index}, array) first")
            tensor.check_size(tensor.array, may_be_longer=False)
            arrays.append(tensor.array.reshape(tensor.known_shape or ()))
        if not self.converted:
            self.signature.check_indices(arrays)
        return arrays


def checked_index(kind: str, index: int, count: int) -> int:
    holds = isinstance(index, int | np.integer) and 0 <= index < count
    require(holds, f"the {kind} index", index, f"from 0 to {count - 1}")
    return int(index)


class Recording:
    """Keeps one signature's inputs to calibrate with. Past its limits it only counts the runs."""

    def __init__(self) -> None:
        self.wanted = False  # Whether to record even the runs that dump no ranges.
        self._signature = ""
        self.clear()

    def clear(self) -> None:
        self.runs = 0
        self._requests: list[list[Array]] = []
        self._bytes = 0

    def requests_for(self, tensors: IOTensors) -> list[list[Array]]:
        return self._requests if tensors.signature.name == self._signature else []

    def add(self, tensors: IOTensors) -> None:
        """Keeps the bound inputs, in the model's own layout, unless they would spoil a range."""
        if tensors.signature.name != self._signature:
            self._signature = tensors.signature.name
            self.clear()
        inputs = tensors.bound_inputs("set_input")
        if not all(np.isfinite(array).all() for array in inputs):
            return
        self.runs += 1
        size = sum(array.nbytes for array in inputs)
        full = self._bytes + size > _MOST_BYTES or len(self._requests) == _MOST_REQUESTS
        if not (full and self._requests):
            self._bytes += size
            pairs = zip(tensors.inputs, inputs, strict=True)
            moved = (np.moveaxis(x, 1, -1) if each.channels_first else x for each, x in pairs)
            self._requests.append([array.copy() for array in moved])
