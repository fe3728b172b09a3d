"""The tasks that run a stage's function."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self

import anyio.lowlevel

from asyncnnfw._errors import InputError
from asyncnnfw._runtime import tracing
from asyncnnfw._runtime.calls import running_loop
from asyncnnfw._streaming.buffers import Buffer, Failure
from asyncnnfw._streaming.copies import snapshot
from asyncnnfw._streaming.entering import StreamBlock
from asyncnnfw._streaming.flow import next_entry
from asyncnnfw._streaming.slots import Origin, Slot, Slots
from asyncnnfw._streaming.tasks import TIME_SLICE, Task, Thread

AHEAD = 4  # How many values a generator may yield before the next stage takes one.
_END = object()


@dataclass(frozen=True)
class EachItem:
    """Calls a function on one item after another. A stage has a task of this for each lane.

    With `in_hand`, which is the upstream's, values that came of one item take their turns in order.
    """

    function: Callable[[Any], Any]
    on_loop: bool
    timeout: float | None
    upstream: Buffer
    slots: Slots
    in_hand: set[int] | None

    async def run(self, task: Task) -> None:
        meter = self.slots.meter
        async with contextlib.aclosing(Thread(task)) as thread:
            while entry := await next_entry(self.upstream, self.slots, task):
                slot = self.slots.begin(entry[0])
                if self.in_hand is not None:
                    self.in_hand.add(slot.origin.position)
                try:
                    with tracing.span("stage", stage=meter.name, item=slot.origin.position) as span:
                        if self.timeout is None:
                            await self._call(slot, entry[1], span, thread, task)
                        else:
                            async with task.time_limit(self.timeout):
                                await self._call(slot, entry[1], span, thread, task)
                except BaseException as error:
                    if not task.is_failure(error):
                        raise
                    slot.fail(error)
                slot.finish(thread.lateness)
                if self.in_hand is not None:
                    self.in_hand.remove(slot.origin.position)
                    self.upstream.ready.notify()
                if thread.is_busy:  # Its function has timed out, but cannot be interrupted.
                    meter.begin(thread)
                    await thread.settle()
                    meter.end(thread)

    async def _call(
        self, slot: Slot, item: object, span: tracing.Span, thread: Thread, task: Task
    ) -> None:
        def on_thread(function: Callable[[Any], Any], argument: object) -> Any:
            with span.current():
                return function(argument)

        item = slot.unpack(item)
        thread.lateness = 0
        if self.on_loop:
            value = self.function(item)
        else:
            value = await thread.call(on_thread, self.function, item)
        if inspect.isawaitable(value):
            value = await value
        if inspect.isgenerator(value):
            values = _stepped_on(thread, functools.partial(on_thread, _step, value), value)
        elif inspect.isasyncgen(value):
            values = _copied(value)
        elif isinstance(value, StreamBlock):
            values = _entered(value)
        else:
            return slot.give(value)
        if slot.origin.fork:
            slot.origin.fork.fan_out(slot.origin)
        async with contextlib.aclosing(values):
            async for value in values:
                slot.give(value)
                task.check()
                while len(slot.entries) >= AHEAD:
                    await _wait_for_room(self.slots, slot, task)


class AllItems:
    """Runs a stage with `whole=True`, and is the iterator that its function is given.

    The function may read that from any task, and a cancelled wait for an item loses nothing.
    """

    def __init__(self, function: Callable[[Any], Any], upstream: Buffer, slots: Slots) -> None:
        self._function, self._upstream, self._slots = function, upstream, slots
        self._meter = slots.meter
        self._position = 0
        self._due = 0.0  # When a reader that never has to wait must next give way.

    async def run(self, task: Task) -> None:
        task.check()
        self._task = task
        while True:
            before = self._meter.items
            try:
                with tracing.span("stage", stage=self._meter.name):
                    await self._call(task)
                break
            except BaseException as error:
                if not task.is_failure(error):
                    raise
                self._meter.errors += 1
                self._slots.fail(self._position, Failure(error, self._slots.place, self._position))
            # The error has ended the generator, so another call takes the items that are left.
            if self._slots.errors_end or self._meter.items == before or self._upstream.ended():
                break
        self._set_working(False)
        self._slots.writer_left()

    async def _call(self, task: Task) -> None:
        if not inspect.isasyncgen(values := self._function(self)):
            got = type(values).__name__
            raise InputError(f"a stage with whole=True must be an async generator, got {got}")
        async with contextlib.aclosing(values):
            async for value in values:
                self._meter.gave()
                # It may empty the list that it gathers in, as it may refill an array.
                group = value[:] if type(value) is list else value
                self._slots.admit(self._position, snapshot(group))
                task.check()
                while self._slots.full():
                    await _wait_for_room(self._slots, self, task)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        slots, upstream = self._slots, self._upstream
        self._set_working(False)
        while True:
            # Asyncio cancels only once, and a timeout of the function's own can swallow that.
            if self._task.stopped and running_loop():
                raise asyncio.CancelledError
            if perf_counter() > self._due:
                await anyio.lowlevel.checkpoint()
                self._due = perf_counter() + TIME_SLICE
            elif slots.full() or (slots.failed and slots.errors_end):
                await slots.room.wait()
            elif entry := upstream.take():
                origin, item = entry
                if type(item) is Failure:
                    slots.fail(origin, item)
                    continue
                self._position = origin.position if type(origin) is Origin else origin
                self._meter.items += 1
                self._set_working(True)
                return item
            elif upstream.ended():
                self._set_working(True)  # It may have a last group to work on.
                raise StopAsyncIteration
            else:
                await upstream.ready.wait()

    def _set_working(self, working: bool) -> None:
        if working != bool(self._meter.jobs):
            (self._meter.begin if working else self._meter.end)(self)


async def _wait_for_room(slots: Slots, job: object, task: Task) -> None:
    since = slots.meter.stall()
    try:
        with task.time_limit_paused():
            await task.pause(slots.room)
    finally:
        slots.meter.resume(job, since)


def _step(generator: Any) -> object:
    return snapshot(next(generator, _END))


async def _stepped_on(
    thread: Thread, step: Callable[[], object], generator: Any
) -> AsyncGenerator[Any]:
    try:
        while (value := await thread.call(step)) is not _END:
            yield value
    finally:
        if generator.gi_frame is not None:
            thread.start(generator.close)


async def _copied(generator: Any) -> AsyncGenerator[Any]:
    async with contextlib.aclosing(generator):
        async for value in generator:
            yield snapshot(value)


async def _entered(block: StreamBlock[Any]) -> AsyncGenerator[Any]:
    async with block as values:
        async for value in values:
            yield value
