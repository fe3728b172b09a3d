"""A call that the opening thread can start early, and go on beside."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """Only one thread may use it. An executor's thread would hold up the interpreter's exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._outcome: Future[T] | None = None

    def start(self) -> None:
        """Does nothing the second time, or if no thread can be had."""
        if self._outcome is None:
            outcome: Future[T] = Future()
            thread = threading.Thread(None, self._run, "asyncnnfw", [outcome], daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._outcome = outcome

    def result(self) -> T:
        """Makes the call now, unless it was started."""
        outcome, self._outcome = self._outcome, None
        return self._function() if outcome is None else outcome.result()

    def abandon(self, dispose: Callable[[T], object]) -> None:
        """Waits for a call whose result was never taken, and disposes of that."""
        outcome, self._outcome = self._outcome, None
        if outcome is not None and outcome.exception() is None:
            dispose(outcome.result())

    def _run(self, outcome: "Future[T]") -> None:
        try:
            outcome.set_result(self._function())
        except BaseException as error:
            outcome.set_exception(error.with_traceback(None))
