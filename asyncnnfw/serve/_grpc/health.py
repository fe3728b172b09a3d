"""Answers gRPC's standard health check, which Kubernetes and load balancers use."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from asyncnnfw.serve._errors import BusyError, NotFoundError
from asyncnnfw.serve._grpc.messages import SERVICE
from asyncnnfw.serve._peers import Peer
from asyncnnfw.serve._repository import Repository

HEALTH_SERVICE = "grpc.health.v1.Health"
MAX_WATCHES = 16  # A watch needs no token, so one connection may have only this many.

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_POLL_SECONDS = 0.25  # Nothing announces that a model has closed.


class Health:
    """A service is the whole server, as "" or by the protocol's name, or else a model."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._stopping = False
        self._changed = asyncio.Event()
        self._known = self._statuses()
        self._watches: Counter[Peer] = Counter()

    def check(self, service: str) -> int:
        if (status := self._statuses().get(service)) is None:
            # This needs no token, so it must not list the models.
            raise NotFoundError("there is no such service or model")
        return status

    async def watch(self, service: str) -> AsyncIterator[int]:
        """Yields the status, and then each change of it, until the server stops."""
        self._update()
        last = None
        while True:
            changed = self._changed
            if (status := self._known.get(service, _SERVICE_UNKNOWN)) != last:
                yield (last := status)
            elif self._stopping:
                return
            else:
                await changed.wait()

    @contextmanager
    def room_to_watch(self, peer: Peer) -> Iterator[None]:
        if self._watches[peer] >= MAX_WATCHES:
            raise BusyError(f"a connection may have {MAX_WATCHES} watches of health at once")
        self._watches[peer] += 1
        try:
            yield
        finally:
            self._watches[peer] -= 1
            if not self._watches[peer]:
                del self._watches[peer]

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._update()

    def stop(self) -> None:
        self._stopping = True
        self._update()

    def _update(self) -> None:
        before, self._known = self._known, self._statuses()
        if self._known != before or self._stopping:
            self._changed.set()
            self._changed = asyncio.Event()

    def _statuses(self) -> dict[str, int]:
        ready = {entry.name: entry.ready for entry in self._repository.index()}
        ready |= dict.fromkeys(["", SERVICE], self._repository.ready)
        return {
            name: _SERVING if is_ready and not self._stopping else _NOT_SERVING
            for name, is_ready in ready.items()
        }
