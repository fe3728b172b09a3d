"""Copies items, so that a source or a generator may refill its buffer."""

import array
import copy
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncnnfw._tensors.outputs import Outputs


def snapshot(item: Any, outputs: bool = False) -> Any:
    """Copies the item's arrays, inside lists, tuples and mappings too.

    Anything else is passed on as itself, as is a container that holds no array. So are Outputs,
    which nobody refills, unless `outputs` is true.
    """
    if isinstance(item, np.ndarray):
        return item.copy("K")
    if isinstance(item, memoryview):
        return np.array(item).data
    if isinstance(item, bytearray | array.array) or hasattr(type(item), "__dlpack__"):
        return copy.deepcopy(item)
    if outputs and isinstance(item, Outputs):
        return copy.deepcopy(item)
    if not isinstance(item, list | tuple | Mapping):
        return item
    pairs = item.items() if isinstance(item, Mapping) else enumerate(item)
    copies = {key: new for key, old in pairs if (new := snapshot(old, outputs)) is not old}
    if not copies:
        return item
    if isinstance(item, tuple):
        make = getattr(item, "_make", tuple)  # A named tuple keeps its type.
        return make(copies.get(index, old) for index, old in enumerate(item))
    # Any other kind of mapping may be read-only, or share its storage with a copy.
    item = copy.copy(item) if isinstance(item, list | dict | UserDict) else dict(item)
    for key, new in copies.items():
        item[key] = new
    return item
