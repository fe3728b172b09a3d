"""Adds optional inputs and hidden state to a request, to make all that an engine takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.inputs import InputReader
from asyncnnfw._tensors.interface import Interface, Values
from asyncnnfw._tensors.lists import TensorList, find_name


class RequestReader(InputReader):
    """Its tensors are those of `session.inputs`. Its arrays are those of Runner::run."""

    def __init__(
        self,
        inputs: TensorList,
        axes: Sequence[int | None],
        any_rows: bool,
        optional: TensorList,
        interface: Interface,
    ) -> None:
        super().__init__(inputs, axes, any_rows)
        self.optional = InputReader(optional, [None] * len(optional.infos), any_rows=False)
        self.interface = interface
        self._required = len(self.infos) + len(interface.state)

    def position(self, name: object) -> int:
        known = [info.name for info in (*self.infos, *self.optional.infos[:8])]
        if isinstance(name, str) and name in self.optional.positions:
            raise InputError(f"input {name!r} is optional, and only a request may name it")
        return find_name(self.kind, name, {**self.optional.positions, **self.positions}, known)

    def by_position(self, inputs: object, absent: Collection[int] = frozenset()) -> list[Any]:
        names = self.optional.positions
        if not (names and isinstance(inputs, Mapping)):
            return super().by_position(inputs, absent)
        required = {name: value for name, value in inputs.items() if name not in names}
        values = Values(super().by_position(required, absent))
        values.optional = {
            name: value for name, value in inputs.items() if name in names and value is not None
        }
        return values

    def arrays(self, inputs: object) -> tuple[Array, ...]:
        values = inputs if isinstance(inputs, Values) else self.by_position(inputs)
        arrays = self.with_state([self.view(i, value) for i, value in enumerate(values)], values)
        if isinstance(values, Values) and values.optional:
            places = [self.optional.position(name) for name in values.optional]
            arrays.append(np.array(places, np.int32))
            for i, value in zip(places, values.optional.values(), strict=True):
                arrays.append(self.optional.view(i, value))
                if error := self.optional.misfit(i, arrays[-1].shape):
                    raise error
        return tuple(arrays)

    def with_state(self, arrays: list[Array], values: object = None) -> list[Array]:
        if isinstance(values, Values) and values.state:
            return [*arrays, *values.state]
        return [*arrays, *(variable.start(arrays) for variable in self.interface.state)]

    def optional_dtypes(self, arrays: Sequence[Array]) -> list[np.dtype[Any]]:
        places = arrays[self._required]
        return [places.dtype, *(self.optional.infos[i].dtype for i in places)]

    def convert(self, arrays: Sequence[Array], copy: bool = False) -> tuple[Array, ...]:
        visible, required = len(self.infos), self._required
        converted = super().convert(arrays[:visible], copy)
        converted += tuple(np.asarray(array, order="C") for array in arrays[visible : required + 1])
        for places in arrays[required : required + 1]:
            converted += tuple(map(self.optional.array, places, arrays[required + 1 :]))
        return converted

    def shape_error(self, arrays: Sequence[Array]) -> InputError:
        visible = arrays[: len(self.infos)]
        for (i, axis), sizes in self.interface.bounds.items():
            if arrays[i].shape[axis] not in sizes:
                return InputError(
                    f"input {self.names([i])} needs a size from {sizes[0]} to {sizes[-1]} on axis "
                    f"{axis}, got shape {arrays[i].shape}; input_shapes= sets that limit"
                )
        if len(arrays) > self._required:
            exact = InputReader(self, [None] * len(visible), any_rows=False)
            for i, array in enumerate(visible):
                if error := exact.misfit(i, array.shape):
                    return InputError(f"with an optional input, {error}")
        error = super().shape_error(visible)
        if self.interface.state and not any(self.misfit(i, a.shape) for i, a in enumerate(visible)):
            return InputError(f"{error}; each step of a sequence needs as many as its first")
        return error
