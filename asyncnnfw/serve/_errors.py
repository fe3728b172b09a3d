"""Names the kinds of refusal. Each protocol maps them to statuses of its own."""

from collections.abc import Mapping
from typing import TypeVar

from asyncnnfw import ClosedError, Error
from asyncnnfw.serve._log import logger

_Status = TypeVar("_Status")
_MAX_MESSAGE = 4096  # An engine's message may quote an input.


class Refusal(Exception):
    """The server will not take the request. The subclass says why."""


class TooLargeError(Refusal):
    """The request, or its reply, is over a limit on size."""


class TooSlowError(Refusal):
    """The client sends its request too slowly."""


class BusyError(Refusal):
    """The server has no room now, or is stopping, so the client may try again."""


class UnauthenticatedError(Refusal):
    """The request lacks the server's token."""


class DisconnectedError(Refusal):
    """The client left before the request could be read."""


class NotFoundError(Error):
    """There is no such model, or no such version of it."""


class NotReadyError(ClosedError):
    """The model is still loading."""


def explain(error: Exception, statuses: Mapping[type, _Status]) -> tuple[_Status, str]:
    """Returns the status of the error's nearest class, and the message for the client.

    An error that matches only `Exception` may hold secrets, so only the log gets its message.
    """
    kind = next(kind for kind in type(error).__mro__ if kind in statuses)
    if kind is Exception:
        logger.error("A request failed", exc_info=error)
        return statuses[kind], "the server failed on this request; its log has the cause"
    return statuses[kind], str(error)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
