import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._tensors.dtypes import (
    DATATYPES,
    DTYPES,
    OTHER_DATATYPES,
    Array,
    dtype_named,
    is_text,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True, init=False, repr=False)
class TensorInfo:
    """The shape, type and quantization of a tensor.

    Attributes:
        name: Its name in the model.
        shape: Its sizes, with None for a dynamic one. It is None itself if the rank is unknown.
        dtype: A NumPy type, which may be given by a name such as "FP32". Text has dtype object.
        scale, zero_point: None unless it is quantized. The integer `q` then stands for
            `(q - zero_point) * scale`.
        is_constant: Whether its values never change.
    """

    __module__ = "asyncnnfw"

    name: str
    # As in typeshed, Any stands for a None that is too rare to make every caller check for it.
    shape: tuple[int | None, ...] | Any
    dtype: np.dtype[Any]
    scale: float | None
    zero_point: int | None
    is_constant: bool

    def __init__(
        self,
        *,
        shape: Iterable[int | None] | None,
        dtype: "DTypeLike",
        name: str = "",
        scale: float | None = None,
        zero_point: int | None = None,
        is_constant: bool = False,
    ) -> None:
        if not isinstance(name, str):
            raise InputError(f"name must be a str, got {name!r}")
        dtype = _dtype(dtype)
        values = name, _shape(shape), dtype, *_quantization(scale, zero_point), bool(is_constant)
        for field, value in zip(self.__dataclass_fields__, values, strict=True):
            object.__setattr__(self, field, value)

    @property
    def rank(self) -> int | Any:
        return None if self.shape is None else len(self.shape)

    @property
    def num_elements(self) -> int | None:
        """The number of elements, or None if a size is dynamic."""
        sizes = [size for size in self.shape or () if size is not None]
        return math.prod(sizes) if len(sizes) == self.rank else None

    @property
    def num_bytes(self) -> int | None:
        """The size in bytes, or None for text and where a size is dynamic."""
        count = self.num_elements
        return None if count is None or is_text(self.dtype) else count * self.dtype.itemsize

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None

    def matches_type(self, other: "TensorInfo") -> bool:
        """Whether `other` has the same dtype and quantization, whatever its name and shape."""
        mine = self.dtype, self.scale, self.zero_point
        return mine == (other.dtype, other.scale, other.zero_point)

    def quantize(self, values: "ArrayLike") -> Array:
        """Rounds real `values` to integers. Halves round to even, and the ends saturate."""
        scale, zero_point = self._parameters()
        reals = self._numbers(values, "biuf", "real numbers")
        if np.isnan(reals).any():
            raise InputError(f"the values for {self!r} have NaN, which cannot be quantized")
        limits = np.iinfo(self.dtype)
        # As a float, the largest 64-bit integer rounds up and out of range.
        top = np.nextafter(float(limits.max), 0) if limits.bits == 64 else limits.max
        with np.errstate(over="ignore"):
            steps = np.rint(reals / scale) + zero_point
        return np.asarray(np.clip(steps, limits.min, top), self.dtype)

    def dequantize(self, values: "ArrayLike") -> Array:
        """Returns the real numbers, as float32, that the integer `values` stand for."""
        scale, zero_point = self._parameters()
        steps = self._numbers(values, "iu", "integers")
        return np.asarray((steps - zero_point) * scale, np.float32)

    def _parameters(self) -> tuple[float, int]:
        if self.scale is None or self.zero_point is None or self.dtype.kind not in "iu":
            raise InputError(
                f"{self!r} is not a quantized integer tensor; use its values as they are"
            )
        return self.scale, self.zero_point

    def _numbers(self, values: "ArrayLike", kinds: str, expected: str) -> Array:
        try:
            array = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self!r} needs an array of {expected}: {error}") from None
        if array.size and array.dtype.kind not in kinds:
            raise InputError(f"{self!r} needs {expected} here, got {array.dtype}")
        return array.astype(np.float64)

    def __repr__(self) -> str:
        parts = [f"name={self.name!r}"] if self.name else []
        parts += [f"shape={self.shape}", f"dtype={self.dtype.name!r}"]
        if self.is_quantized:
            parts += [f"scale={self.scale!r}", f"zero_point={self.zero_point}"]
        if self.is_constant:
            parts.append("is_constant=True")
        return f"TensorInfo({', '.join(parts)})"


def _shape(shape: Iterable[int | None] | None) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    problem = f"shape must be a sequence of sizes, with None for a dynamic one, got {shape!r}"
    try:
        sizes = [-1 if size is None else operator.index(size) for size in shape]
    except TypeError:
        raise InputError(problem) from None
    if min(sizes, default=0) < -1:
        raise InputError(problem)
    return tuple(None if size == -1 else size for size in sizes)


def _dtype(dtype: "DTypeLike") -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype in DATATYPES:
        return DATATYPES[dtype]
    others = OTHER_DATATYPES.values()
    try:
        if isinstance(dtype, str):
            dtype = dtype_named(OTHER_DATATYPES.get(dtype, dtype))
        if dtype is not None:  # NumPy would read None as float64.
            found = np.dtype(dtype)
            return found if found.name in others else DTYPES[DTYPES.index(found)]
    except (TypeError, ValueError):
        pass
    known = ", ".join([*map(str, DTYPES), *others])
    raise InputError(f"dtype must be one of {known}, got {dtype!r}")


def _quantization(scale: float | None, zero_point: int | None) -> tuple[float | None, int | None]:
    try:
        if not scale and not zero_point:  # Model files write "not quantized" as two zeros.
            return None, None
        if scale is not None and 0 < scale < math.inf:
            return float(scale), operator.index(zero_point or 0)
    except (TypeError, ValueError):
        pass
    raise InputError(
        "quantization needs one positive scale and one integer zero_point, "
        f"got scale={scale!r} and zero_point={zero_point!r}"
    )
