"""Turns an engine's outputs into those that a caller gets, where the two differ."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

from asyncnnfw._errors import InferenceError
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.interface import Interface


def present(interface: Interface, arrays: Sequence[Array]) -> tuple[tuple[Array, ...], ...]:
    """The caller's outputs, and the hidden state."""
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
