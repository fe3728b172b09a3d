"""Keeps the pickles of version 0.1.0 loading. They name private modules that have since moved.

This module stands in for `asyncnnfw._outputs`, in which Cython's own pickling support lived.
"""

import sys
from typing import Any

from asyncnnfw._tensors.outputs import Outputs


class Names(list[Any]):
    """Gathers the outputs' names and positions in the form that Outputs now pickles them in."""

    __setstate__ = list.extend


def __pyx_unpickle_Names(*_: object) -> Names:
    return Names()


def __pyx_unpickle_Outputs(*_: object) -> Outputs:
    return Outputs({})


sys.modules["asyncnnfw._outputs"] = sys.modules[__name__]
sys.modules["asyncnnfw._tensor"] = sys.modules["asyncnnfw._devices"] = sys.modules["asyncnnfw"]
