"""Owns the gRPC port, passes each connection on to grpcio, and meters uploads on the way."""

import asyncio
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

from asyncnnfw import Error
from asyncnnfw._engines.model import release_free_memory
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw.serve._errors import DisconnectedError
from asyncnnfw.serve._grpc.uploads import TAG, Upload, Uploads
from asyncnnfw.serve._limits import UPLOAD_LAG_SECONDS, Budget, Limits
from asyncnnfw.serve._peers import Peer

DESCRIPTORS = 3  # A connection uses the client's socket, and both ends of one to grpcio.

_TICK_SECONDS = 0.25
_TRIMMED_BYTES = 32 * 2**20
# grpcio keeps a refused message until the client has been told, and a client may not listen.
_GRACE_SECONDS = 2


class Relay:
    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None, limits: Limits) -> None:
        self.inner_address = f"asyncnnfw-{secrets.token_hex(8)}"
        """grpcio must listen on the abstract Unix socket of this name."""
        self.budget = Budget(limits.max_held_bytes, self._end_a_stalled_upload)
        self.tasks: set[asyncio.Task[None]] = set()
        """Each connection has a task, which ends once grpcio has closed and all is sent."""
        self._listener, self._tls, self._limits = listener, tls, limits
        self._connections: dict[str, tuple[Uploads, asyncio.Task[Any]]] = {}

    def call_of(self, context: Any) -> tuple[Peer, Upload]:
        key, _, stream = dict(context.invocation_metadata()).get(TAG, "").partition(" ")
        if key not in self._connections:
            raise DisconnectedError("the call's connection has closed")
        uploads = self._connections[key][0]
        context.add_done_callback(lambda _: uploads.forget(int(stream)))
        return uploads.peer, uploads.of_stream(int(stream))

    async def accept(self) -> None:
        """Runs until it is cancelled, and then closes the port."""
        with self._listener as listener, ExitStack() as at_end:
            at_end.callback(self._end_handshakes)
            listener.setblocking(False)
            listener.listen(socket.SOMAXCONN)
            while True:
                try:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # There may be no descriptor for now.
                    await asyncio.sleep(_TICK_SECONDS)
                    continue
                if len(self.tasks) >= self._limits.max_connections:
                    accepted.close()
                    continue
                self.tasks.add(task := asyncio.create_task(self._relay(accepted)))
                task.add_done_callback(self.tasks.discard)

    def _end_handshakes(self) -> None:
        for task in self.tasks - {task for _, task in self._connections.values()}:
            task.cancel()

    async def watch_uploads(self) -> None:
        most_held = 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            # Unfinished messages are made of small pieces, which malloc would keep for good.
            most_held = max(most_held, held := self.budget.limit - self.budget.free)
            if most_held - held > _TRIMMED_BYTES:
                most_held = held
                await asyncio.sleep(_TICK_SECONDS)  # grpcio lets go once it has told the clients.
                with suppress(Error):  # There may be no thread to spare.
                    await in_thread(release_free_memory)
            now = monotonic()
            for uploads, task in self._connections.values():
                for stream, upload in list(uploads.by_stream.items()):
                    upload.check_time(now)
                    if now > upload.refused_at + _GRACE_SECONDS:
                        task.cancel() if upload.handler else uploads.forget(stream)

    def _end_a_stalled_upload(self) -> bool:
        now = monotonic()
        everyone = (
            each for own, _ in self._connections.values() for each in own.by_stream.values()
        )
        holders = (upload for upload in everyone if upload.claim.charged)
        slowest = max(holders, key=lambda upload: upload.lag(now), default=None)
        if slowest is None or slowest.lag(now) < UPLOAD_LAG_SECONDS:
            return False
        slowest.refuse()
        return True

    async def _relay(self, accepted: socket.socket) -> None:
        loop, timeout = asyncio.get_running_loop(), self._limits.read_timeout
        uploads, task = Uploads(self.budget, timeout), asyncio.current_task()
        client, grpcio = _Side(uploads.pass_on, timeout), _Side(bytes, timeout)
        client.other, grpcio.other = grpcio, client
        with suppress(OSError), ExitStack() as clean_up:
            clean_up.callback(self._forget, uploads)
            transport, _ = await loop.connect_accepted_socket(
                lambda: client,
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=timeout if self._tls else None,
            )
            clean_up.callback(transport.abort)
            uploads.peer = Peer(*map(transport.get_extra_info, ("peername", "sockname")))
            assert task
            self._connections[uploads.key] = uploads, task
            # uvloop cannot connect to an abstract name. For a Unix socket, nothing waits here.
            inner = clean_up.enter_context(socket.socket(socket.AF_UNIX))
            inner.setblocking(False)
            inner.connect(f"\0{self.inner_address}")
            inner = socket.socket(fileno=inner.detach())
            transport, _ = await loop.create_connection(lambda: grpcio, sock=inner)
            clean_up.callback(transport.abort)
            await client.lost.wait()

    def _forget(self, uploads: Uploads) -> None:
        self._connections.pop(uploads.key, None)
        for stream in list(uploads.by_stream):
            uploads.forget(stream)


class _Side(asyncio.Protocol):
    """Relays one side of a connection, and drops it if it accepts no data for `timeout` seconds."""

    other: "_Side"

    def __init__(self, convert: Callable[[bytes], bytes], timeout: float) -> None:
        self.lost = asyncio.Event()
        self._convert, self._timeout = convert, timeout
        self._transport: Any = None
        self._early = b""  # This holds data that arrived before the side was connected.
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(self._early)
        self._early = b""

    def data_received(self, data: bytes) -> None:
        other, data = self.other, self._convert(data)
        if other._transport is None:
            other._early += data
        elif not other._transport.is_closing():
            other._transport.write(data)

    def pause_writing(self) -> None:
        self._set_timer(True)
        if not self.other._transport.is_closing():
            self.other._transport.pause_reading()

    def resume_writing(self) -> None:
        self._set_timer(self._transport.is_closing())
        if not self.other._transport.is_closing():
            self.other._transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set()
        self._set_timer(False)
        if self.other._transport and not self.other.lost.is_set():
            self.other._set_timer(True)
            self.other._transport.close()

    def _set_timer(self, runs: bool) -> None:
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._timeout, self._transport.abort) if runs else None
