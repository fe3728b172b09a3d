"""The interface that streams, sequences and pipelines are built on."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncnnfw._runtime.served import ServedModel


class Endpoint(ABC):
    """Takes requests. Session implements it, and this package uses nothing else of a session."""

    _served: "ServedModel"
    """The model that takes the next request. A reload replaces it, so read it for each request.

    The underscore keeps it out of Session's public names.
    """

    @property
    @abstractmethod
    def closed(self) -> bool: ...
