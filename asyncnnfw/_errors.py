"""The exceptions that asyncnnfw raises."""


class Error(Exception):
    """The base of every error that asyncnnfw raises."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "asyncnnfw"


Error.__module__ = "asyncnnfw"


class ModelError(Error):
    """The model cannot be read, or the engine cannot run it."""


class InputError(Error, ValueError):
    """A request or an option is wrong. Nothing was run."""


class InferenceError(Error):
    """The engine failed on this request."""


class QueueFullError(Error):
    """The queue is full, and the session was opened with ``overflow="reject"``."""


class DeadlineError(Error, TimeoutError):
    """The request's timeout passed before its result was ready."""


class ClosedError(Error):
    """The session is closed."""


class StateError(Error):
    """The call is not allowed in the object's present state."""


class UnsupportedError(Error):
    """An engine, device, version or kind of tensor cannot be had here."""


# In the order of ErrorKind in csrc/support/error.h.
_NATIVE_KINDS = (
    ModelError,
    UnsupportedError,
    InputError,
    InferenceError,
    StateError,
    ClosedError,
    DeadlineError,
    QueueFullError,
)


def error_from(kind: int, message: bytes) -> Error:
    """The exception for a native error."""
    return _NATIVE_KINDS[kind](message.decode(errors="replace"))
