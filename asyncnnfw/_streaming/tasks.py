import asyncio
import contextlib
import contextvars
import inspect
import math
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from time import perf_counter
from typing import Any

import anyio
import anyio.lowlevel

from asyncnnfw._errors import DeadlineError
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
        self._limit: asyncio.Timeout | anyio.CancelScope | None = None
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

    @contextlib.asynccontextmanager
    async def time_limit(self, seconds: float) -> AsyncIterator[None]:
        """Cancels the block after so many seconds, and raises DeadlineError."""
        try:
            if self._native:
                async with (timeout := asyncio.timeout(seconds)) as self._limit:
                    yield
                return
            with (scope := anyio.move_on_after(seconds)) as self._limit:
                yield
            if not scope.cancelled_caught:
                return
        except TimeoutError:
            if not (self._native and timeout.expired()):
                raise
        finally:
            self._limit = None
        self.check()
        raise DeadlineError(f"the stage took more than its timeout of {seconds} s", state="running")

    @contextlib.contextmanager
    def time_limit_paused(self) -> Iterator[None]:
        if isinstance(limit := self._limit, anyio.CancelScope):
            left, limit.deadline = limit.deadline - anyio.current_time(), math.inf
            yield
            limit.deadline = anyio.current_time() + left
        elif limit and not limit.expired():
            left = (limit.when() or 0) - anyio.current_time()
            limit.reschedule(None)
            yield
            limit.reschedule(anyio.current_time() + left)
        else:
            yield

    @property
    def is_cancelled(self) -> bool:
        """Whether asyncio has been asked to cancel it."""
        return self._native is not None and bool(self._native.cancelling())

    def is_failure(self, error: BaseException) -> bool:
        """Whether an exception from users' code is for the reader, rather than ending this task."""
        if isinstance(error, asyncio.CancelledError):  # It may have awaited a cancelled future.
            return self._native is not None and not (self.is_cancelled or self.stopped)
        return isinstance(error, Exception) and not self.stopped


class Thread:
    """A task's own thread. Pools such as anyio's keep idle threads after the stream has ended."""

    def __init__(self, task: Task) -> None:
        self._call_soon = call_soon_from_any_thread(running_loop())
        self.lateness = 0.0  # How long the loop has taken to see that calls had returned.
        self._outcomes: list[list[tuple[Any, BaseException | None, float]]] = []
        self._task = task
        self._returned = Signal()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._serve,),
            name="asyncnnfw stage",
            daemon=True,
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._outcomes)

    def start(self, function: Callable[..., Any], *args: object) -> None:
        """Has the function called after any others. `settle` waits for it."""
        outcome: list[tuple[Any, BaseException | None, float]] = []

        def job() -> None:
            try:
                outcome.append((function(*args), None, perf_counter()))
            except BaseException as error:
                outcome.append((None, error, perf_counter()))

        if self._thread.ident is None:
            self._thread.start()
        self._outcomes.append(outcome)
        self._jobs.put(job)

    async def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Nothing can interrupt the function, so a stopped task waits for it and drops its end."""
        self.start(function, *args)
        await self._wait()
        self._task.check()
        value, error, returned = self._outcomes.pop().pop()
        self.lateness += perf_counter() - returned
        if error is not None:
            raise error
        return value

    async def settle(self) -> None:
        """Waits for the calls that nobody wants any more."""
        await self._wait()
        while self._outcomes:
            if inspect.iscoroutine(value := self._outcomes.pop()[0][0]):
                value.close()

    async def aclose(self) -> None:
        if self.is_busy and self._task.is_cancelled:
            self._jobs.put(None)  # The loop is shutting down, and must not wait for the function.
        elif self._thread.ident is not None:
            self.start(self._jobs.put, None)
            with anyio.CancelScope(shield=True):
                await self.settle()
            self._thread.join()  # This is quick: the thread has already left its loop.

    async def _wait(self) -> None:
        while not self._outcomes[-1]:
            await self._task.wait(self._returned)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._call_soon(self._returned.notify)
