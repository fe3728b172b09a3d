"""The tasks and buffers of one stream or pipeline, which begin and end together."""

import functools
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, TypeAlias

import anyio

from asyncnnfw._streaming.buffers import Buffer, Failure
from asyncnnfw._streaming.tasks import Task

Entry: TypeAlias = tuple[Any, Any]


class Flow:
    def __init__(self, return_exceptions: bool) -> None:
        self.return_exceptions = return_exceptions
        self.closed = False
        self._buffers: list[Buffer] = []
        self._tasks: list[Task] = []

    def add(self, buffer: Buffer, work: Callable[[Task], Awaitable[None]], count: int = 1) -> None:
        """Has `count` tasks fill the buffer, once the flow is entered."""
        self.hold(buffer)
        buffer.writers = count
        for _ in range(count):
            self.run(work)

    def hold(self, buffer: Buffer) -> None:
        self._buffers.append(buffer)

    def run(self, work: Callable[[Task], Awaitable[None]]) -> None:
        self._tasks.append(Task(work))

    def forward(self, upstream: Buffer, buffer: Buffer) -> None:
        self.add(buffer, functools.partial(_forward, upstream, buffer))

    async def __aenter__(self) -> None:
        self._group = await anyio.create_task_group().__aenter__()
        for task in self._tasks:
            self._group.start_soon(task.run, name="asyncnnfw stream")

    async def __aexit__(self, *_: object) -> None:
        self.closed = True
        while self._tasks:
            self._tasks.pop().stop()
        for buffer in self._buffers:
            buffer.clear()
        self._group.cancel_scope.shield = True
        try:
            # The group is not shown the block's exception, because it would wrap it.
            await self._group.__aexit__(None, None, None)
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def next_entry(upstream: Buffer, buffer: Buffer, task: Task) -> Entry | None:
    """Waits for room and for a stage's next item, which is None at the end. Errors go past."""
    while not (buffer.failed and buffer.errors_end):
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


async def _forward(upstream: Buffer, buffer: Buffer, task: Task) -> None:
    while entry := await next_entry(upstream, buffer, task):
        try:
            buffer.admit(*entry)
        except Exception as error:
            buffer.fail(entry[0], Failure(error, buffer.place, entry[0]))
