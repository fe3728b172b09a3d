"""A long, blocking job that runs off the loop, reports its progress, and can be cancelled."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

from asyncnnfw._errors import ClosedError
from asyncnnfw._runtime.threads import in_thread

T = TypeVar("T")
Watcher: TypeAlias = Callable[[str, int, int | None], object]
"""Takes a step's description, how much of it is done, and its total if that is known."""

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


class Job:
    def __init__(self, watcher: Watcher | None = None) -> None:
        self.abandoned = threading.Event()
        self._watcher, self._step = watcher, ""

    def check(self) -> None:
        """Raises if the task has been cancelled. Nobody sees that error."""
        if self.abandoned.is_set():
            raise ClosedError("the job was cancelled")

    def step(self, description: str, done: int = 0, total: int | None = None) -> None:
        self.check()
        if description != self._step:
            self._step = description
            logging.getLogger("asyncnnfw").info("%s", description)
        if self._watcher:
            self._watcher(description, done, total)


async def run_job(function: Callable[[Job], T]) -> T:
    """If cancelled, this returns at once, and the function ends at its next step."""
    job = Job(_watcher.get())
    try:
        return await in_thread(function, job)
    finally:
        job.abandoned.set()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Jobs that begin in this context call the watcher, on their own threads."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
