"""Runs an ASGI app for one exchange, whose body has been read."""

import asyncio
import re

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncnnfw.serve._codec.pacing import Steps, paced
from asyncnnfw.serve._codec.replies import Reply
from asyncnnfw.serve._http.bodies import BUFFERED, CLAIM, OBSERVATION
from asyncnnfw.serve._http.connections import Connection
from asyncnnfw.serve._http.errors import error_response
from asyncnnfw.serve._http.inference import send_reply
from asyncnnfw.serve._http.observing import ObservedSend
from asyncnnfw.serve._http.reader import Exchange
from asyncnnfw.serve._log import logger
from asyncnnfw.serve._responses import ResponseCounts

_LINE_BREAK = re.compile(b"[\0\r\n]")


class AsgiCall:
    def __init__(self, connection: Connection, exchange: Exchange) -> None:
        self._connection = connection
        self._exchange = exchange
        self._addresses = connection.addresses()
        self._ended = asyncio.Event()
        self._received = self._chunked = False
        self._head: tuple[int, bytes] | None = None  # It is sent with the body's first part.
        exchange.on_disconnect = self._ended.set

    async def run(self, app: ASGIApp) -> None:
        exchange = self._exchange
        scope = self._addresses | {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": exchange.version,
            "method": exchange.method.decode(),
            "root_path": "",
            "path": exchange.target.path,
            "raw_path": exchange.target.raw_path,
            "query_string": exchange.target.query,
            "headers": exchange.headers(),
            CLAIM: exchange.claim(),
            BUFFERED: True,
            OBSERVATION: exchange.observation,
        }
        try:
            await app(scope, self.receive, self.send)
        except Exception:
            logger.exception("A response failed")
        finally:
            exchange.release()
            if not self._ended.is_set():
                self._connection.drop()

    async def receive(self) -> Message:
        if not self._received:
            self._received = True
            body, self._exchange.body = self._exchange.body, b""
            return {"type": "http.request", "body": body, "more_body": False}
        await self._ended.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._ended.is_set():
            return
        if message["type"] == "http.response.start":
            self._start(message["status"], list(message.get("headers", ())))
            return
        body, is_last = bytes(message.get("body", b"")), not message.get("more_body")
        if self._exchange.method == b"HEAD":
            body = b""
        elif self._chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            body += b"0\r\n\r\n" * is_last
        if self._head:
            self._connection.write_head(*self._head, [body])
            self._head = None
        elif body:
            self._connection.write(body)
        if is_last:
            self._ended.set()
            self._connection.finish()
        else:
            await self._connection.writable()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if any(_LINE_BREAK.search(name + value) for name, value in headers):
            raise ValueError("a header of the response holds a line break")
        has_length = any(name == b"content-length" for name, _ in headers)
        # For HTTP/1.0, the end of the connection marks the end of the body.
        if not has_length and self._exchange.version == "1.1":
            self._chunked = True
            headers.append((b"transfer-encoding", b"chunked"))
        self._head = status, b"".join(b"%b: %b\r\n" % (name, value) for name, value in headers)
        if not has_length:  # A stream's first part may be long in coming.
            self._connection.write_head(*self._head, [])
            self._head = None


async def send_large_reply(
    steps: Steps[Reply],
    responses: ResponseCounts,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """Sends a large reply for the fast path. Bind two arguments to make it an ASGI app."""
    send = ObservedSend(send, scope[OBSERVATION])
    with scope[OBSERVATION]:
        try:
            reply = await paced(steps)
        except Exception as error:
            await error_response(error, scope["path"])(scope, receive, send)
        else:
            await send_reply(*reply, send)
        finally:
            send.end(responses)
