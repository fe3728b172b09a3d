"""Connects a completion port to an asyncio (or uvloop) loop, or to trio.

Neither is imported until it is in use: trio is optional, and asyncio takes 20 ms to load.
"""

import contextvars
import functools
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from asyncnnfw._errors import StateError

if TYPE_CHECKING:
    import asyncio

    import trio


def asyncio_loop_getter() -> "Callable[[], asyncio.AbstractEventLoop | None]":
    import asyncio

    return asyncio._get_running_loop


def new_event(loop: "asyncio.AbstractEventLoop | None") -> "asyncio.Event | trio.Event":
    if loop is None:
        import trio

        return trio.Event()
    import asyncio

    return asyncio.Event()


def call_soon_from_any_thread(
    loop: "asyncio.AbstractEventLoop | None",
) -> Callable[[Callable[[], None]], object]:
    """Returns a function that calls back on the loop or trio, and raises once that has closed."""
    return loop.call_soon_threadsafe if loop else trio_token().run_sync_soon


def trio_token() -> "trio.lowlevel.TrioToken":
    if "trio" not in sys.modules:
        raise StateError("asyncnnfw must be awaited under asyncio or trio")
    import trio

    return trio.lowlevel.current_trio_token()


def cancelled_error(message: object) -> "asyncio.CancelledError":
    import asyncio

    return asyncio.CancelledError() if message is None else asyncio.CancelledError(message)


class Drainable(Protocol):
    def fileno(self) -> int: ...
    def drain(self, keep_alive: object = None, /) -> None: ...
    def close(self) -> None: ...


class Pending(Protocol):
    @property
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def set_waiter(self, waiter: Callable[[], object] | None) -> None: ...


class Timer(Protocol):
    def cancel(self) -> None: ...


class _Reader:
    """Closes the port when the loop closes.

    Loops have no hook for that. But only the loop's reader holds this object, and closing drops it.
    """

    def __init__(self, port: Drainable) -> None:
        self._port = port

    def __del__(self) -> None:
        self._port.close()


class _AsyncioDriver:
    def __init__(self, loop: "asyncio.AbstractEventLoop", port: Drainable) -> None:
        import asyncio

        self.loop = loop
        # uvloop rounds both its clock and the delay to a millisecond, and could fire early.
        self._margin = 0 if isinstance(loop, asyncio.BaseEventLoop) else 0.0015
        # In an empty context, so as not to keep the first caller's variables alive.
        contextvars.Context().run(loop.add_reader, port.fileno(), port.drain, _Reader(port))

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return self.loop.call_later(delay + self._margin, callback)


class _TrioDriver:
    loop = None

    def __init__(self, token: "trio.lowlevel.TrioToken", port: Drainable) -> None:
        import trio

        self._trio = trio
        self._token = token  # Keeps its id from being reused while the port is known by it.
        # Ctrl-C between registering a task and suspending it would leave a dead one to be resumed.
        self.wait = trio.lowlevel.enable_ki_protection(_wait_on_trio)
        trio.lowlevel.spawn_system_task(self._dispatch, port, name="asyncnnfw")

    async def _dispatch(self, port: Drainable) -> None:
        try:
            while True:
                await self._trio.lowlevel.wait_readable(port.fileno())
                port.drain()
        finally:
            port.close()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        scope = self._trio.CancelScope()
        due = time.monotonic() + delay

        async def timer() -> None:
            with scope:
                await self._trio.sleep(max(due - time.monotonic(), 0))
                callback()

        self._trio.lowlevel.spawn_system_task(timer, name="asyncnnfw timeout")
        return scope


async def _wait_on_trio(call: Pending) -> None:
    from trio import lowlevel

    def abort(_: object) -> lowlevel.Abort:
        call.set_waiter(None)
        call.cancel()
        return lowlevel.Abort.SUCCEEDED

    if not call.done:
        call.set_waiter(functools.partial(lowlevel.reschedule, lowlevel.current_task()))
        await lowlevel.wait_task_rescheduled(abort)


def drive(
    key: "asyncio.AbstractEventLoop | trio.lowlevel.TrioToken", port: Drainable
) -> _AsyncioDriver | _TrioDriver:
    """Has the running loop drain the port from now on, and close it when the loop ends."""
    import asyncio

    if isinstance(key, asyncio.AbstractEventLoop):
        return _AsyncioDriver(key, port)
    return _TrioDriver(key, port)
