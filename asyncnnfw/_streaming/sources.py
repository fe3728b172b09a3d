"""Reads one source, or several in turn."""

import asyncio
import contextvars
import functools
import inspect
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import Any, TypeVar

import anyio

from asyncnnfw._errors import InputError
from asyncnnfw._runtime.calls import running_loop
from asyncnnfw._streaming.buffers import Buffer, Failure, Items, Signal
from asyncnnfw._streaming.copies import snapshot
from asyncnnfw._streaming.ends import Results, feed
from asyncnnfw._streaming.flow import Entry, Flow
from asyncnnfw._streaming.meters import Meter
from asyncnnfw._streaming.tasks import Task

T = TypeVar("T")

_AHEAD = 2  # Items of each source that wait for the first stage.


class Merged(AsyncIterator[T]):
    """What `merge` returns. A flow reads its sources itself, unless someone has begun on it."""

    def __init__(self, sources: Iterable[object]) -> None:
        self.sources: list[object] = [part for source in sources for part in parts(source)]
        self.items: AsyncGenerator[T] | None = None

    async def __anext__(self) -> T:
        self.items = self.items or _merging(self.sources)
        return await anext(self.items)

    async def aclose(self) -> None:
        self.items = self.items or _merging(self.sources)
        await self.items.aclose()


async def _merging(sources: list[object]) -> AsyncGenerator[Any]:
    flow, over, left = Flow(return_exceptions=False), anyio.Event(), anyio.Event()
    inlet = Inlet(flow, Merged(sources))
    errors: list[Exception] = []

    # A task group must not stay open across a `yield`, so the flow has a task of its own.
    async def host() -> None:
        try:
            async with flow:
                await over.wait()
        except Exception as error:
            errors.append(error)
        finally:
            left.set()

    if running_loop():
        _task = asyncio.create_task(host())  # noqa: RUF006 (this frame keeps it)
    else:
        import trio

        trio.lowlevel.spawn_system_task(host, context=contextvars.copy_context())
    try:
        async for item in Results(flow, inlet):
            yield item
    finally:
        over.set()
        with anyio.CancelScope(shield=True):
            await left.wait()
        if errors:
            raise errors[0]


def merge(*sources: Iterable[T] | AsyncIterable[T]) -> Merged[T]:
    """Makes one source of several `sources`, whose items come as they arrive.

    Those that have an item ready take turns, so none can crowd out another. It ends when they all
    have, and closing it closes them.
    """
    return Merged(sources)


merge.__module__ = "asyncnnfw"


def parts(source: object) -> list[object]:
    return source.sources if isinstance(source, Merged) and not source.items else [source]


class _Newest(Items):
    """Holds one item, and drops it for a newer one. It never drops an error."""

    dropped = 0

    def full(self) -> bool:
        return any(type(value) is Failure for _, value in self.entries)

    def admit(self, position: int, item: object) -> None:
        super().admit(position, item)
        if len(self.entries) > 1:
            self.entries.popleft()
            self.dropped += 1


class Inlet(Buffer):
    """Holds a few items of each source, and gives them out in turn.

    It is `paced` if the sources are live. Each item that it gives then closes it.
    """

    def __init__(
        self, flow: Flow, source: object, meter: Meter | None = None, paced: Signal | None = None
    ) -> None:
        super().__init__("the source", 0)
        self.is_open = True
        self._paced = paced
        self._turns: deque[Items] = deque()
        sources = parts(source)
        for number, each in enumerate(sources, 1):
            place = f"source {number}" if len(sources) > 1 else self.place
            items = (_Newest if paced else Items)(place, _AHEAD, snapshot)
            items.ready = self.ready
            _read(flow, each, items, meter, place)
            self._turns.append(items)
        self._taken = 0

    @property
    def dropped(self) -> int:
        return sum(items.dropped for items in self._turns if isinstance(items, _Newest))

    def take(self) -> Entry | None:
        for _ in range(len(self._turns) if self.is_open else 0):
            self._turns.rotate(-1)
            if entry := self._turns[-1].take():
                if self._paced:
                    self.is_open = False
                    self._paced.notify()
                self._taken += 1
                return entry if len(self._turns) == 1 else (self._taken - 1, entry[1])
        return None

    def ended(self) -> bool:
        return all(items.ended() for items in self._turns)


def read_into(flow: Flow, source: object, buffer: Buffer, meter: Meter | None = None) -> None:
    """Fills a buffer that copies what it admits."""
    buffer.errors_end = not flow.return_exceptions
    if isinstance(source, Merged) and not source.items:
        flow.forward(Inlet(flow, source, meter), buffer)
    else:
        _read(flow, source, buffer, meter, "the source")


def _read(flow: Flow, source: Any, buffer: Buffer, meter: Meter | None, place: str) -> None:
    try:
        items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
    except TypeError as error:
        hint = "; call it first" if callable(source) else ""
        raise InputError(
            f"{place} must be an iterable or an async iterable: {error}{hint}"
        ) from error
    buffer.errors_end = not flow.return_exceptions
    flow.add(buffer, functools.partial(_feed, items, buffer, meter, place))


async def _feed(items: Any, buffer: Buffer, meter: Meter | None, place: str, task: Task) -> None:
    try:
        await feed(items, place, buffer, task, meter, isinstance(buffer, _Newest))
        buffer.writer_left()
        # A source such as a socket stays open while the reader may still answer on it.
        await task.pause(Signal())
    finally:
        task.begin_clean_up()
        close = getattr(items, "aclose", None) or getattr(items, "close", None)
        if close and inspect.isawaitable(closing := close()):
            await closing
