"""Limits what clients may send and hold. docs/serving.md lists the limits."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from asyncnnfw import InputError
from asyncnnfw.serve._errors import BusyError, TooLargeError, TooSlowError

MAX_BODY_BYTES = 64 * 2**20
MAX_TENSORS = 1024  # A request may have this many inputs, and name this many outputs.
MAX_NAME = 1024  # A tensor's name or a request's id may have this many characters.
SMALL_BYTES = 64 * 2**10  # A request may hold this much whatever the others hold.
UPLOAD_LAG_SECONDS = 1  # An upload that is this far behind gives way when others need its memory.
MIN_BYTES_A_SECOND = 4096


@dataclass(frozen=True)
class Limits:
    """A field left at 0 is derived from `max_body_bytes`, or from the limit on descriptors."""

    max_body_bytes: int = MAX_BODY_BYTES
    max_reply_bytes: int = 0
    max_held_bytes: int = 0
    max_header_bytes: int = 64 * 2**10
    read_timeout: float = 30.0
    max_connections: int = 0

    def __post_init__(self) -> None:
        for name in "max_body_bytes", "max_header_bytes":
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, got {getattr(self, name)!r}")
        if not self.read_timeout > 0:
            raise InputError(f"read_timeout must be more than 0, got {self.read_timeout!r}")
        body = max(self.max_body_bytes, MAX_BODY_BYTES)
        reply = self.max_reply_bytes or 4 * body
        held = self.max_held_bytes or max(8 * body, 2 * reply)
        if held < self.max_body_bytes:
            raise InputError(
                f"max_held_bytes must be at least max_body_bytes, {self.max_body_bytes}, got {held}"
            )
        object.__setattr__(self, "max_reply_bytes", min(reply, held))
        object.__setattr__(self, "max_held_bytes", held)


class Budget:
    """Counts the memory that all requests hold together, as bodies, tensors and replies."""

    def __init__(self, limit: int, reclaim: Callable[[], bool] = lambda: False) -> None:
        """`reclaim` ends one request that has stalled, and returns whether there was any."""
        self.limit = limit
        self.free = limit
        self.reclaim = reclaim


class Claim:
    """Holds one request's part of a budget. Its owner must release it."""

    __slots__ = ("_budget", "_size", "charged")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = self.charged = 0

    def charge(self, size: int) -> None:
        self._size += size
        if self._size <= SMALL_BYTES:
            return
        budget, more = self._budget, self._size - self.charged
        if self._size > budget.limit:
            raise TooLargeError(
                f"the request needs over {budget.limit} bytes of memory; send less at once"
            )
        while budget.free < more:
            if not budget.reclaim():
                raise BusyError(
                    f"other requests hold the server's limit of {budget.limit} bytes; "
                    "try again later",
                )
            if not self._size:  # The stalled request that was just ended is this one.
                return
        budget.free -= more
        self.charged = self._size

    def release(self) -> None:
        self._budget.free += self.charged
        self._size = self.charged = 0


def next_deadline(deadline: float, size: int, timeout: float) -> float:
    """Returns an upload's deadline after `size` more bytes. A trickle earns too little time."""
    return min(deadline + size / MIN_BYTES_A_SECOND, monotonic() + timeout)


def too_slow(timeout: float) -> TooSlowError:
    return TooSlowError(
        f"the request stalled; it must keep up {MIN_BYTES_A_SECOND} bytes a second, "
        f"and may fall {timeout:g} s behind",
    )


def quoted(value: object) -> str:
    """Quotes a client's value, cut short enough for an error message."""
    text = repr(value[:101] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 100 else f"{text[:100]}..."


def token_matches(authorization: bytes, token: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return hmac.compare_digest(given.strip(), token) and scheme.lower() == b"bearer"
