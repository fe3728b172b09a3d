"""What a caller has said of a graph's inputs and outputs, and the arrays bound to them."""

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
from asyncnnfw.nnfw._binding import Graph, Native
from asyncnnfw.nnfw._values import Layout

Shape = tuple[int | None, ...]


@dataclass
class Port:
    kind: str
    declared: TensorInfo
    shape: Shape
    """In the caller's layout. An output's is what is known of it before a run."""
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

    def view(self, value: object, writable: bool = False) -> Array:
        """The value's own memory, if onert can use it as it is for this tensor."""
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
        self.check_size(array, roomy=writable)
        return array.view()  # The caller could reshape or resize its own object.

    def check_size(self, array: Array, roomy: bool) -> None:
        """A flat array may stand for any shape, and if `roomy` may be longer than it."""
        if (shape := self.known_shape) is None:
            return
        spare = array.size - math.prod(shape)
        flat = array.ndim == 1 and (spare == 0 or (roomy and spare > 0))
        if not flat and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            hint = "bind another array" if roomy else "reshape it, or call set_input_tensorinfo"
            raise InputError(f"{self} needs shape {shape}, got {array.shape}; {hint}")

    def fill(self, values: Array) -> None:
        """Copies into the bound array, if there is one, where onert cannot write there itself."""
        if self.array is None:
            return
        if self.array.size < values.size:
            raise InputError(f"{self} has shape {values.shape} this time; bind a larger array")
        self.array.reshape(-1)[: values.size] = values.reshape(-1)

    def __str__(self) -> str:
        return f"{self.kind} {self.declared.name!r}"


class Ports:
    def __init__(
        self, graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> None:
        self.graph = graph
        self.input_names = list_tensors("input", inputs)
        self.output_names = list_tensors("output", outputs)
        self.inputs = [Port("input", info, info.shape) for info in self.input_names.infos]
        self.outputs = [Port("output", info, info.shape) for info in self.output_names.infos]

    def input(self, index: int) -> Port:
        return self.inputs[checked_index("input", index, len(self.inputs))]

    def output(self, index: int) -> Port:
        return self.outputs[checked_index("output", index, len(self.outputs))]

    @property
    def converted(self) -> bool:
        return any(port.channels_first or port.as_float for port in self.inputs + self.outputs)

    @property
    def follow_data(self) -> bool:
        """Whether values can decide the prepared model's shapes, and so fail a run."""
        unknown = any(port.known_shape is None for port in self.outputs)
        return unknown or self.graph.shapes_may_follow_data

    @property
    def as_declared(self) -> bool:
        same = all(port.known_shape == port.declared.shape for port in self.inputs)
        return same and not self.converted

    def check_shape(self, port: Port, shape: Shape) -> None:
        """onert takes any shape, and its kernels then read past the end of their weights."""
        declared = port.declared.shape
        if len(shape) != len(declared) or not all(shape) or math.prod(n or 1 for n in shape) >> 31:
            raise InputError(
                f"{port} needs {len(declared)} sizes of at least 1, and under 2**31 elements, "
                f"got {shape}"
            )
        sizes = port.in_model_layout(shape)
        fixed: Iterable[int] = range(1, len(declared))
        if not self.graph.has_dense_layer:
            fixed = range(1, len(declared))[-1:] if self.graph.has_convolution else ()
        if any(declared[axis] not in (None, sizes[axis]) for axis in fixed):
            raise InputError(f"the model's weights need {port} to fit {declared}, got {sizes}")

    def forget_outputs(self) -> None:
        for port in self.outputs:
            port.shape, port.result = (None,) * len(port.shape), None
            if port.replaceable:
                port.array = None

    def configure(self, native: Native) -> None:
        """Before prepare. A dynamic size that was never set is 1."""
        for index, port in enumerate(self.inputs):
            if port.shape:  # 1.30 refuses to be told of a scalar.
                shape = [size or 1 for size in port.in_model_layout(port.shape)]
                native.set_input_tensorinfo(index, replace(port.declared, shape=tuple(shape)))
        for of_input, ports in (True, self.inputs), (False, self.outputs):
            for index, port in enumerate(ports):
                if port.channels_first:
                    native.set_layout(of_input, index, Layout.CHANNELS_FIRST)
                if port.as_float:
                    native.set_float_type(of_input, index)

    def adopt_shapes(self, native: Native) -> None:
        """After prepare. A model in training has its targets as further inputs."""
        for of_inputs, ports in (True, self.inputs), (False, self.outputs):
            for port, spec in zip(ports, native.specs(of_inputs), strict=False):
                port.shape, port.result = spec.shape, None

    def bound_inputs(self, call: str) -> list[Array]:
        arrays = []
        for index, port in enumerate(self.inputs):
            if port.array is None:
                raise StateError(f"{port} is not set; call {call}({index}, array) first")
            port.check_size(port.array, roomy=False)
            arrays.append(port.array.reshape(port.known_shape or ()))
        if not self.converted:
            self.graph.check_indices(arrays)
        return arrays


def checked_index(kind: str, index: int, count: int) -> int:
    holds = isinstance(index, int | np.integer) and 0 <= index < count
    require(holds, f"the {kind} index", index, f"from 0 to {count - 1}")
    return int(index)
