"""Whether two devices' results for one request differ by more than their precision explains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._models.blob import narrowest_type
from asyncnnfw._models.source import ModelSource, mapped
from asyncnnfw._tensors.dtypes import Array, is_float
from asyncnnfw._tensors.info import TensorInfo

ACCEPT = "engine_options={'accept_mismatch': True} uses it all the same"


class Precision(NamedTuple):
    name: str
    typical: float
    """The root mean square of the error, as a share of that of the output."""
    worst: float
    """The largest error, as a share of the output's largest value."""
    floor: float
    """An error that is allowed however small the output is."""


# A fault in a kernel makes errors as large as the values, and rounding stays far below these.
FLOAT32 = Precision("float32", 2e-3, 1e-2, 1e-6)
FLOAT16 = Precision("float16", 5e-2, 0.2, 1e-3)
INT8 = Precision("int8", 0.5, 1, 1e-2)


def precision_of(source: ModelSource, device_halves: bool) -> Precision:
    """The lower of the model's and the device's."""
    narrowest = "float32"
    if source.format == "ir":
        narrowest = "int8" if b'type="FakeQuantize"' in bytes(mapped(source.blob)) else narrowest
    else:
        try:
            narrowest = narrowest_type(source.blob, source.format)
        except (ModelError, UnsupportedError):  # Only the engine can read it.
            narrowest = "float16"
    if narrowest == "int8":
        return INT8
    return FLOAT16 if device_halves or narrowest == "float16" else FLOAT32


def mismatch(
    expected: Sequence[Array],
    got: Sequence[Array],
    infos: Sequence[TensorInfo],
    precision: Precision,
) -> str | None:
    """How the first output that is wrong differs."""
    for a, b, info in zip(expected, got, infos, strict=True):
        if difference := _difference(a, b, info, precision):
            return f"output {info.name!r} {difference}"
    return None


def _difference(expected: Array, got: Array, info: TensorInfo, precision: Precision) -> str | None:
    if expected.shape != got.shape:
        # Rounding can move a candidate across a threshold, and so change how many are found.
        near = expected.ndim == got.ndim and abs(expected.size - got.size) <= expected.size / 4
        return None if near else f"has shape {got.shape}, not {expected.shape}"
    if info.is_quantized and not is_float(expected.dtype):
        expected, got = info.dequantize(expected), info.dequantize(got)
    if not is_float(expected.dtype):
        # Labels and indices change at a close call, so only a majority shows a fault.
        wrong = np.count_nonzero(expected != got)
        return f"differs in {wrong} of {got.size} places" if wrong > (got.size + 1) / 2 else None
    if expected.itemsize == 2 and precision is FLOAT32:
        precision = FLOAT16
    finite = np.isfinite(expected)
    if not finite.any():
        return None
    with np.errstate(all="ignore"):
        values = expected[finite].astype(np.float64)
        errors = np.nan_to_num(np.abs(got[finite].astype(np.float64) - values), nan=np.inf)
        floor = max(precision.floor, 2 * (info.scale or 0))
        largest = np.abs(values).max()
        if (
            errors.max() <= precision.worst * largest + floor
            and _root_mean_square(errors) <= precision.typical * _root_mean_square(values) + floor
        ):
            return None
    worst = errors.argmax()
    return f"has {float(got[finite][worst]):.4g} for {values[worst]:.4g}"


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
