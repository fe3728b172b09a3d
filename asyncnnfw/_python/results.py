"""Turns a Python model's examples and results, which nothing declares, into named arrays."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from asyncnnfw._tensors import frames
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import DTYPES, Array, is_bfloat16, is_float, is_text

_MOST_AXES = 8
Join = Callable[[list[Array]], Array]


class WrongResult(Exception):
    """The model returned something that cannot be passed on."""


class Untraceable(Exception):
    """Holds the error that a module raised while it was exported."""


def summary(error: BaseException) -> str:
    if isinstance(error, WrongResult):
        return str(error)
    return f"the model raised {''.join(traceback.format_exception_only(error)).strip()}"


def cannot_export(label: str, error: BaseException) -> str:
    error = error.args[0] if isinstance(error, Untraceable) else error
    first_line = str(error).strip().partition("\n")[0]
    return f"PyTorch cannot export {label} ({type(error).__name__}: {first_line[:200]})"


def named(result: object) -> dict[str, Any]:
    if not _holds_outputs(result):
        result = (result,)
    return dict(_leaves(result, ""))


def way_to_join(result: object, rows: int | None) -> Join | None:
    """Says how to join a list that has as many arrays as there are rows."""
    if not (isinstance(result, list) and len(result) == rows and _holds_outputs(result)):
        return None
    leading = {getattr(each, "shape", ())[:1] for each in result}
    return None if () in leading else np.concatenate if leading == {(1,)} else np.stack


def joined(result: Any, join: Join) -> Array:
    try:
        return join([plain_array(each) for each in result])
    except (TypeError, ValueError) as error:
        raise WrongResult(
            f"the arrays that the model returned for the rows cannot be joined ({error}); "
            "send one row in each request"
        ) from None


def has_half_precision(array: Array) -> bool:
    """Whether it is of a 16-bit float, or holds fractions that have just the bits of a bfloat16."""
    if array.dtype != np.float32:
        return is_float(array.dtype) and array.itemsize == 2
    bits = array.view(np.uint32)
    return not (bits & 0xFFFF).any() and bool((bits[array != np.trunc(array)] & 0x10000).any())


def _holds_outputs(value: object) -> bool:
    """A list of arrays is several outputs, as it is several inputs. Any other list is one array."""
    if isinstance(value, list):
        return bool(value) and all(getattr(v, "ndim", 0) or isinstance(v, tuple) for v in value)
    return isinstance(value, tuple | Mapping)


def _leaves(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        numbers = (i if prefix else f"output_{i}" for i in range(len(value)))
        pairs = list(zip(getattr(value, "_fields", numbers), value, strict=True))
    for key, item in pairs:
        if _holds_outputs(item):
            yield from _leaves(item, f"{prefix}{key}.")
        elif item is not None:
            yield f"{prefix}{key}", item


def as_output(name: str, value: object) -> Array:
    try:
        return np.asarray(plain_array(value), order="C")
    except ValueError as error:
        raise WrongResult(
            f"output {name!r} must be an array, and the {type(value).__name__} that the model "
            f"returned is not one: {error}"
        ) from None


def conforming(values: Mapping[str, Any], specs: Sequence[TensorSpec]) -> list[Array]:
    """Orders the outputs, which must have the types and ranks that they had for the examples."""
    arrays = []
    for spec in specs:
        if spec.name not in values:
            raise WrongResult(
                f"the model returned {list(values)}, without output {spec.name!r}; "
                "return the same outputs for every batch"
            )
        array = as_output(spec.name, values[spec.name])
        if array.dtype != spec.dtype and (not array.size or _widens(array, spec)):
            array = array.astype(spec.dtype)
        if array.dtype != spec.dtype or array.ndim != len(spec.shape):
            raise WrongResult(
                f"output {spec.name!r} was {spec.dtype} of rank {len(spec.shape)} for the "
                f"examples, but is now {array.dtype} of shape {array.shape}; return one type and "
                "rank for every batch, and beware that squeeze() drops the axis of a lone row"
            )
        arrays.append(array)
    return arrays


def _widens(array: Array, spec: TensorSpec) -> bool:
    if is_text(spec.dtype) or not np.can_cast(array.dtype, spec.dtype):
        return False
    return np.array_equal(array.astype(spec.dtype).astype(array.dtype), array, equal_nan=True)


def plain_array(value: Any) -> Array:
    """Gives numbers in this machine's byte order, or text as objects, or raises ValueError."""
    try:
        if frames.is_frame(value):
            value = frames.matrix(value)
        elif hasattr(value, "detach") and hasattr(value, "numpy"):  # PyTorch's, on any device.
            # NumPy has no bfloat16, and float32 holds each such value exactly.
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
            value = value.numpy(force=True)
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise ValueError("it has masked values")
        array: Array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    if array.ndim > _MOST_AXES:
        raise ValueError(f"it has {array.ndim} axes, and the limit is {_MOST_AXES}")
    if array.dtype.kind in "OSTU":
        array = np.asarray(value, object)
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise ValueError(f"it holds a {type(item).__name__}, not numbers or text")
    elif array.dtype not in DTYPES and not is_bfloat16(array.dtype):
        native = array.dtype.newbyteorder("=")
        if native not in DTYPES:
            raise ValueError(f"its type is {array.dtype}, not real numbers or text")
        return array.astype(native)
    return array
