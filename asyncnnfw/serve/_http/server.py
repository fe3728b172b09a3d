"""Runs the HTTP server of `asyncnnfw serve`, which accepts, limits and drains connections."""

import asyncio
import contextlib
import errno
import resource
import socket
import ssl
from email.utils import formatdate
from os import PathLike
from time import monotonic

from asyncnnfw import InputError
from asyncnnfw.serve._http.app import build_app
from asyncnnfw.serve._http.connections import Connection, ServerState
from asyncnnfw.serve._http.dispatch import Dispatcher
from asyncnnfw.serve._limits import UPLOAD_LAG_SECONDS, Budget, Limits
from asyncnnfw.serve._repository import Repository

MAX_CONNECTIONS = 4096

_BACKLOG = 4096
_ACCEPTS_IN_A_TURN = 16
# A connection that has waited this long for its client gives way when there is no other room.
_GIVE_WAY_SECONDS = 0.1
_TLS_SHUTDOWN_SECONDS = 5
_OUT_OF_DESCRIPTORS = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM


def tls_context(
    certfile: str | PathLike[str], keyfile: str | PathLike[str] | None
) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certfile, keyfile, password="")  # This stops OpenSSL's prompt.
    except OSError as error:
        raise InputError(
            f"cannot use the certificate {certfile} with the key {keyfile or certfile}: {error}; "
            "give a PEM chain and its unencrypted key"
        ) from None
    return context


def connection_limit(wanted: int = 0) -> int:
    """Raises the process's soft limit on descriptors if need be, and leaves some for models."""
    wanted = wanted or MAX_CONNECTIONS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(2 * wanted + 1024, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(2, min(wanted, (soft - 64) * 3 // 4))


class HttpServer:
    def __init__(
        self,
        repository: Repository,
        listener: socket.socket,
        limits: Limits,
        *,
        tls: ssl.SSLContext | None = None,
        token: bytes | None = None,
        drain_seconds: float = 30,
    ) -> None:
        self._listener = listener
        self._tls = tls
        self._drain_seconds = drain_seconds
        self._tick_seconds = min(1, limits.read_timeout / 4)
        self._max_connections = connection_limit(limits.max_connections)
        # The remaining connections can always be dropped, so a health check finds room.
        max_busy = self._max_connections - min(8, self._max_connections // 2)
        self._dispatcher = Dispatcher(repository, limits, build_app(repository, limits), max_busy)
        budget = Budget(limits.max_held_bytes, self._end_a_stalled_upload)
        self._shared = ServerState(limits, budget, token, self._dispatcher.answer)
        self._stopping = asyncio.Event()
        self._drain_deadline = 0.0

    def stop(self) -> None:
        """Lets the requests that have begun finish. A second call ends them."""
        self._drain_deadline = 0 if self._stopping.is_set() else monotonic() + self._drain_seconds
        self._stopping.set()

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._listener.listen(_BACKLOG)
        self._listen()
        try:
            while not self._stopping.is_set():
                self._tick()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._tick_seconds):
                        await self._stopping.wait()
        except BaseException:
            self._drain_deadline = 0
            raise
        finally:
            self._stopping.set()
            loop.remove_reader(self._listener.fileno())
            self._listener.close()
            await self._drain()

    async def _drain(self) -> None:
        shared, tasks = self._shared, self._dispatcher.tasks
        shared.keeps_alive = False
        try:
            while shared.connections and monotonic() < self._drain_deadline:
                self._tick()
                for connection in list(shared.connections):
                    connection.close_if_idle()
                await asyncio.sleep(0.02)
        finally:
            for connection in list(shared.connections):
                connection.drop()
            for task in tasks:
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _tick(self) -> None:
        """One timer serves all connections, since one for each request would slow it down."""
        self._shared.date = f"date: {formatdate(usegmt=True)}\r\n".encode()
        now = monotonic()
        for connection in list(self._shared.connections):
            connection.check_time(now)

    def _listen(self) -> None:
        if not self._stopping.is_set():
            self._shared.keeps_alive = True
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Accepts by hand, as a loop's server hides a connection until its TLS handshake ends."""
        room = self._max_connections - len(self._shared.connections)
        if room <= 0:
            self._make_room()
        for _ in range(min(room, _ACCEPTS_IN_A_TURN)):
            try:
                accepted, _ = self._listener.accept()
            except OSError as error:
                if error.errno in _OUT_OF_DESCRIPTORS:
                    self._make_room()
                return
            self._dispatcher.start(self._connect(accepted, Connection(self._shared, accepted)))

    async def _connect(self, accepted: socket.socket, connection: Connection) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=self._tls,
                ssl_shutdown_timeout=_TLS_SHUTDOWN_SECONDS if self._tls else None,
            )
        except OSError:
            connection.drop()

    def _make_room(self) -> None:
        """Ends the connection that has waited longest, or else has the busy ones take turns."""
        connection, since = next(iter(self._shared.waiting.items()), (None, 0))
        if connection and monotonic() - since >= _GIVE_WAY_SECONDS:
            connection.drop()
            return
        self._shared.keeps_alive = False
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener.fileno())
        loop.call_later(_GIVE_WAY_SECONDS / 5, self._listen)

    def _end_a_stalled_upload(self) -> bool:
        now = monotonic()
        slowest = max(self._shared.connections, key=lambda c: c.upload_lag(now), default=None)
        if slowest is None or slowest.upload_lag(now) < UPLOAD_LAG_SECONDS:
            return False
        slowest.refuse_upload()
        return True
