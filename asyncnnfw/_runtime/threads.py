"""Runs a blocking call off the event loop."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._runtime import loops
from asyncnnfw._runtime.calls import running_loop

T = TypeVar("T")
Args = TypeVarTuple("Args")


class NoThreadError(UnsupportedError, RuntimeError):
    """The system would not start another thread."""


def call_soon_from_any_thread() -> Callable[[Callable[[], None]], object]:
    """How another thread can call back to the running loop. That raises once the loop is closed."""
    loop = running_loop()
    return loop.call_soon_threadsafe if loop else loops.trio_token().run_sync_soon


async def in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Calls the function on a thread of its own, which neither the loop nor exit waits for.

    If the caller is cancelled, this returns at once and the thread finishes alone.
    """
    call_soon = call_soon_from_any_thread()
    finished = loops.new_event(running_loop())
    results: list[T] = []
    errors: list[BaseException] = []

    def work(results: list[T], errors: list[BaseException]) -> None:
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)
        # The error's traceback keeps this frame, which must not keep the error in turn.
        del results, errors
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            call_soon(finished.set)

    thread = threading.Thread(target=work, args=(results, errors), name="asyncnnfw", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise NoThreadError(f"{error}; raise the limit on threads or memory") from error
    try:
        await finished.wait()
        thread.join()  # This is quick: the thread has already done its work.
        if errors:
            raise errors.pop()
        return results.pop()
    finally:
        # A traceback keeps this frame, and must not keep a late result with it.
        del results, errors
