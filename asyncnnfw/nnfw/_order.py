"""Keeps a session's calls in order: one at a time, and each only in the states that allow it."""

import _thread
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ParamSpec, TypeVar

from asyncnnfw._errors import ClosedError, StateError
from asyncnnfw._runtime.threads import in_thread


# Pickles of version 0.1.0 name this module, so State must stay importable from it.
class State(Enum):
    """Where a session is in the order of calls. A call in the wrong state raises StateError."""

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


@dataclass
class _Turn:
    """One blocking call, from when it is accepted until it has ended or been withdrawn."""

    name: str
    previous: "_Turn | None"
    """The turn to wait for. It is dropped when this one begins, or turns would pile up."""
    claim: threading.Lock = field(default_factory=threading.Lock)
    """The thread takes this to run the call, or else the caller does to withdraw it."""
    done: threading.Event = field(default_factory=threading.Event)
    abandoned: bool = False
    """Its caller was cancelled. It still runs to its end, as onert cannot be interrupted."""
    withdrawn: bool = False
    """Its thread did not start, so it will never run."""
    error: BaseException | None = None

    def wait(self) -> None:
        self.done.wait()
        if self.withdrawn and self.previous:
            self.previous.wait()


class CallOrder:
    """Owns a session's state, and decides when each call may run.

    At most one call at a time may change the session, so its other parts need no locks. A quick
    call holds `mutex` throughout. A blocking call takes a turn, which begins when the turn before
    it has ended, and other calls are refused meanwhile. There are three exceptions: a close, and
    a blocking call after a cancelled one, wait in line, and a call that only reads goes ahead.

    Every turn ends. One whose thread cannot start is withdrawn, and leaves no trace.
    """

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        # The call in progress sees and changes this, even if a close is waiting behind it.
        self.state = State.INITIALIZED
        self._closed = False
        self._process = os.getpid()
        self._latest: _Turn | None = None
        self._abandoned: _Turn | None = None  # The turn before the running one, if abandoned.

    @property
    def public_state(self) -> State:
        return State.CLOSED if self._closed else self.state

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def check_open(self) -> None:
        if self.is_inherited:
            raise StateError(
                "this session was made before a fork, and belongs to the parent; "
                "make one in each process, after forking"
            )
        if self._closed:
            raise ClosedError("the session is closed")

    def check_state(self, name: str, states: Sequence[State]) -> None:
        if self.state not in states:
            allowed = " or ".join(repr(state.value) for state in states)
            step = _NEXT_STEP.get(self.state, "see the order of calls in docs/nnfw.md")
            raise StateError(
                f"{name} needs the state {allowed}, but the session's is "
                f"{self.state.value!r}; {step}"
            )

    def check_idle(self, name: str, can_wait: bool) -> None:
        """Refuses a call during another, unless that was cancelled and this one `can_wait`."""
        self.check_open()
        turn = self._latest
        if turn and not turn.done.is_set() and not (turn.abandoned and can_wait):
            step = "it was cancelled, so await wait()" if turn.abandoned else "await that"
            raise StateError(f"{name} was called while {turn.name} is under way; {step} first")

    def collect_abandoned(self) -> None:
        """Raises the error, if any, of the cancelled call that came just before this one."""
        if not self._abandoned:
            raise StateError("wait needs a run to wait for; await run_async() first")
        if self._abandoned.error:
            raise self._abandoned.error

    async def in_turn(self, name: str, work: Callable[[], T], closing: bool = False) -> T:
        """Calls `work` on a thread, once every earlier call has ended."""

        def perform() -> T:
            if not turn.claim.acquire(blocking=False):
                raise StateError(f"{name} was withdrawn")  # Its caller has left with another error.
            try:
                previous, turn.previous = turn.previous, None
                if previous:
                    previous.wait()
                self._abandoned = previous if previous and previous.abandoned else None
                return work()
            except BaseException as error:
                turn.error = error
                raise
            finally:
                self._abandoned = None
                turn.done.set()

        with self.mutex:
            was_closed = self._closed
            if closing:
                self._closed = True
            else:
                self.check_idle(name, can_wait=True)
            self._latest = turn = _Turn(name, self._latest)
        try:
            return await in_thread(perform)
        except BaseException as error:
            # A cancellation is none of these, and comes only after the thread has started.
            failed = isinstance(error, Exception | KeyboardInterrupt | SystemExit)
            if failed and turn.claim.acquire(blocking=False):
                self._withdraw(turn, was_closed)
            elif error is turn.error:
                # The caller has the error now. Kept here, its traceback would hold the session.
                turn.error = None
            else:
                turn.abandoned = True
            raise

    def close_in_background(self, release: Callable[[], None]) -> None:
        """Refuses all later calls, and calls `release` on a thread once earlier ones have ended."""

        def close() -> None:
            if self._latest:
                self._latest.wait()
            release()

        self._closed = True
        # A finalizer calls this, so it must take no lock, and Thread.start takes one. If no thread
        # can start, the session's parts are freed with it, unless a run is still using them.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(close, ())

    def _withdraw(self, turn: _Turn, was_closed: bool) -> None:
        with self.mutex:
            turn.withdrawn = True
            turn.done.set()
            if self._latest is turn:  # Otherwise another thread has asked for a close since.
                self._closed = was_closed
            while self._latest and self._latest.withdrawn:
                self._latest = self._latest.previous


def quick(*states: State, only_reads: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Marks a method that runs on its caller's thread, in one of these states.

    One that `only_reads` our own records never reaches onert, so it may come during another call.
    """

    def decorate(method: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> T:
            order = self._order
            order.check_open()  # Before the mutex, which a forked child may have inherited locked.
            with order.mutex:
                if not only_reads:
                    order.check_idle(method.__name__, can_wait=False)
                order.check_state(method.__name__, states)
                return method(self, *args, **kwargs)

        return call

    return decorate


def blocking(*states: State) -> Callable[[Callable[P, T]], Callable[P, Coroutine[Any, Any, T]]]:
    """Turns a method that can take long into a coroutine, which runs it on a thread."""

    def decorate(method: Callable[..., T]) -> Callable[..., Any]:
        @functools.wraps(method)
        async def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            def work() -> T:
                self._order.check_state(method.__name__, states)
                return method(self, *args, **kwargs)

            self._order.check_open()
            return await self._order.in_turn(method.__name__, work)

        return call

    return decorate
