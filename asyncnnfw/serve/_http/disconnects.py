"""Ends a request's work when its client leaves, under any ASGI server."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from asyncnnfw._runtime.calls import running_loop

T = TypeVar("T")

# Watching for a disconnect costs a task, so a request is watched only after this long. A timer
# would cost nearly as much, so the requests that begin within this time share one.
_UNWATCHED_SECONDS = 0.02


class _Watch:
    __slots__ = ("has_left", "receive", "task", "watcher")

    def __init__(self, task: asyncio.Task[Any], receive: Receive) -> None:
        self.task, self.receive = task, receive
        self.watcher: asyncio.Task[None] | None = None
        self.has_left = False

    async def run(self) -> None:
        await _disconnect(self.receive)
        self.has_left = True
        self.task.cancel()


_newest: WeakKeyDictionary[asyncio.AbstractEventLoop, set[_Watch]] = WeakKeyDictionary()


async def while_connected(running: Awaitable[T], receive: Receive) -> T:
    """Awaits `running`, or raises ClientDisconnect if the client leaves. Read the body first."""
    if (loop := running_loop()) is None or (task := asyncio.current_task(loop)) is None:
        return await _in_a_task_group(running, receive)
    if (group := _newest.get(loop)) is None:
        group = _newest[loop] = set()
        loop.call_later(_UNWATCHED_SECONDS, _close_group, loop)
    group.add(watch := _Watch(task, receive))
    cancelling = task.cancelling()
    try:
        return await running
    except asyncio.CancelledError:
        if watch.has_left and task.cancelling() == cancelling + 1:
            raise ClientDisconnect from None
        raise
    finally:
        group.discard(watch)
        if watch.has_left:
            task.uncancel()
        elif watch.watcher:
            watch.watcher.cancel()


def _close_group(loop: asyncio.AbstractEventLoop) -> None:
    loop.call_later(_UNWATCHED_SECONDS, _watch_group, _newest.pop(loop))


def _watch_group(group: set[_Watch]) -> None:
    for watch in group:
        watch.watcher = asyncio.create_task(watch.run())


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _in_a_task_group(running: Awaitable[T], receive: Receive) -> T:
    async def watch() -> None:
        await _disconnect(receive)
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            result = await running
            tasks.cancel_scope.cancel()
            return result
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    raise ClientDisconnect
