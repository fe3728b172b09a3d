"""Moves items from a source, through buffers, to the reader."""

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from time import perf_counter
from typing import Any

import anyio

from asyncnnfw._errors import InputError
from asyncnnfw._streaming.buffers import (
    Buffer,
    Failure,
    FunctionCall,
    FunctionCalls,
    Newest,
    Signal,
    pair,
)
from asyncnnfw._streaming.copies import snapshot
from asyncnnfw._streaming.ends import feed
from asyncnnfw._streaming.tasks import Task, Thread

Entry = tuple[int, Any]

_AHEAD = 4  # How many values a generator may yield before the next stage takes one.
_END = object()


class Flow:
    def __init__(self, source: Any, first: Buffer, return_exceptions: bool) -> None:
        try:
            items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        except TypeError as error:
            hint = "; call it first" if callable(source) else ""
            raise InputError(
                f"the source must be an iterable or an async iterable: {error}{hint}"
            ) from error
        self.return_exceptions = return_exceptions
        self.buffers: list[Buffer] = []
        self.closed = False
        self._tasks: list[Task] = []
        self._add(first, functools.partial(self._read, items, first))

    def add_requests(self, buffer: Buffer) -> None:
        self._add(buffer, functools.partial(self._forward, self.buffers[-1], buffer))

    def add_function(
        self, buffer: FunctionCalls, function: Callable[[Any], Any], concurrency: int, carry: bool
    ) -> None:
        work = functools.partial(self._apply, function, carry, self.buffers[-1], buffer)
        self._add(buffer, work, concurrency)

    async def __aenter__(self) -> None:
        self._group = await anyio.create_task_group().__aenter__()
        for task in self._tasks:
            self._group.start_soon(task.run, name="asyncnnfw stream")

    async def __aexit__(self, *_: object) -> None:
        self.closed = True
        while self._tasks:
            self._tasks.pop().stop()
        for buffer in self.buffers:
            buffer.clear()
        self._group.cancel_scope.shield = True
        try:
            # The group is not shown the block's exception, because it would wrap it.
            await self._group.__aexit__(None, None, None)
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    def _add(self, buffer: Buffer, work: Callable[[Task], Awaitable[None]], count: int = 1) -> None:
        buffer.writers = count
        self.buffers.append(buffer)
        self._tasks += [Task(work) for _ in range(count)]

    async def _read(self, items: Any, buffer: Buffer, task: Task) -> None:
        try:
            await feed(items, buffer, task, isinstance(buffer, Newest), not self.return_exceptions)
            buffer.writer_left()
            # A source such as a socket stays open while the reader may still answer on it.
            await task.pause(Signal())
        finally:
            task.begin_clean_up()
            close = getattr(items, "aclose", None) or getattr(items, "close", None)
            if close and inspect.isawaitable(closing := close()):
                await closing

    async def _next(self, upstream: Buffer, buffer: Buffer, task: Task) -> Entry | None:
        """Waits for room and for a stage's next item, which is None at the end. Errors go past."""
        while self.return_exceptions or not buffer.failed:
            if perf_counter() > task.due:
                await task.pause()
            elif buffer.full():
                await task.pause(buffer.room)
            elif entry := upstream.take():
                if type(entry[1]) is not Failure:
                    return entry
                buffer.fail(*entry)
            elif upstream.ended():
                break
            else:
                await task.pause(upstream.ready)
        buffer.writer_left()
        return None

    async def _forward(self, upstream: Buffer, buffer: Buffer, task: Task) -> None:
        while entry := await self._next(upstream, buffer, task):
            try:
                buffer.admit(*entry)
            except Exception as error:
                buffer.fail(entry[0], Failure(error, buffer.place, entry[0]))

    async def _apply(
        self,
        function: Callable[[Any], Any],
        carry: bool,
        upstream: Buffer,
        buffer: FunctionCalls,
        task: Task,
    ) -> None:
        on_loop = any(
            inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f)
            for f in (function, type(function).__call__)
        )
        thread = Thread(task)
        async with contextlib.aclosing(thread):
            while entry := await self._next(upstream, buffer, task):
                position, item = entry
                call = buffer.begin(position)
                try:
                    if carry:
                        carried, item = pair(item)
                        call.carry(carried)
                    value = function(item) if on_loop else await thread.call(function, item)
                    if inspect.isawaitable(value):
                        value = await value
                    if inspect.isgenerator(value):
                        await _fan_out(_stepped_on(thread, value), call, buffer, task)
                    elif inspect.isasyncgen(value):
                        await _fan_out(_copied(value), call, buffer, task)
                    else:
                        call.give(value)
                except BaseException as error:
                    if not task.is_failure(error):
                        raise
                    buffer.failed = True
                    call.values.append(Failure(error, buffer.place, position))
                call.done = True
                buffer.ready.notify()


async def _fan_out(
    values: AsyncGenerator[Any], call: FunctionCall, buffer: FunctionCalls, task: Task
) -> None:
    async with contextlib.aclosing(values):
        async for value in values:
            call.give(value)
            buffer.ready.notify()
            task.check()
            while len(call.values) >= _AHEAD:
                await task.pause(buffer.room)


async def _stepped_on(thread: Thread, generator: Any) -> AsyncGenerator[Any]:
    try:
        while (value := await thread.call(lambda: snapshot(next(generator, _END)))) is not _END:
            yield value
    finally:
        if generator.gi_frame is not None:
            await thread.call(generator.close)


async def _copied(generator: Any) -> AsyncGenerator[Any]:
    async with contextlib.aclosing(generator):
        async for value in generator:
            yield snapshot(value)
