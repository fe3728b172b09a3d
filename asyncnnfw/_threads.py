"""Runs a blocking call off the event loop."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Calls the function on a thread of its own, which neither the loop nor exit waits for.

    If the caller is cancelled, this returns at once and the thread finishes alone.
    """
    import asyncio

    from asyncnnfw._calls import running_loop
    from asyncnnfw._loops import call_soon_from_any_thread

    call_soon = call_soon_from_any_thread()
    finished: Any
    if running_loop():
        finished = asyncio.Event()
    else:
        import trio

        finished = trio.Event()

    results: list[T] = []
    errors: list[BaseException] = []

    def work(results: list[T], errors: list[BaseException]) -> None:
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            call_soon(finished.set)

    thread = threading.Thread(target=work, args=(results, errors), name="asyncnnfw", daemon=True)
    thread.start()
    try:
        await finished.wait()
        thread.join()  # It has nothing left to do but end.
        if errors:
            raise errors.pop()
        return results.pop()
    finally:
        # A traceback keeps this frame, and must not keep a late result with it.
        del results, errors
