"""How the tensors that callers see differ from those of the model that an engine runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._tensors.dtypes import Array

Sizes = tuple[int | None, ...]
TensorAxis = tuple[int, int]  # A tensor's position, and one of its axes.


def filled(shape: Sequence[int], value: Array | int, dtype: np.dtype[Any]) -> Array:
    """An initial value. A small file can ask for one of any size, so there is a limit."""
    if math.prod(map(int, shape)) * dtype.itemsize > 1 << 30:
        raise UnsupportedError(
            f"the model has hidden state of shape {tuple(map(int, shape))}, and each request would "
            "need a copy; at most 1 GiB is supported"
        )
    return np.full(shape, value, dtype)


@dataclass(frozen=True, eq=False)
class Variable:
    """A part of a model's hidden state, which has been made an input and an output."""

    initial: Array
    follows: Mapping[int, TensorAxis] = field(default_factory=dict)
    """For each axis along which `initial` is repeated, the input's axis whose size it takes."""

    def start(self, inputs: Sequence[Array]) -> Array:
        """The initial value for a request. Nothing may write to it."""
        shape = list(self.initial.shape)
        for axis, (position, source) in self.follows.items():
            shape[axis] = inputs[position].shape[source]
        if self.initial.shape == tuple(shape):
            return self.initial
        return np.broadcast_to(self.initial, shape)


@dataclass(frozen=True)
class Interface:
    state: Sequence[Variable] = ()
    """The engine's last inputs, and its last outputs. Callers see neither."""
    map_keys: Mapping[int, Sequence[int | str]] = field(default_factory=dict)
    """By position, the outputs whose rows become dicts, with the key of each column."""
    output_shapes: Mapping[int, Sizes | None] = field(default_factory=dict)
    """By position, the outputs whose shapes the file misstates."""
    bounds: Mapping[TensorAxis, range] = field(default_factory=dict)
    """The sizes that some dynamic axes of inputs may have."""
    resized: bool = False
    """Whether an input was given a size that the model was not made for."""
    frozen_inputs: frozenset[str] = frozenset()
    """Weights that were optional inputs, until `quantize` made them constant."""
