"""Made-up inputs, for trying a model when the user has given no examples."""

import math
from collections.abc import Sequence

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._tensors.dtypes import Array, is_float, is_text
from asyncnnfw._tensors.info import TensorInfo

_LENGTH = 16  # The size of each dynamic axis but the batch axis.
_MAX_BYTES = 256 << 20

# Rows of unlike range and sign show up a model that scales by its batch, or pools over padding.
_RANGES = ((0.0, 1.0), (-4.0, 4.0), (-1.0, -0.05), (0.01, 0.25))
_WORDS = ("a", "The", "good", "bad", "not", "day", "very", "and", "is", "42", "café")


def obstacle(inputs: Sequence[TensorInfo]) -> str | None:
    for info in inputs:
        # A made-up size or rate can kill the process: a frame length of 0 is SIGFPE.
        if info.shape is None:
            return f"input {info.name!r} has no declared rank"
        if info.rank == 0 and not is_text(info.dtype):
            return f"input {info.name!r} is a scalar"
        if info.rank == 1 and info.dtype.kind in "iu" and not info.is_quantized:
            return f"input {info.name!r} may hold sizes"
    return too_large(inputs)


def too_large(inputs: Sequence[TensorInfo]) -> str | None:
    for info in inputs:
        if math.prod(shape_of(info, 0)) * info.dtype.itemsize > _MAX_BYTES:
            return f"input {info.name!r} is very large"
    return None


def shape_of(info: TensorInfo, batch_axis: int | None) -> tuple[int, ...]:
    return tuple(
        (1 if axis == batch_axis else _LENGTH) if size is None else size
        for axis, size in enumerate(info.shape)
    )


def values(info: TensorInfo, shape: tuple[int, ...], variant: int, seed: int = 0) -> Array:
    """The values differ from one variant or seed to the next, and are always the same for it."""
    random = np.random.default_rng([variant, seed])
    if is_text(info.dtype):
        texts = [
            " ".join(random.choice(_WORDS, 1 + 3 * (variant % 4))) for _ in range(math.prod(shape))
        ]
        return np.array(texts, object).reshape(shape)
    if is_float(info.dtype):
        return random.uniform(*_RANGES[variant % len(_RANGES)], shape).astype(info.dtype)
    if info.is_quantized or (info.dtype.itemsize == 1 and info.dtype.kind != "b" and info.rank > 2):
        low, high = np.iinfo(info.dtype).min, np.iinfo(info.dtype).max
        high = (high, high, (low + high) // 2, high)[variant % 4]
        return random.integers(low, high, shape, info.dtype, endpoint=True)
    # An int16 input may be audio, so two variants in four are noise.
    if info.dtype == np.int16 and (loudness := (0, 0, 100, 10_000)[variant % 4]):
        return random.integers(-loudness, loudness, shape, np.int16)
    # Indices and masks: 0 and 1 are always in range, and a mask must let something through.
    if math.prod(shape) == 1:  # A flag, an id or a category.
        return np.full(shape, (variant + 1) % 2, info.dtype)
    flags = random.random(shape) < (1 if variant % 4 == 3 else 0.7)
    flags[..., :1] = True
    if shape[-1] > 1:
        flags[..., 1] = variant % 2
    return flags.astype(info.dtype)


def made_up_requests(inputs: Sequence[TensorInfo], count: int = 16) -> list[list[Array]]:
    """Makes distinct requests of the declared shapes, or raises InputError if that is unsafe."""
    if reason := obstacle(inputs):
        raise InputError(f"{reason}, so no request can be made up; give examples of real ones")
    return [
        [values(info, shape_of(info, 0), variant, i) for i, info in enumerate(inputs)]
        for variant in range(count)
    ]
