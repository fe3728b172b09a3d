from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

DTYPES: tuple[np.dtype[Any], ...]

class TensorSpec(NamedTuple):
    name: str
    alias: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    scale: float
    zero_point: int
    has_rank: bool = True

def dtype_named(name: str) -> np.dtype[Any]: ...
def admits(
    declared: Sequence[int | None], shape: Sequence[int], free_axis: int | None = None
) -> bool: ...
