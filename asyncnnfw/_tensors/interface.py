"""How the tensors that callers see differ from those of the model that an engine runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from types import MappingProxyType
from typing import Any

import numpy as np

from asyncnnfw._errors import InferenceError, UnsupportedError
from asyncnnfw._tensors.dtypes import Array

Sizes = tuple[int | None, ...]
TensorAxis = tuple[int, int]  # A tensor's position, and one of its axes.


def filled(shape: Sequence[int], value: Array | int, dtype: np.dtype[Any]) -> Array:
    """Makes an initial value. A small file can ask for one of any size, so there is a limit."""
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
        """Nothing may write to the result."""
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


class Values(list[Any]):
    """A request's required inputs in the model's order, and what else it brings."""

    # They go by name, since a reload may put them in another order.
    optional: Mapping[str, object] = MappingProxyType({})
    state: Sequence[Array] = ()  # The hidden state that a sequence has reached, if not the first.


def present(interface: Interface, arrays: Sequence[Array]) -> tuple[tuple[Array, ...], ...]:
    visible = list(arrays[: len(arrays) - len(interface.state)])
    for i, keys in interface.map_keys.items():
        visible[i] = _as_dicts(visible[i], keys)
    return tuple(visible), tuple(arrays[len(visible) :])


def _as_dicts(scores: Array, keys: Sequence[int | str]) -> Array:
    if scores.ndim > 2 or scores.shape[-1:] != (len(keys),):
        raise InferenceError(f"the model has {len(keys)} labels for scores of shape {scores.shape}")
    matrix = np.atleast_2d(scores)
    # A list for each row would keep the garbage collector busy, and take twice as long.
    rows = zip(*matrix.T.tolist(), strict=True) if keys else repeat(())
    return np.fromiter(map(dict, map(zip, repeat(keys), rows)), object, len(matrix))
