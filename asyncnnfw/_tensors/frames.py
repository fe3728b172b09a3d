"""Reads pandas and polars DataFrames. They are known by their methods, so neither is imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._tensors.dtypes import Array


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "to_numpy")


def columns(frame: Any) -> dict[Any, Array]:
    names = list(frame.columns)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"the DataFrame has several columns called {repeated!r}; keep one")
    return {name: np.asarray(frame[name]) for name in names}


def named_inputs(frame: Any, ranks: Mapping[Any, int]) -> dict[Any, Array]:
    """Shapes each column like its input, which exporters declare as (n, 1) or as (n,)."""
    return {
        name: column[:, None] if ranks.get(name) == 2 else column
        for name, column in columns(frame).items()
    }


def matrix(frame: Any) -> Array:
    whole: Array = np.asarray(frame)
    if whole.dtype.kind in "biuf" or not whole.shape[1]:
        return whole
    # A mixture of flags and numbers comes as objects, and so do nullable columns.
    parts = columns(frame)
    for name, column in parts.items():
        if column.dtype.kind not in "biuf":
            raise InputError(
                f"the DataFrame is read as one matrix of numbers, but its column {name!r} has "
                f"{frame[name].dtype}; drop or encode that column, and fill any missing values"
            )
    return np.stack(list(parts.values()), axis=1)
