"""The gRPC port. It passes each connection on to grpcio, and meters the uploads on the way."""

import asyncio
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

from asyncnnfw.serve._grpc.uploads import TAG, Upload, Uploads
from asyncnnfw.serve._limits import UPLOAD_LAG_SECONDS, Budget, Limits, Refusal
from asyncnnfw.serve._peers import Peer

DESCRIPTORS = 3  # Of a connection: the client's, and both ends of the one to grpcio.

_CHUNK_BYTES = 2**18
_TICK_SECONDS = 0.25
# grpcio keeps a refused message until the client has been told, and a client may not listen.
_GRACE_SECONDS = 2


class Relay:
    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None, limits: Limits) -> None:
        self.inner_address = f"asyncnnfw-{secrets.token_hex(8)}"
        """The name of the abstract Unix socket on which grpcio must listen."""
        self.budget = Budget(limits.max_held_bytes, self._end_a_stalled_upload)
        self.tasks: set[asyncio.Task[None]] = set()
        """One for each connection. It ends once grpcio has closed its side, and all is sent."""
        self._listener, self._tls, self._limits = listener, tls, limits
        self._connections: dict[str, tuple[Uploads, asyncio.Task[Any]]] = {}

    def call_of(self, context: Any) -> tuple[Peer, Upload]:
        key, _, stream = dict(context.invocation_metadata()).get(TAG, "").partition(" ")
        if key not in self._connections:
            raise Refusal(503, "the call's connection has closed")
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

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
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
        with suppress(OSError), ExitStack() as clean_up:
            from_client = asyncio.StreamReader(_CHUNK_BYTES)
            transport, protocol = await loop.connect_accepted_socket(
                lambda: asyncio.StreamReaderProtocol(from_client),
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=timeout if self._tls else None,
            )
            clean_up.callback(transport.abort)
            peer = Peer(*(transport.get_extra_info(end) for end in ("peername", "sockname")))
            to_client = asyncio.StreamWriter(transport, protocol, from_client, loop)
            # uvloop cannot connect to an abstract name. For a Unix socket, nothing waits here.
            inner = clean_up.enter_context(socket.socket(socket.AF_UNIX))
            inner.setblocking(False)
            inner.connect(f"\0{self.inner_address}")
            from_grpcio, to_grpcio = await asyncio.open_connection(
                sock=socket.socket(fileno=inner.detach()), limit=_CHUNK_BYTES
            )
            clean_up.callback(to_grpcio.transport.abort)

            uploads, task = Uploads(peer, self.budget, timeout), asyncio.current_task()
            assert task
            self._connections[uploads.key] = uploads, task
            clean_up.callback(self._forget, uploads)
            inward = asyncio.create_task(_pump(from_client, to_grpcio, timeout, uploads.pass_on))
            clean_up.callback(inward.cancel)
            await _pump(from_grpcio, to_client, timeout, bytes)

    def _forget(self, uploads: Uploads) -> None:
        del self._connections[uploads.key]
        for stream in list(uploads.by_stream):
            uploads.forget(stream)


async def _pump(
    source: asyncio.StreamReader,
    sink: asyncio.StreamWriter,
    timeout: float,
    convert: Callable[[bytes], bytes],
) -> None:
    """Copies until either side has closed or the sink has stopped reading. Then closes the sink."""
    with suppress(OSError):
        while (data := await source.read(_CHUNK_BYTES)) and not sink.is_closing():
            sink.write(convert(data))
            if sink.transport.get_write_buffer_size():
                await asyncio.wait_for(sink.drain(), timeout)
        sink.close()
        await asyncio.wait_for(sink.wait_closed(), timeout)
    sink.transport.abort()
