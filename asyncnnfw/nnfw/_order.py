"""Keeps a session's calls in order: one at a time, and each only in the states that allow it."""

import functools
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from asyncnnfw._errors import ClosedError, StateError
from asyncnnfw._runtime.threads import in_thread


# Pickles of version 0.1.0 name this module, so State must stay importable from it.
class State(Enum):
    __module__ = "asyncnnfw.nnfw"

    INITIALIZED = "initialized"
    MODEL_LOADED = "model loaded"
    PREPARED = "prepared"
    RUNNING = "running"
    FINISHED = "finished"
    PREPARED_FOR_TRAINING = "prepared for training"
    TRAINED = "trained"
    CLOSED = "closed"


READY = State.PREPARED, State.FINISHED
TRAINING = State.PREPARED_FOR_TRAINING, State.TRAINED
CONFIGURABLE = State.MODEL_LOADED, *READY
WITH_MODEL = *CONFIGURABLE, State.RUNNING, *TRAINING

_NEXT_STEP = {
    State.INITIALIZED: "load a model first",
    State.RUNNING: "await wait() first",
}

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound="Ordered")


@dataclass
class _Job:
    name: str
    done: threading.Event = field(default_factory=threading.Event)
    abandoned: bool = False
    """Its caller was cancelled. It still runs to its end, as onert cannot be interrupted."""
    error: BaseException | None = None


class Ordered:
    def __init__(self) -> None:
        self._state = State.INITIALIZED
        self._closed = False
        self._process = os.getpid()
        self._mutex = threading.RLock()  # Held through a plain call, and to begin a job.
        self._job: _Job | None = None  # The latest. Each waits for the one before it.
        self._abandoned: _Job | None = None  # For the job that is running, its predecessor if so.

    @property
    def state(self) -> State:
        return State.CLOSED if self._closed else self._state

    def _check_open(self) -> None:
        if self._process != os.getpid():
            raise StateError(
                "this session was made before a fork, and belongs to the parent; "
                "make one in each process, after forking"
            )
        if self._closed:
            raise ClosedError("the session is closed")

    def _check_state(self, name: str, states: Sequence[State]) -> None:
        if self._state not in states:
            allowed = " or ".join(repr(state.value) for state in states)
            step = _NEXT_STEP.get(self._state, "see the order of calls in docs/nnfw.md")
            raise StateError(
                f"{name} needs the state {allowed}, but the session's is "
                f"{self._state.value!r}; {step}"
            )

    def _check_idle(self, name: str, can_wait: bool) -> None:
        self._check_open()
        job = self._job
        if job and not job.done.is_set() and not (job.abandoned and can_wait):
            step = "it was cancelled, so await wait()" if job.abandoned else "await that"
            raise StateError(f"{name} was called while {job.name} is under way; {step} first")

    async def _in_turn(self, name: str, work: Callable[[], T], closing: bool = False) -> T:
        def perform() -> T:
            try:
                if previous:
                    previous.done.wait()
                self._abandoned = previous if previous and previous.abandoned else None
                return work()
            except BaseException as error:
                job.error = error
                raise
            finally:
                self._abandoned = None
                job.done.set()

        with self._mutex:
            if closing:
                self._closed = True
            else:
                self._check_idle(name, can_wait=True)
            previous, self._job = self._job, (job := _Job(name))
        try:
            return await in_thread(perform)
        except BaseException as error:
            if error is job.error:
                job.error = None  # Heard. Its traceback would keep the session alive.
            else:
                job.abandoned = True
            raise


class _Plain(Protocol):
    def __call__(
        self, method: Callable[Concatenate[S, P], T], /
    ) -> Callable[Concatenate[S, P], T]: ...


class _Blocking(Protocol):
    def __call__(
        self, method: Callable[Concatenate[S, P], T], /
    ) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]: ...


def plain(*states: State, only_reads: bool = False) -> _Plain:
    """A quick call. One that `only_reads` our own records may come during another call."""

    def decorate(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
        @functools.wraps(method)
        def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
            self._check_open()
            with self._mutex:
                if not only_reads:
                    self._check_idle(method.__name__, can_wait=False)
                self._check_state(method.__name__, states)
                return method(self, *args, **kwargs)

        return call

    return decorate


def blocking(*states: State) -> _Blocking:
    """Turns a call that can take long into a coroutine, which runs it on a thread."""

    def decorate(
        method: Callable[Concatenate[S, P], T],
    ) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
        @functools.wraps(method)
        async def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
            def work() -> T:
                self._check_state(method.__name__, states)
                return method(self, *args, **kwargs)

            self._check_open()
            return await self._in_turn(method.__name__, work)

        return call

    return decorate
