"""The interface through which streams, sequences and servers use a session."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncnnfw._runtime.served import ServedModel


class Endpoint(ABC):
    _served: "ServedModel"

    @property
    @abstractmethod
    def closed(self) -> bool: ...


served_model: Callable[[Endpoint], "ServedModel"] = operator.attrgetter("_served")
"""The model that takes an endpoint's next request. A reload replaces it, so ask for each request.

This is a function so that it is not among a session's public names.
"""
