from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

Progress: TypeAlias = Literal["waiting", "queued", "running"]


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
    """The request's timeout passed before its result was ready.

    Attributes:
        state: Where the request was then: "waiting" for room in the queue, "queued" for a worker,
            or "running".
    """

    def __init__(self, *args: object, state: Progress | None = None) -> None:
        super().__init__(*args)
        self.state = state


class ClosedError(Error):
    """The session or generator is closed."""


class StateError(Error):
    """The call is not allowed in the object's present state."""


class UnsupportedError(Error):
    """An engine, device, version or kind of tensor cannot be had here."""


class Crash(Exception):
    """An engine did not survive a step in a worker process. It never reaches a user."""

    timed_out = False

    def at_open(self, alternative: str = "isolation='thread'") -> Error:
        """Makes the user's error. `alternative` is the option that needs no other process."""
        return ModelError(f"{self}" + f"; if it is just slow, use {alternative}" * self.timed_out)


class Overrun(Crash):
    """The step took too long, so the process was killed."""

    timed_out = True


class NotStarted(Crash):
    """The system would not start the process."""

    def at_open(self, alternative: str = "isolation='thread'") -> Error:
        return UnsupportedError(f"{self}; to do without one, use {alternative}")


class CrashOnExample(ModelError):
    """The user's own request crashed the engine. Trying another engine would hide that."""


PROGRESS: tuple[Progress, ...] = "waiting", "queued", "running"  # In csrc's order.
_DOING = {
    "waiting": "waiting for room in the queue",
    "queued": "queued for a worker",
    "running": "running",
}


def timed_out(state: Progress, what: str = "the request") -> DeadlineError:
    return DeadlineError(f"{what} timed out while it was {_DOING[state]}", state=state)


def error_from(name: bytes, message: bytes) -> Exception:
    """Makes the exception for a native error. See `exception_name` in csrc/support/error.h."""
    kind: type[Exception] = globals()[name.decode()]
    return kind(message.decode(errors="replace"))


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f"{error.name} is not installed; {how_to_install(extra)}") from None


def how_to_install(extra: str) -> str:
    return (
        f"install asyncnnfw with its {extra!r} extra: "
        f"`pip install '.[{extra}]'` in its source folder"
    )
