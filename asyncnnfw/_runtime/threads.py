import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._runtime import loops
from asyncnnfw._runtime.calls import running_loop

if TYPE_CHECKING:
    import asyncio

    import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SIGNAL_CHECK_SECONDS = 0.1
_blocking = ContextVar("blocking", default=False)


class NoThreadError(UnsupportedError, RuntimeError):
    """The system would not start another thread."""


def without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits nothing but `in_thread`, which then blocks.

    The work still has its own thread, so that Ctrl-C need not wait for an engine.
    """
    token = _blocking.set(True)
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        _blocking.reset(token)
    raise AssertionError("the coroutine waited for an event loop")


async def in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Calls the function on a thread of its own, which neither the loop nor exit waits for.

    If the caller is cancelled, this returns at once and the thread finishes alone.
    """
    finished: threading.Event | asyncio.Event | trio.Event
    if _blocking.get():
        finished = threading.Event()
        announce: Callable[[], object] = finished.set
    else:
        loop = running_loop()
        finished = loops.new_event(loop)
        announce = functools.partial(loops.call_soon_from_any_thread(loop), finished.set)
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
            announce()

    thread = threading.Thread(target=work, args=(results, errors), name="asyncnnfw", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        if _blocking.get():  # Since Python 3.12, no thread starts from an `atexit` function.
            return function(*args)
        raise NoThreadError(f"{error}; raise the limit on threads or memory") from error
    try:
        if isinstance(finished, threading.Event):
            # A signal that comes just as this thread goes to sleep does not wake it.
            while not finished.wait(_SIGNAL_CHECK_SECONDS):
                pass
        else:
            await finished.wait()
        thread.join()  # This is quick: the thread has already done its work.
        if errors:
            raise errors.pop()
        return results.pop()
    finally:
        # A traceback keeps this frame, and must not keep a late result with it.
        del results, errors
