"""Decides from a model's graph whether padding can change a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from asyncnnfw._models.graph import Declared, ModelGraph
from asyncnnfw._proof import sizes
from asyncnnfw._proof.analysis import InputAxes, most_steps, rules_for
from asyncnnfw._proof.follow import TooComplexError
from asyncnnfw._proof.padding.bounds import LARGE, Bounds
from asyncnnfw._proof.padding.follow import PaddingFollower
from asyncnnfw._proof.padding.moving import filled
from asyncnnfw._proof.padding.operators import BY_FORMAT
from asyncnnfw._proof.padding.values import LENGTH, LENGTH_BOUND, Padded
from asyncnnfw._tensors.dtypes import Array, is_float
from asyncnnfw._tensors.interface import TensorAxis

_MODERATE = 2**20  # See is_moderate in csrc/scheduler/layout.cc.


@dataclass(frozen=True)
class PaddingProof:
    obstacle: str | None
    """Why padding is not proved, or None if it is."""
    axes: Sequence[TensorAxis] = ()
    """The outputs' axes that have the padded length."""
    lengths: range = field(default=range(0))
    """The lengths for which it holds."""


def prove_padding(
    model: ModelGraph,
    shapes: Sequence[Declared],
    dtypes: Sequence[np.dtype[np.generic]],
    batch_axes: InputAxes,
    fills: Mapping[int, Array],
    mask: int | None,
    engine: str = "",
) -> PaddingProof:
    """The dynamic axes of the inputs in `fills` are padded, and are all taken to be equally long.

    For the premise on the input at `mask`, see Padding in _runtime/layout.py.
    """
    if model.operators not in BY_FORMAT:
        return PaddingProof("there are no rules for padding in this format")
    batch, named = sizes.unknown(), dict[object, sizes.Size]()

    def size_of(i: int, axis: int, size: int | str | None) -> sizes.Size:
        if axis == batch_axes[i]:
            return size if isinstance(size, int) and size > 1 else batch if size != 1 else 1
        if isinstance(size, int):
            return size
        return LENGTH if i in fills else named.setdefault(size or (i, axis), sizes.unknown())

    inputs = [
        _input([size_of(i, *pair) for pair in enumerate(shape)], dtype, fills.get(i), i == mask)
        for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    follower = PaddingFollower(
        model,
        rules_for(model),
        most_steps(model),
        engine=engine,
        padding_rules=BY_FORMAT[model.operators],
    )
    try:
        with np.errstate(all="ignore"):
            (outputs,) = follower.follow(inputs)
    except TooComplexError:
        return PaddingProof("the graph nests or repeats too much to be followed")
    axes = []
    for i, (name, value) in enumerate(zip(model.main.outputs, outputs, strict=True)):
        assert isinstance(value, Padded)
        if value.fault:
            return PaddingProof(value.fault.text)
        if value.counts_rows or value.places in LENGTH_BOUND:
            return PaddingProof(f"output {name!r} depends on the length")
        if any(fold.size != LENGTH for fold in value.folds):
            return PaddingProof(f"output {name!r} does not have the length on an axis of its own")
        axes += [(i, axis) for axis in value.axes]
    if not follower.lengths:
        return PaddingProof("no length suits all of its slices")
    return PaddingProof(None, axes, follower.lengths)


def _input(
    shape: Sequence[sizes.Size], dtype: np.dtype[np.generic], fill: Array | None, is_mask: bool
) -> Padded:
    limit = 1 if is_mask or dtype.kind == "b" else _MODERATE if is_float(dtype) else LARGE
    count = shape.count(LENGTH)
    low, high = (
        np.full([3] * count, end, float)
        for end in (0 if is_mask or dtype.kind in "bu" else -limit, limit)
    )
    if fill is not None:
        tail = Bounds.of_array(fill if fill.dtype.kind in "biuf" else fill.astype(np.float32))
        in_tail = (np.indices(low.shape) == 2).any(0)
        low[in_tail], high[in_tail] = tail
    if is_mask:
        low[0] = 1
    result = filled(shape, Bounds.of(low, high))
    result.is_bool = dtype.kind == "b"
    return result
