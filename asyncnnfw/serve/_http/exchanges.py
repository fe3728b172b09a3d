"""A request that a connection has read, and what answering it needs of that connection."""

from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, Protocol

from asyncnnfw.serve._limits import Claim

Headers = list[tuple[bytes, bytes]]

STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}


class Target(NamedTuple):
    """What a request's URL asks for."""

    path: str
    raw_path: bytes
    query: bytes
    model: tuple[str, str | None] | None
    """The name and the version, for an inference."""
    is_health_check: bool


_UNKNOWN = Target("", b"", b"", None, False)


class Exchange:
    __slots__ = (
        "abandon",
        "began",
        "body",
        "claim",
        "error",
        "fields",
        "headers",
        "keep_alive",
        "method",
        "target",
        "version",
    )

    version: str
    headers: Headers
    fields: dict[bytes, bytes]
    """The same headers, by their names in lower case."""

    def __init__(self, began: float, claim: Claim) -> None:
        self.began = began
        self.claim = claim
        self.method = b""
        self.target = _UNKNOWN
        self.body: bytes | bytearray = b""
        self.keep_alive = False
        self.error: Exception | None = None
        """Why it was refused while it was being read. It may then lack the fields above."""
        self.abandon: Callable[[], object] | None = None
        """Whoever is answering sets this, to be called if the client leaves."""


class Channel(Protocol):
    """A connection, to the one who is answering its current exchange."""

    def write_head(self, status: int, headers: bytes, body: bytes = b"") -> None:
        """Each line of `headers` has its ending."""

    def write(self, data: bytes) -> None: ...

    async def writable(self) -> None:
        """Waits until the client has read enough, or has left."""

    def finish(self) -> None:
        """The response is whole."""

    def drop(self) -> None:
        """Ends the connection at once."""

    def addresses(self) -> dict[str, object]:
        """As an ASGI scope has them."""
