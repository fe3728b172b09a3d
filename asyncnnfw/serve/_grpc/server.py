"""Runs the gRPC server, and takes each call through its limits to its response."""

import asyncio
import functools
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

import anyio
import grpc
from google.protobuf.json_format import ParseDict

from asyncnnfw import ClosedError
from asyncnnfw._models import encoding
from asyncnnfw.serve._codec.pacing import paced
from asyncnnfw.serve._errors import BusyError, Refusal, TooLargeError, UnauthenticatedError
from asyncnnfw.serve._grpc.exchange import Exchange
from asyncnnfw.serve._grpc.health import HEALTH_SERVICE, Health
from asyncnnfw.serve._grpc.inference import decode, join
from asyncnnfw.serve._grpc.messages import HEALTH, MESSAGES, SERVICE
from asyncnnfw.serve._grpc.queries import HEALTH_CHECKS, Query, queries
from asyncnnfw.serve._grpc.relay import Relay
from asyncnnfw.serve._grpc.uploads import Upload
from asyncnnfw.serve._limits import MAX_NAME, SMALL_BYTES, Limits, token_matches
from asyncnnfw.serve._observing import TIMING
from asyncnnfw.serve._peers import Peer
from asyncnnfw.serve._repository import Repository

_MAX_CALLS = 1024  # One connection may have this many calls open.
MAX_IN_FLIGHT = 256  # A stream is not read while it has this many requests unanswered.

_INFER_RESPONSE = 2  # This is a field's number in ModelStreamInferResponse.
_MAX_OPTION = 2**31 - 1
_KEEPALIVE_SECONDS = 120  # A ping finds a client that has vanished with calls open.
_STOPPING = "the server is stopping"
_STREAM = "ModelStreamInfer"
_NEED_NO_TOKEN = HEALTH_CHECKS | {"Check"}

_Answer = Callable[[Exchange, bytes], Awaitable[bytes]]


class _Pending(NamedTuple):
    exchange: Exchange
    response: asyncio.Future[list[encoding.Part]]


@dataclass(eq=False)
class _Stream:
    peer: Peer
    upload: Upload
    reader: asyncio.Task[None] = field(init=False)
    unanswered: int = 0
    active: float = field(default_factory=monotonic)
    """This is when the stream was opened or last answered."""
    why_ended: str = ""

    def end(self, why: str) -> None:
        """Stops reading the stream. The requests that have been read are still answered."""
        self.why_ended = why
        self.reader.cancel()


class GrpcServer:
    def __init__(
        self,
        repository: Repository,
        listener: socket.socket,
        limits: Limits,
        *,
        tls: ssl.SSLContext | None,
        token: bytes | None,
        drain_seconds: float,
        max_streams: int,
    ) -> None:
        if tls:
            tls.set_alpn_protocols(["h2"])
        self._relay = Relay(listener, tls, limits)
        self._new_exchange = functools.partial(Exchange, repository, limits, self._relay.budget)
        self._limits, self._token, self._drain_seconds = limits, token, drain_seconds
        self._stopping = asyncio.Event()
        self._drain = anyio.CancelScope()
        self._streams: set[_Stream] = set()
        self._max_streams = max_streams
        self._health = Health(repository)
        # Each method is declared to take a stream, which looks the same to clients. A handler then
        # runs before its message is read, so it can check the token and set a time limit first.
        methods = {
            name: self._unary(name, _query_handler(name, query))
            for name, query in queries(repository).items()
        }
        methods["ModelInfer"] = self._unary("ModelInfer", _infer)
        methods[_STREAM] = grpc.stream_stream_rpc_method_handler(self._stream)
        health = {
            "Check": self._unary("Check", self._check_health),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        handlers = [
            grpc.method_handlers_generic_handler(SERVICE, methods),
            grpc.method_handlers_generic_handler(HEALTH_SERVICE, health),
        ]
        self._server = grpc.aio.server(handlers=handlers, options=_options(limits))
        self._server.add_insecure_port(f"unix-abstract:{self._relay.inner_address}")

    async def serve(self) -> None:
        relay, clock = self._relay, asyncio.create_task(self._relay.watch_uploads())
        try:
            with anyio.CancelScope(shield=True):
                await self._server.start()
            async with anyio.create_task_group() as accepting:
                accepting.start_soon(relay.accept)
                accepting.start_soon(self._health.poll)
                await self._stopping.wait()
                accepting.cancel_scope.cancel()
            for stream in self._streams:  # An idle stream would otherwise stay open.
                stream.end(_STOPPING)
            self._drain.deadline = anyio.current_time() + self._drain_seconds
            with self._drain:
                await self._server.stop(self._drain_seconds)
                await asyncio.gather(*relay.tasks, return_exceptions=True)
        finally:
            for task in clock, *relay.tasks:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await self._server.stop(None)

    def stop(self) -> None:
        """Lets the requests that have been read finish. A second call does not wait for them."""
        if self._stopping.is_set():
            self._drain.cancel()
        self._stopping.set()
        self._health.stop()

    def _check_token(self, context: Any) -> None:
        if self._token is not None:
            given = dict(context.invocation_metadata()).get("authorization", "")
            if not token_matches(given.encode(), self._token):
                raise UnauthenticatedError("this needs the metadata `authorization: Bearer TOKEN`")

    def _unary(self, method: str, answer: _Answer) -> Any:
        return grpc.stream_unary_rpc_method_handler(functools.partial(self._call, method, answer))

    async def _call(self, method: str, answer: _Answer, _: object, context: Any) -> bytes:
        exchange = self._new_exchange(method, context)
        try:
            exchange.peer, upload = self._relay.call_of(context)
            if method not in _NEED_NO_TOKEN:
                self._check_token(context)
            response = await answer(exchange, await self._only_message(context, upload))
            exchange.code = grpc.StatusCode.OK
            if len(response) > SMALL_BYTES:  # grpcio keeps it for as long as the client takes.
                claim = exchange.give_up_claim()
                context.add_done_callback(lambda _: claim.release())
            return response
        except Exception as error:
            # grpcio's `abort` raises, and the cycle that this makes would keep the request alive.
            context.set_details(exchange.fail(error))
            context.set_code(exchange.code)
            return b""
        finally:
            if exchange.code and exchange.observation.wants_timing:
                context.set_trailing_metadata([(TIMING, exchange.observation.server_timing())])
            exchange.finish()

    async def _check_health(self, exchange: Exchange, data: bytes) -> bytes:
        return _health_response(self._health.check(_service_in(data)))

    async def _watch(self, _: object, context: Any) -> None:
        exchange = self._new_exchange("Watch", context)
        with ExitStack() as watching:
            try:
                exchange.peer, upload = self._relay.call_of(context)
                watching.enter_context(self._health.room_to_watch(exchange.peer))
                service = _service_in(await self._only_message(context, upload))
                exchange.code = grpc.StatusCode.OK
            except Exception as error:
                context.set_details(exchange.fail(error))
                context.set_code(exchange.code)
                return
            finally:
                exchange.finish()  # Otherwise a watch of a day would count as a slow response.
            async for status in self._health.watch(service):
                await context.write(_health_response(status))
        context.set_details(_STOPPING)
        context.set_code(grpc.StatusCode.UNAVAILABLE)

    async def _only_message(self, context: Any, upload: Upload) -> bytes:
        async with upload.handled(is_stream=False):
            data = await upload.read(context)
        if not isinstance(data, bytes):
            limit = self._limits.max_body_bytes
            raise TooLargeError(f"no message came, or it was over {limit} bytes")
        return data

    async def _stream(self, _: object, context: Any) -> None:
        peer = Peer()
        try:
            peer, upload = self._relay.call_of(context)
            self._check_token(context)
            self._make_room_for_stream()
            async with upload.handled(is_stream=True):
                await self._answer_stream(context, peer, upload)
        except Refusal as error:
            self._refuse(context, peer, error)

    async def _answer_stream(self, context: Any, peer: Peer, upload: Upload) -> None:
        """Runs a stream's requests together and answers in order. A failure does not end it."""
        pending: asyncio.Queue[_Pending | None] = asyncio.Queue()
        room = asyncio.Semaphore(MAX_IN_FLIGHT)
        stream = _Stream(peer, upload)
        stream.reader = asyncio.create_task(
            self._read_stream(context, stream, pending.put_nowait, room)
        )
        stream.reader.add_done_callback(lambda _: pending.put_nowait(None))
        self._streams.add(stream)
        try:
            while item := await pending.get():
                await _write(context, item)
                room.release()
                stream.unanswered -= 1
                stream.active = monotonic()
                del item
            if stream.reader.cancelled():
                self._refuse(context, peer, ClosedError(stream.why_ended))
        finally:
            self._streams.discard(stream)
            stream.reader.cancel()
            while not pending.empty():
                if item := pending.get_nowait():
                    _abandon(item)

    def _make_room_for_stream(self) -> None:
        if self._stopping.is_set():
            raise BusyError(_STOPPING)
        if len(self._streams) < self._max_streams:
            return
        full = f"the server has its limit of {self._max_streams} open streams"
        idle = (stream for stream in self._streams if not stream.unanswered)
        oldest = min(idle, key=lambda stream: stream.active, default=None)
        if oldest is None or monotonic() - oldest.active < self._limits.read_timeout:
            raise BusyError(full)
        self._streams.remove(oldest)
        oldest.end(f"this stream was idle, and gave way to another because {full}")

    async def _read_stream(
        self,
        context: Any,
        stream: _Stream,
        put: Callable[[_Pending], None],
        room: asyncio.Semaphore,
    ) -> None:
        while await room.acquire() and isinstance(data := await stream.upload.read(context), bytes):
            stream.unanswered += 1
            exchange = self._new_exchange(_STREAM, context)
            exchange.peer = stream.peer
            exchange.head.parameters["triton_final_response"].bool_param = True
            try:
                await exchange.read(data)
            except asyncio.CancelledError:
                exchange.finish()
                raise
            except Exception as error:
                put(_Pending(exchange, failed := asyncio.get_running_loop().create_future()))
                failed.set_exception(error)
            else:
                # Tasks start in the order of their making, and so do the steps of a sequence.
                put(_Pending(exchange, asyncio.create_task(exchange.infer())))
            del data, exchange

    def _refuse(self, context: Any, peer: Peer, error: Exception) -> None:
        exchange = self._new_exchange(_STREAM, context)
        exchange.peer = peer
        context.set_details(exchange.fail(error))
        context.set_code(exchange.code)
        exchange.finish()


async def _infer(exchange: Exchange, data: bytes) -> bytes:
    await exchange.read(data)
    del data
    return await paced(join(await exchange.infer()))


def _service_in(data: bytes) -> str:
    if len(data) > MAX_NAME:
        raise TooLargeError(f"a health check may have {MAX_NAME} bytes")
    return str(decode(HEALTH.HealthCheckRequest, data).service)


def _health_response(status: int) -> bytes:
    return bytes(HEALTH.HealthCheckResponse(status=status).SerializeToString())


def _query_handler(name: str, query: Query) -> _Answer:
    request, response = (getattr(MESSAGES, name + kind) for kind in ("Request", "Response"))

    async def answer(exchange: Exchange, data: bytes) -> bytes:
        if len(data) > SMALL_BYTES:
            raise TooLargeError(f"a request of {name} may have {SMALL_BYTES} bytes")
        return bytes(ParseDict(query(decode(request, data)), response()).SerializeToString())

    return answer


async def _write(context: Any, item: _Pending) -> None:
    exchange = item.exchange
    try:
        try:
            data = await paced(join(encoding.field(_INFER_RESPONSE, await item.response)))
            exchange.code = grpc.StatusCode.OK
        except Exception as error:
            del exchange.head.outputs[:]
            fields = {"error_message": exchange.fail(error), "infer_response": exchange.head}
            data = MESSAGES.ModelStreamInferResponse(**fields).SerializeToString()
        await context.write(data)
    finally:
        exchange.finish()


def _abandon(item: _Pending) -> None:
    if not item.response.cancel() and not item.response.cancelled():
        item.response.exception()  # Otherwise asyncio would log that it was never retrieved.
    item.exchange.finish()


def _options(limits: Limits) -> list[tuple[str, int]]:
    options = {
        "max_receive_message_length": limits.max_body_bytes,
        "max_metadata_size": limits.max_header_bytes,
        "absolute_max_metadata_size": limits.max_header_bytes,
        "max_allowed_incoming_connections": limits.max_connections,
        "max_concurrent_streams": _MAX_CALLS,
        "server_handshake_timeout_ms": max(1, round(limits.read_timeout * 1000)),
        "keepalive_time_ms": _KEEPALIVE_SECONDS * 1000,
        "max_connection_idle_ms": max(1000, round(limits.read_timeout * 1000)),
    }
    return [(f"grpc.{key}", min(value, _MAX_OPTION)) for key, value in options.items()]
