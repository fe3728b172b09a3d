import asyncio
import contextlib
import contextvars
import inspect
import math
import queue
import threading
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import anyio
import anyio.lowlevel

from asyncnnfw._runtime.calls import running_loop
from asyncnnfw._runtime.loops import call_soon_from_any_thread
from asyncnnfw._streaming.buffers import Signal

# A task with work at hand keeps the loop for at most so many seconds. A checkpoint for each item
# would cost more than a small request does.
TIME_SLICE = 1e-3


class _Stopped(BaseException):
    """Unwinds a task whose stream is over."""


class Task:
    """A task that runs users' code.

    It is cancelled only while it is in that code, and then as its loop's users expect: once on
    asyncio, so that a `finally` may still await, and for good on trio. Anywhere else it is merely
    woken, so that it can close a generator with no cancellation pending.
    """

    def __init__(self, work: Callable[["Task"], Awaitable[None]]) -> None:
        self._work = work
        self._interrupt: Callable[[], object] | None = None
        self.stopped = False
        self.due = -math.inf  # When it must next call `pause`.

    async def run(self) -> None:
        with anyio.CancelScope(shield=True) as scope, contextlib.suppress(_Stopped):
            self._native = asyncio.current_task() if running_loop() else None
            self._interrupt = (self._native or scope).cancel
            try:
                await self._work(self)
            finally:
                self.begin_clean_up()

    def begin_clean_up(self) -> None:
        self._interrupt = None

    def stop(self) -> None:
        self.stopped, self.due = True, -math.inf
        if self._interrupt:
            self._interrupt()

    def check(self) -> None:
        if self.stopped:
            raise _Stopped

    async def pause(self, signal: Signal | None = None) -> None:
        """Waits for the signal, or else for one turn of the loop. Unwinds the task if stopped."""
        self.check()
        await self.wait(signal)
        self.check()
        self.due = perf_counter() + TIME_SLICE

    async def wait(self, signal: Signal | None) -> None:
        interrupt, self._interrupt = self._interrupt, signal.notify if signal else None
        try:
            await (signal.wait() if signal else anyio.lowlevel.checkpoint())
        finally:
            self._interrupt = interrupt

    def is_failure(self, error: BaseException) -> bool:
        """Whether an exception from users' code is for the reader, rather than ending this task."""
        if isinstance(error, asyncio.CancelledError):  # It may have awaited a cancelled future.
            return self._native is not None and not self._native.cancelling()
        return isinstance(error, Exception) and not self.stopped


class Thread:
    """A task's own thread. Pools such as anyio's keep idle threads after the stream has ended."""

    def __init__(self, task: Task) -> None:
        self._call_soon = call_soon_from_any_thread(running_loop())
        self._busy = False
        self._task = task
        self._returned = Signal()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._serve,),
            name="asyncnnfw stage",
            daemon=True,
        )

    async def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Nothing can interrupt the function, so a stopped task waits for it and drops its end."""
        if self._thread.ident is None:
            self._thread.start()
        value, error = await self._outcome(function, *args)
        if self._task.stopped and inspect.iscoroutine(value):
            value.close()
        self._task.check()
        if error is not None:
            raise error
        return value

    async def aclose(self) -> None:
        if self._busy:  # The loop is shutting down, and has cancelled the wait for the function.
            self._jobs.put(None)
        elif self._thread.ident is not None:
            with anyio.CancelScope(shield=True):
                await self._outcome(self._jobs.put, None)
            self._thread.join()  # This is quick: the thread has already left its loop.

    async def _outcome(self, function: Callable[..., Any], *args: object) -> tuple[Any, Any]:
        outcome: list[tuple[Any, BaseException | None]] = []

        def job() -> None:
            try:
                outcome.append((function(*args), None))
            except BaseException as error:
                outcome.append((None, error))

        self._jobs.put(job)
        self._busy = True
        while not outcome:
            await self._task.wait(self._returned)
        self._busy = False
        return outcome.pop()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._call_soon(self._returned.notify)
