"""Follows the messages that a client is sending, which grpcio shows only once they are whole."""

import asyncio
import math
import secrets
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any

from asyncnnfw.serve import _limits
from asyncnnfw.serve._errors import Refusal
from asyncnnfw.serve._limits import SMALL_BYTES, UPLOAD_LAG_SECONDS, Budget, Claim
from asyncnnfw.serve._peers import Peer

TAG = "asyncnnfw-call"
"""Each call gets metadata under this key, which tells its handler which upload is its own."""

# These values come from HTTP/2's RFC 9113.
_PREFACE_BYTES = 24
_FRAME = struct.Struct("!BHBBI")  # It has a length in two parts, a type, flags and a stream.
_DATA, _HEADERS, _RST_STREAM, _CONTINUATION = 0, 1, 3, 9
_END_STREAM, _END_HEADERS, _PADDED = 1, 4, 8
_PREFIX_BYTES = 5  # Each gRPC message begins with a flag and its length.


class Upload:
    """Tracks a call's unfinished message, which is charged to the budget and must not stall."""

    def __init__(self, budget: Budget, timeout: float) -> None:
        self.claim, self._timeout = Claim(budget), timeout
        self.deadline = monotonic() + timeout
        """The deadline is infinite while no message is due."""
        self.refused_at = math.inf
        self.handler: asyncio.Timeout | None = None
        self._refusal: Refusal | None = None
        self._is_wanted = False
        self._prefix, self._left, self._uncharged = b"", 0, 0
        self._began = monotonic()

    @asynccontextmanager
    async def handled(self, is_stream: bool) -> AsyncIterator[None]:
        """Wraps the call's handler. A refusal interrupts the block, and is raised from it."""
        if is_stream and not self._prefix:
            self.deadline = math.inf
        try:
            async with asyncio.timeout(0 if self._refusal else None) as self.handler:
                self._charge(0)
                yield
        except TimeoutError as error:
            raise self._refusal or error from None
        finally:
            self.claim.release()
            self._is_wanted = False

    async def read(self, context: Any) -> object:
        # The client is not to blame for the time in which we did not read.
        self._is_wanted, self.deadline = True, max(self.deadline, monotonic() + self._timeout)
        try:
            return await context.read()
        finally:
            self._is_wanted = False

    def feed(self, data: memoryview) -> None:
        while data and not self._refusal:
            if not self._prefix:
                self.deadline = monotonic() + self._timeout
            if missing := _PREFIX_BYTES - len(self._prefix):
                self._prefix, data = self._prefix + data[:missing], data[missing:]
                if len(self._prefix) < _PREFIX_BYTES:
                    return
                self._left = int.from_bytes(self._prefix[1:])
            size = min(self._left, len(data))
            self._left, data = self._left - size, data[size:]
            if self._left:
                self.deadline = _limits.next_deadline(self.deadline, size, self._timeout)
                self._charge(size)
            else:
                self._prefix, self._uncharged, self.deadline = b"", 0, math.inf
                self.claim.release()

    def check_time(self, now: float) -> None:
        # grpcio may have turned the call down, as for an unknown method, and then keeps none of it.
        if self.lag(now) > self._timeout or (
            not self.handler and now > self._began + self._timeout
        ):
            self.refuse()
        elif self.lag(now) > UPLOAD_LAG_SECONDS and not self.claim.charged:
            self._charge(
                SMALL_BYTES + 1
            )  # Charge a small one too, as a connection can have a thousand.

    def lag(self, now: float) -> float:
        """Returns the seconds by which the upload has fallen behind."""
        return now + self._timeout - self.deadline if self._is_wanted else 0

    def refuse(self, refusal: Refusal | None = None) -> None:
        if not self._refusal:
            self._refusal, self.refused_at = refusal or _limits.too_slow(self._timeout), monotonic()
            if self.handler:
                with suppress(RuntimeError):  # Its block has ended.
                    self.handler.reschedule(0)
        self.deadline = math.inf
        self.claim.release()

    def _charge(self, size: int) -> None:
        self._uncharged += size
        if not self.handler:
            return
        size, self._uncharged = self._uncharged, 0
        try:
            self.claim.charge(size)
        except Refusal as refusal:
            self.refuse(refusal.with_traceback(None))


class Uploads:
    """Tracks one connection's uploads. It reads only frame headers and the lengths of messages."""

    def __init__(self, budget: Budget, timeout: float) -> None:
        self.peer, self.key = Peer(), secrets.token_hex(8)
        self.by_stream: dict[int, Upload] = {}
        """This holds only the calls whose clients may send more."""
        self._budget, self._timeout = budget, timeout
        self._last_stream = 0
        self._head, self._left = b"", _PREFACE_BYTES
        self._kind, self._flags, self._stream = -1, 0, 0
        self._padding: int | None = 0
        self._tag = b""  # This frame is inserted after the current one.

    def of_stream(self, stream: int) -> Upload:
        return self.by_stream.get(stream) or Upload(self._budget, math.inf)

    def forget(self, stream: int) -> None:
        if upload := self.by_stream.pop(stream, None):
            upload.deadline = math.inf
            upload.claim.release()

    def pass_on(self, received: bytes) -> bytes:
        """Takes the client's next bytes, and returns them with a tag on each new call."""
        data, parts = memoryview(received), list[bytes | memoryview]()
        while data:
            if not self._left:
                missing = _FRAME.size - len(self._head)
                self._head, data = self._head + data[:missing], data[missing:]
                if len(self._head) < _FRAME.size:
                    break
                parts.append(self._begin_frame())
            piece, data = data[: self._left], data[self._left :]
            self._left -= len(piece)
            parts.append(piece)
            if self._kind == _DATA and piece and (upload := self.by_stream.get(self._stream)):
                upload.feed(self._unpadded(piece))
            if not self._left:
                parts.append(self._tag)
                if self._kind == _RST_STREAM or (self._kind == _DATA and self._flags & _END_STREAM):
                    self.forget(self._stream)
        return b"".join(parts)

    def _begin_frame(self) -> bytes:
        high, low, kind, flags, stream = _FRAME.unpack(self._head)
        self._head, self._left, self._tag = b"", high << 16 | low, b""
        self._kind, self._flags, self._stream = kind, flags, stream & 0x7FFFFFFF
        self._padding = None if flags & _PADDED else 0
        ends_headers = kind in (_HEADERS, _CONTINUATION) and flags & _END_HEADERS
        if ends_headers and self._stream > self._last_stream:
            self._last_stream, flags = self._stream, flags & ~_END_HEADERS
            self.by_stream[self._stream] = Upload(self._budget, self._timeout)
            # A literal that is not indexed leaves HPACK's table as the client believes it to be.
            name, value = TAG.encode(), f"{self.key} {self._stream}".encode()
            field = b"\0%c%b%c%b" % (len(name), name, len(value), value)
            self._tag = _FRAME.pack(0, len(field), _CONTINUATION, _END_HEADERS, stream) + field
        return _FRAME.pack(high, low, kind, flags, stream)

    def _unpadded(self, piece: memoryview) -> memoryview:
        if self._padding is None:
            self._padding, piece = piece[0], piece[1:]
        return piece[: max(0, len(piece) + self._left - self._padding)]
