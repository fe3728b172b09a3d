"""Turns any form of request into arrays, or says what is wrong with it.

The usual forms, holding arrays that need no conversion, never come here: see _runtime/pool.pyx.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._tensors import frames
from asyncnnfw._tensors.arrays import admits
from asyncnnfw._tensors.dtypes import Array, is_bfloat16, is_float, is_text
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.lists import TensorList
from asyncnnfw._tensors.outputs import Outputs
from asyncnnfw._tensors.tensor import Tensor
from asyncnnfw._tensors.text import as_text, convert_text

_MAX_RANK = 8


class InputReader(TensorList):
    def __init__(self, inputs: TensorList, axes: Sequence[int | None], any_rows: bool) -> None:
        """With `any_rows`, each input may have any size on its axis in `axes`."""
        super().__init__(inputs.kind, inputs.infos, inputs.aliases)
        self._axes = axes
        self._any_rows = any_rows

    def by_position(self, inputs: object, absent: Collection[int] = frozenset()) -> list[Any]:
        """Puts a request's values in the model's order. It must leave out the `absent` inputs."""
        wanted = [i for i in range(len(self.infos)) if i not in absent]
        if frames.is_frame(inputs):
            inputs = self._from_frame(inputs, len(wanted))
        if isinstance(inputs, Mapping):
            pairs = [(self.position(name), value) for name, value in inputs.items()]
        else:
            given = list(inputs) if isinstance(inputs, list | tuple | Outputs) else [inputs]
            if len(given) != len(wanted):
                nested = isinstance(inputs, list | tuple) and len(wanted) == 1
                raise InputError(
                    f"the model needs {len(wanted)} input{'s' * (len(wanted) != 1)} "
                    f"({self.names(wanted)}), got {len(given)}; "
                    + (_LIST_HINT if nested else "give a list in that order, or a mapping by name")
                )
            pairs = [
                (self.position(value.name) if isinstance(value, Tensor) else i, value)
                for i, value in zip(wanted, given, strict=True)
            ]
        values: dict[int, object] = {}
        for i, value in pairs:
            if i in absent:
                raise InputError(f"input {self.names([i])} is carried as state; leave it out")
            if i in values:
                raise InputError(f"input {self.names([i])} is given twice")
            values[i] = value
        if missing := [i for i in wanted if i not in values]:
            raise InputError(f"the request lacks {self.names(missing)}; give {self.names(wanted)}")
        return [values.get(i) for i in range(len(self.infos))]

    def arrays(self, inputs: object) -> tuple[Array, ...]:
        return tuple(self.view(i, value) for i, value in enumerate(self.by_position(inputs)))

    def convert(self, arrays: Sequence[Array], copy: bool = False) -> tuple[Array, ...]:
        return tuple(
            convert(array, info, copy) for array, info in zip(arrays, self.infos, strict=True)
        )

    def array(self, position: int, value: object) -> Array:
        array = self.view(position, value)
        if error := self.misfit(position, array.shape):
            raise error
        return convert(array, self.infos[position], copy=True)

    def shape_error(self, arrays: Sequence[Array]) -> InputError:
        """Explains why BatchLayout::measure refused these arrays."""
        for i, array in enumerate(arrays):
            if error := self.misfit(i, array.shape):
                return error
        rows = ", ".join(
            f"{info.name!r} has {array.shape[axis]}"
            for info, array, axis in zip(self.infos, arrays, self._axes, strict=True)
            if axis is not None
        )
        return InputError(f"the inputs need the same number of rows, and at least one; {rows}")

    def _from_frame(self, frame: Any, wanted: int) -> object:
        """Only a lone input can take the frame as a matrix. Several need the columns' names."""
        if wanted == 1 and not all(name in self.positions for name in frame.columns):
            return frame
        ranks = {name: self.infos[i].rank for name, i in self.positions.items()}
        return frames.named_inputs(frame, ranks)

    def view(self, position: int, value: object) -> Array:
        info = self.infos[position]
        array = as_array(value, info)
        if array.ndim != info.rank and (error := self.misfit(position, array.shape)):
            if isinstance(value, list | int | float) and array.ndim < (info.rank or 0):
                raise InputError(f"{error}; {_LIST_HINT}")
            raise error
        return array

    def misfit(self, position: int, shape: tuple[int, ...]) -> InputError | None:
        info, axis = self.infos[position], self._axes[position]
        if info.shape is None:
            problem = f"input {info.name!r} can have up to {_MAX_RANK} axes, got shape {shape}"
            return InputError(problem) if len(shape) > _MAX_RANK else None
        free_axis = axis if self._any_rows else None
        needed = [None if i == free_axis else n for i, n in enumerate(info.shape)]

        def fits(sizes: Sequence[int]) -> bool:
            return admits(info.shape, sizes, free_axis)

        if fits(shape):
            return None
        if fits((1, *shape)):
            hint = f"add a batch axis with {info.name if info.name.isidentifier() else 'x'}[None]"
        elif shape[:1] == (1,) and fits(shape[1:]):
            hint = "drop the leading axis"
        elif len(shape) == 4 and fits((shape[0], *shape[2:], shape[1])):
            hint = "move the channels last with transpose(0, 2, 3, 1)"
        elif len(shape) == 4 and fits((shape[0], shape[3], *shape[1:3])):
            hint = "move the channels first with transpose(0, 3, 1, 2)"
        elif axis == 0 and shape and needed[0] and fits((needed[0], *shape[1:])):
            hint = f"this model's rows cannot run apart, so send exactly {needed[0]}"
        else:
            hint = "reshape or resize it"
        text = str(tuple(needed)).replace("None", "n")
        return InputError(f"input {info.name!r} needs shape {text}, got {shape}; {hint}")


_LIST_HINT = "a top-level list is the list of inputs, so nested lists go inside one more: [values]"


def as_array(value: object, info: TensorInfo) -> Array:
    """Returns a view of the value, if it holds a kind of element that the input can take."""
    if is_text(info.dtype):
        return as_text(value, info)
    if frames.is_frame(value):
        value = frames.matrix(value)
    try:
        if isinstance(value, np.ndarray | np.generic | Tensor):
            if getattr(value, "mask", np.False_).any():
                raise ValueError("it has masked values; fill them with filled()")
        elif isinstance(value, bytes | bytearray) and info.dtype != np.uint8:
            raise TypeError(
                f"bytes have no type; view them with np.frombuffer(data, '{info.dtype}')"
            )
        elif hasattr(value, "__dlpack__"):
            value = np.from_dlpack(value)
        else:
            with contextlib.suppress(TypeError):  # NumPy would read bytes as one string.
                value = memoryview(value)  # type: ignore[arg-type]
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(
            f"input {info.name!r} needs an array in CPU memory, and this {type(value).__name__} "
            f"cannot be read as one: {error}"
        ) from error
    if array.dtype.kind not in "biuf" and not is_bfloat16(array.dtype):
        got = "None" if value is None else f"{type(value).__name__} of {array.dtype}"
        raise InputError(f"input {info.name!r} needs {info.dtype} numbers, got {got}")
    if is_float(array.dtype) and not is_float(info.dtype) and array.size:
        hint = (
            "quantize it with session.inputs[i].quantize(x), or open with float_io=True"
            if info.is_quantized
            else f"if the values are whole, convert them with astype('{info.dtype}')"
        )
        raise InputError(f"input {info.name!r} needs {info.dtype}, got {array.dtype}; {hint}")
    return array


def convert(array: Array, info: TensorInfo, copy: bool) -> Array:
    """Rounds floats and converts integers, unless a value would not survive."""
    dtype = info.dtype
    if is_text(dtype):
        return convert_text(array, info)
    if is_bfloat16(array.dtype) and array.dtype != dtype:
        array = array.astype(np.float32)
    # NumPy calls int64 to float64 safe, though it rounds.
    widening = np.can_cast(array.dtype, dtype) and not (
        array.dtype.kind in "iu" and is_float(dtype) and array.itemsize >= dtype.itemsize
    )
    if widening:
        return array.astype(dtype, order="C", copy=copy)
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if is_float(array.dtype):
            lost = np.isinf(result)
            if lost.any():
                lost &= np.isfinite(array)
        elif is_float(dtype):
            # A float just past an integer type's range converts back differently on each CPU.
            beyond = result >= np.float64(np.iinfo(array.dtype).max) + 1
            lost = (result.astype(array.dtype) != array) | beyond | np.isinf(result)
        else:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if lost.any():
        raise InputError(
            f"input {info.name!r} needs {dtype}, which cannot hold {array[lost][0]}; "
            "scale, clip or convert the values yourself"
        )
    return result
