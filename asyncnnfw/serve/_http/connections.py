"""One client's connection: its requests in turn, flow control, and its time limits."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from asyncnnfw.serve._http.bodies import too_slow
from asyncnnfw.serve._http.exchanges import STATUS_LINES, Channel, Exchange
from asyncnnfw.serve._http.reader import Reader
from asyncnnfw.serve._limits import Budget, Limits

# Longer than the 60 s of common load balancers, which must be the ones to close.
KEEP_ALIVE_SECONDS = 75

_SLICE_BYTES = 2**15  # The most that the parser is fed at once, and so reads ahead.
_TURN_SECONDS = 0.002


@dataclass
class Shared:
    """What all of a server's connections have in common."""

    limits: Limits
    budget: Budget
    token: bytes | None
    answer: Callable[[Channel, Exchange], None]
    connections: set["Connection"] = field(default_factory=set)
    waiting: dict["Connection", float] = field(default_factory=dict)
    """Those that wait for their client, and since when, with the longest wait first."""
    keeps_alive: bool = True
    date: bytes = b""
    """The header, with its line ending."""


class Connection(asyncio.Protocol):
    """It is the `Channel` of its exchanges, and exists from before any TLS handshake."""

    _transport: asyncio.Transport

    def __init__(self, shared: Shared, accepted: socket.socket) -> None:
        self._shared = shared
        self._socket = accepted
        self._loop = asyncio.get_running_loop()
        self._reader = Reader(shared.limits, shared.budget, shared.token, self._invite)
        self._current: Exchange | None = None
        self._unread: deque[memoryview] = deque()
        self._open = self._lost = self._paused = self._ending = False
        self._can_write = asyncio.Event()
        self._can_write.set()
        self._blocked = False
        now = monotonic()
        # For whatever we await of the client, other than the rest of a request.
        self._deadline = now + shared.limits.read_timeout
        shared.connections.add(self)
        shared.waiting[self] = now

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open = not self._lost

    def connection_lost(self, error: Exception | None) -> None:
        if self._lost:
            return
        self._open, self._lost, self._ending = False, True, True
        self._shared.connections.discard(self)
        self._shared.waiting.pop(self, None)
        self._unread.clear()
        self._reader.close()
        self._can_write.set()
        exchange, self._current = self._current, None
        if exchange and exchange.abandon:
            exchange.abandon()

    def data_received(self, data: bytes) -> None:
        if self._reader.stopped:
            return
        if len(data) <= _SLICE_BYTES and not self._paused:
            self._reader.feed(data)
            self._advance()
            if self._reader.ready:
                self._pause()
            return
        # A loop may read many megabytes in one turn, unless it is told to stop.
        view = memoryview(data)
        self._unread += (view[i : i + _SLICE_BYTES] for i in range(0, len(data), _SLICE_BYTES))
        if not self._paused:
            self._pause()
            self._loop.call_soon(self._catch_up)

    def _pause(self) -> None:
        if self._open and not self._ending:
            self._paused = True
            self._transport.pause_reading()

    def _catch_up(self) -> None:
        """Goes on with what has been read, and reads again once there is nothing left."""
        reader, due = self._reader, monotonic() + _TURN_SECONDS
        if reader.stopped:
            self._unread.clear()
        while self._unread and not (reader.ready or reader.stopped):
            reader.feed(self._unread.popleft())
            if monotonic() > due:
                break
        self._advance()
        if reader.ready:
            return  # `finish` or `resume_writing` comes back to this.
        if self._unread:
            self._loop.call_soon(self._catch_up)
        elif self._paused and self._open and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()

    def _advance(self) -> None:
        if self._current or self._ending or self._blocked:
            return
        waiting = self._shared.waiting
        if self._reader.ready:
            waiting.pop(self, None)
            self._current = self._reader.ready.popleft()
            self._shared.answer(self, self._current)
        elif self._reader.partial and self._reader.partial.body:
            waiting.pop(self, None)
            waiting[self] = monotonic()

    def _invite(self) -> None:
        if not (self._current or self._reader.ready):
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def write_head(self, status: int, headers: bytes, body: bytes = b"") -> None:
        exchange, shared = self._current, self._shared
        if exchange:
            if not (exchange.keep_alive and shared.keeps_alive):
                exchange.keep_alive = False
                headers += b"connection: close\r\n"
            line = STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
            self.write(b"".join((line, shared.date, headers, b"\r\n", body)))

    def write(self, data: bytes) -> None:
        if self._open and not self._transport.is_closing():
            self._transport.write(data)

    async def writable(self) -> None:
        await self._can_write.wait()

    def pause_writing(self) -> None:
        self._blocked = True
        self._can_write.clear()
        self._deadline = monotonic() + self._shared.limits.read_timeout

    def resume_writing(self) -> None:
        self._blocked = False
        self._can_write.set()
        if not (self._current or self._ending):
            self._wait_for_a_request()

    def finish(self) -> None:
        exchange, self._current = self._current, None
        if exchange is None:
            return
        if exchange.keep_alive:
            if not self._blocked:
                self._wait_for_a_request()
            return
        self._ending = self._reader.stopped = True
        self._deadline = monotonic() + self._shared.limits.read_timeout
        if exchange.error is None:
            self._transport.close()
            return
        # Closing on a client that is still sending would reset the connection, and lose the answer.
        self._shared.waiting[self] = monotonic()
        if self._transport.can_write_eof() and not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._transport.write_eof()
        self._loop.call_soon(self._catch_up)

    def _wait_for_a_request(self) -> None:
        now = self._shared.waiting[self] = monotonic()
        self._deadline = now + KEEP_ALIVE_SECONDS
        if self._reader.partial:  # The client is not to blame for the time that we did not read.
            self._reader.deadline = now + self._shared.limits.read_timeout
        if self._paused or self._reader.ready:
            self._loop.call_soon(self._catch_up)

    def drop(self) -> None:
        if self._open:
            self._transport.abort()
        elif not self._lost:
            with contextlib.suppress(OSError):  # The handshake fails, and closes the socket.
                self._socket.shutdown(socket.SHUT_RDWR)
        self.connection_lost(None)

    def addresses(self) -> dict[str, object]:
        info = self._transport.get_extra_info
        return {
            "scheme": "https" if info("sslcontext") else "http",
            "client": (info("peername") or ())[:2] or None,
            "server": (info("sockname") or ())[:2] or None,
        }

    def check_time(self, now: float) -> None:
        if self._reader.partial and not (self._blocked or self._ending):
            if now > self._reader.deadline and not self._current:
                self.refuse_upload()
        elif now > self._deadline and (self._blocked or not self._current):
            self.drop()

    def upload_lag(self, now: float) -> float:
        """How many seconds an upload that holds some of the budget has fallen behind, or 0."""
        exchange = self._reader.partial
        if not (exchange and exchange.claim.charged) or self._paused:
            return 0
        return now + self._shared.limits.read_timeout - self._reader.deadline

    def refuse_upload(self) -> None:
        self._reader.refuse(too_slow(self._shared.limits.read_timeout))
        self._loop.call_soon(self._catch_up)

    def close_if_idle(self) -> None:
        reader = self._reader
        if self._current or (not self._ending and (reader.partial or reader.ready or self._unread)):
            return
        if self._open:
            self._ending = reader.stopped = True
            self._transport.close()
        else:
            self.drop()
