"""Answers a connection's requests in turn, with flow control and time limits."""

cimport cython

from asyncnnfw.serve._http.reader cimport Exchange, Reader

import asyncio
import contextlib
import socket
from collections import deque
from http import HTTPStatus
from time import monotonic

from asyncnnfw.serve._limits import too_slow

# Longer than the 60 s of common load balancers, which must be the ones to close.
cdef double KEEP_ALIVE_SECONDS = 75
# The parser is fed this much at most at once, so it reads ahead less than a small request.
cdef Py_ssize_t SLICE_BYTES = 1 << 15
cdef double TURN_SECONDS = 0.002
cdef dict STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}


@cython.final
cdef class ServerState:
    """Holds the state that all of a server's connections share."""

    def __init__(self, limits, budget, token, answer):
        self.limits, self.budget, self.token, self.answer = limits, budget, token, answer
        self.connections = set()
        self.waiting = {}  # It says since when each has waited for its client, oldest first.
        self.keeps_alive = True
        self.date = b""  # This is the whole Date header, with its line ending.


@cython.final
cdef class Connection:
    """Implements asyncio's Protocol. It is created before any TLS handshake begins."""

    def __init__(self, ServerState shared, accepted):
        self.shared = shared
        self.socket = accepted
        self.loop = asyncio.get_running_loop()
        self.reader = Reader(shared.limits, shared.budget, shared.token, self.send_continue)
        self.unread = deque()
        self.can_write = asyncio.Event()
        self.can_write.set()
        now = shared.waiting[self] = monotonic()
        self.deadline = now + self.reader.read_timeout
        shared.connections.add(self)

    def connection_made(self, transport):
        self.transport = transport
        self.client = (transport.get_extra_info("peername") or ())[:2] or None
        self.is_open = not self.lost

    def eof_received(self):
        """A client that will send no more is taken to have left."""

    def connection_lost(self, error):
        if self.lost:
            return
        self.is_open, self.lost, self.ending = False, True, True
        self.shared.connections.discard(self)
        self.shared.waiting.pop(self, None)
        self.unread.clear()
        self.reader.close()
        self.can_write.set()
        exchange, self.current = self.current, None
        if exchange is not None and exchange.on_disconnect is not None:
            exchange.on_disconnect()

    def data_received(self, data):
        if self.reader.stopped:
            return
        if len(data) <= SLICE_BYTES and not self.paused:
            self.reader.feed(data)
            self.advance()
            if self.reader.ready:
                self.pause()
            return
        # A loop may read many megabytes in one turn, unless it is told to stop.
        view = memoryview(data)
        self.unread += [view[i:i + SLICE_BYTES] for i in range(0, len(data), SLICE_BYTES)]
        if not self.paused:
            self.pause()
            self.loop.call_soon(self.catch_up)

    cdef pause(self):
        if self.is_open and not self.ending:
            self.paused = True
            self.transport.pause_reading()

    def catch_up(self):
        """Goes on with what has been read, and reads again once there is nothing left."""
        cdef Reader reader = self.reader
        cdef double due = monotonic() + TURN_SECONDS
        if reader.stopped:
            self.unread.clear()
        while self.unread and not (reader.ready or reader.stopped) and monotonic() < due:
            reader.feed(self.unread.popleft())
        self.advance()
        if reader.ready:
            return  # `wait_for_a_request` comes back to this.
        if self.unread:
            self.loop.call_soon(self.catch_up)
        elif self.paused and self.is_open and not self.transport.is_closing():
            self.paused = False
            self.transport.resume_reading()

    cdef advance(self):
        if self.current is not None or self.ending or self.blocked:
            return
        cdef dict waiting = self.shared.waiting
        if self.reader.ready:
            waiting.pop(self, None)
            self.current = self.reader.ready.pop(0)
            self.shared.answer(self, self.current)
        elif self.reader.partial is not None and self.reader.partial.body:
            waiting.pop(self, None)
            waiting[self] = monotonic()

    def send_continue(self):
        if self.current is None and not self.reader.ready:
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    cpdef write_head(self, int status, bytes headers, list body):
        """Writes a response's head and the start of its body. Each header must end in CRLF."""
        if self.current is None:
            return
        if not (self.current.keep_alive and self.shared.keeps_alive):
            self.current.keep_alive = False
            headers += b"connection: close\r\n"
        line = STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        self.write(b"".join([line, self.shared.date, headers, b"\r\n", *body]))

    cpdef write(self, data):
        if self.is_open and not self.transport.is_closing():
            self.transport.write(data)

    def writable(self):
        """Returns an awaitable that waits until the client has read enough, or has left."""
        return self.can_write.wait()

    def pause_writing(self):
        self.blocked = True
        self.can_write.clear()
        self.deadline = monotonic() + self.reader.read_timeout

    def resume_writing(self):
        self.blocked = False
        self.can_write.set()
        if self.current is None and not self.ending:
            self.wait_for_a_request()

    cpdef finish(self):
        """Ends the response, and then waits for the next request or closes the connection."""
        cdef Exchange exchange = self.current
        self.current = None
        if exchange is None:
            return
        if exchange.keep_alive:
            if not self.blocked:
                self.wait_for_a_request()
            return
        self.ending = self.reader.stopped = True
        self.deadline = monotonic() + self.reader.read_timeout
        if exchange.error is None:
            self.transport.close()
            return
        # Closing on a client that is still sending would reset the connection, and lose the answer.
        self.shared.waiting[self] = monotonic()
        self.reader.close()
        if self.transport.can_write_eof() and not self.transport.is_closing():
            with contextlib.suppress(OSError):
                self.transport.write_eof()
        self.loop.call_soon(self.catch_up)

    cdef wait_for_a_request(self):
        now = self.shared.waiting[self] = monotonic()
        self.deadline = <double>now + KEEP_ALIVE_SECONDS
        # The client is not to blame for the time in which we did not read its next request.
        self.reader.deadline = <double>now + self.reader.read_timeout
        if self.paused or self.reader.ready:
            self.loop.call_soon(self.catch_up)

    def drop(self):
        """Ends the connection at once."""
        if self.is_open:
            self.transport.abort()
        elif not self.lost:
            with contextlib.suppress(OSError):  # The handshake fails, and closes the socket.
                self.socket.shutdown(socket.SHUT_RDWR)
        self.connection_lost(None)

    def addresses(self):
        """Returns the scheme and both addresses, as an ASGI scope has them."""
        info = self.transport.get_extra_info
        return {
            "scheme": "https" if info("sslcontext") else "http",
            "client": self.client,
            "server": (info("sockname") or ())[:2] or None,
        }

    def check_time(self, double now):
        if self.reader.partial is not None and not (self.blocked or self.ending):
            if now > self.reader.deadline and self.current is None:
                self.refuse_upload()
        elif now > self.deadline and (self.blocked or self.current is None):
            self.drop()

    def upload_lag(self, double now):
        """Returns the seconds by which an upload that holds budget has fallen behind, or 0."""
        if self.reader.partial is None or self.reader.partial.own_claim is None or self.paused:
            return 0
        return now + self.reader.read_timeout - self.reader.deadline

    def refuse_upload(self):
        self.reader.refuse(too_slow(self.reader.read_timeout))
        self.loop.call_soon(self.catch_up)

    def close_if_idle(self):
        cdef bint begun = self.reader.partial is not None or self.reader.ready or self.unread
        if self.current is not None or (begun and not self.ending):
            return
        if self.is_open:
            self.ending = self.reader.stopped = True
            self.transport.close()
        else:
            self.drop()
