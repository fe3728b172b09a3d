"""A session: one model, its pool of workers, and its life from open to close."""

import threading
import warnings
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal, Self

from asyncnnfw._errors import ClosedError, ModelError
from asyncnnfw._options import Batching, BatchPolicy, Options
from asyncnnfw._outputs import Outputs
from asyncnnfw._streaming import sequence
from asyncnnfw._tensor_info import TensorInfo
from asyncnnfw._threads import in_thread

if TYPE_CHECKING:
    from asyncnnfw._batching.plan import Layout
    from asyncnnfw._calls import Call
    from asyncnnfw._inputs import InputReader
    from asyncnnfw._loading import Loaded
    from asyncnnfw._pool import Pool
    from asyncnnfw._source import ModelLike
    from asyncnnfw._stats import Counters, Stats


class Session:
    """A model being served. Get one from `open_session`. Any loop or thread may use it."""

    __module__ = "asyncnnfw"

    def __init__(self, loaded: "Loaded", options: Options) -> None:
        self._loaded = loaded
        self._pool = loaded.pool
        self._options = options
        self._lock = threading.RLock()  # Guards the two above, and the rest.
        self._closed = False
        self._pools = [loaded.pool]  # With those that a reload has left draining.
        self._retired: list[Counters] = []  # The sum over those that have finished.
        self._reloads_begun = self._reload_in_place = 0

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._loaded.reader.infos

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._loaded.outputs.infos

    @property
    def engine(self) -> str:
        return self._loaded.engine

    @property
    def signatures(self) -> tuple[str, ...]:
        """The names that `signature=` takes for this file."""
        return self._loaded.signatures

    @property
    def batching(self) -> Batching:
        """That of the device that batches most; `stats().devices` has each one's."""
        verdicts = [batching for *_, batching in self._loaded.setups.values()]
        return max(verdicts, key=lambda batching: (batching.enabled, batching.max_size))

    @property
    def closed(self) -> bool:
        return self._closed

    async def run(
        self, inputs: object, *, timeout: float | None = None, priority: int = 0
    ) -> Outputs:
        """Runs one request: an array, a list in the model's order, or a mapping by name.

        Leave the inputs unchanged until this returns or is cancelled. `timeout` is in seconds and
        includes any wait for room in the queue. Higher priorities go first.
        """
        call = self._pool.submit(inputs, timeout, priority, False)
        await call
        return call.outputs()

    def stream(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        prefetch: int | None = None,
        return_exceptions: bool = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Runs each request of the source, with up to `prefetch` in flight. Use `async with`.

        It yields Outputs in order, or with `ordered=False`, (position, Outputs) as they finish.
        Leaving the block cancels what is left and closes the source.
        """
        from asyncnnfw._streaming import build

        return build.stream(self, source, ordered, prefetch, return_exceptions)

    def sequence(self, initial: object = None) -> sequence.Sequence:
        """One caller's run of steps through a model opened with `state=`. Use `async with`.

        `initial` gives state inputs by name, or all of them in order. The rest start as zeros.
        """
        return sequence.Sequence(self, initial)

    def stats(self) -> "Stats":
        from asyncnnfw._stats import add, snapshot

        self._pool.check_process()
        with self._lock:
            counters = self._retired + [pool.counters() for pool in self._pools]
            return snapshot(reduce(add, counters), self._loaded.setups)

    async def reload(self, model: "ModelLike") -> None:
        """Swaps in a model with the same inputs and outputs, once it is verified and warm.

        Requests that were accepted earlier finish on the old model before this returns. If it
        raises, the old model goes on serving.
        """
        self._pool.check_process()
        with self._lock:
            if self._closed:
                raise ClosedError("the session is closed")
            turn = self._reloads_begun = self._reloads_begun + 1
        loaded = await _load(model, self._options)
        spare = loaded.pool
        try:
            before, after = self.inputs + self.outputs, loaded.reader.infos + loaded.outputs.infos
            if before != after or len(self.inputs) != len(loaded.reader.infos):
                raise ModelError(
                    f"reload needs the same inputs and outputs, {before}, got {after}; "
                    "open a new session for this model"
                )
            with self._lock:
                if self._closed:
                    raise ClosedError("the session was closed during the reload")
                # Of reloads that overlap, the one that began last stays.
                if turn > self._reload_in_place:
                    self._reload_in_place = turn
                    spare, self._pool, self._loaded = self._pool, loaded.pool, loaded
                    spare.successor = loaded.pool
                    self._pools.append(loaded.pool)
        finally:
            spare.close(True)
        await in_thread(self._retire, spare)

    async def aclose(self, drain: bool = True) -> None:
        """Refuses new requests, lets accepted ones finish, and releases the engine.

        With `drain=False`, requests that have not started fail with ClosedError. If this call is
        cancelled, closing goes on in the background.
        """
        for pool in self._close(drain):
            await in_thread(pool.join)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            await self.aclose()
        else:
            self._close(drain=False)  # Cancellation, Ctrl-C and exit do not wait for a backlog.

    def __del__(self, warn: Any = warnings.warn) -> None:
        if not self._closed and not self._pool.inherited():
            self._pool.close(True)
            warn(f"unclosed {self!r}; use `async with` or aclose()", ResourceWarning, source=self)

    def __repr__(self) -> str:
        devices = ", ".join(self._loaded.setups)
        return f"<Session on {self.engine} ({devices}){', closed' * self._closed}>"

    def _close(self, drain: bool) -> list["Pool"]:
        if self._pool.inherited():
            return []
        with self._lock:
            self._closed = True
            pools = list(self._pools)
        for pool in pools:
            pool.close(drain)
        return pools

    def _retire(self, pool: "Pool") -> None:
        from asyncnnfw._stats import add

        pool.join()
        with self._lock:
            if pool in self._pools:
                self._pools.remove(pool)
                self._retired = [reduce(add, self._retired, pool.counters())]

    # What streams and sequences build on.

    def _submit(
        self, inputs: object, timeout: float | None = None, priority: int = 0, copy: bool = False
    ) -> "Call":
        return self._pool.submit(inputs, timeout, priority, copy)

    @property
    def _state(self) -> Mapping[int, int]:
        return self._loaded.state

    @property
    def _reader(self) -> "InputReader":
        return self._loaded.reader

    @property
    def _layout(self) -> "Layout":
        return self._loaded.layout

    @property
    def _capacity(self) -> int:
        return self._loaded.capacity


async def _load(model: "ModelLike", options: Options) -> "Loaded":
    def load() -> "Loaded":
        from asyncnnfw import _loading  # Here, so that importing it blocks no loop.

        return _loading.load(model, options, abandoned)

    abandoned = threading.Event()
    try:
        return await in_thread(load)
    finally:
        abandoned.set()


class SessionOpener(Coroutine[Any, Any, Session]):
    """What `open_session` returns: await it, or enter it with `async with`."""

    __module__ = "asyncnnfw"

    def __init__(self, model: "ModelLike", options: Options) -> None:
        async def open_session() -> Session:
            return Session(await _load(model, options), options)

        self._opening = open_session()

    def send(self, value: Any, /) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, Session]:
        return self._opening.__await__()

    async def __aenter__(self) -> Session:
        self._session = await self._opening
        return self._session

    async def __aexit__(self, *error: Any) -> None:
        await self._session.__aexit__(*error)


def open_session(
    model: "ModelLike",
    *,
    engine: str = "auto",
    device: str | Sequence[str] = "cpu",
    workers: int | None = None,
    threads: int | None = None,
    batching: bool | BatchPolicy = True,
    max_queue: int = 1024,
    overflow: Literal["wait", "reject"] = "wait",
    max_queue_bytes: int = 1 << 30,
    signature: str | None = None,
    state: Mapping[str, str] | None = None,
    float_io: bool = False,
    engine_options: Mapping[str, object] | None = None,
) -> SessionOpener:
    """Loads a model, finds out whether it can be batched, and starts its workers.

    Use it with `async with`, or await it and later await `session.aclose()`. docs/api.md describes
    each option.
    """
    options = Options(
        engine=engine,
        device=device,
        workers=workers,
        threads=threads,
        batching=batching,
        max_queue=max_queue,
        overflow=overflow,
        max_queue_bytes=max_queue_bytes,
        signature=signature,
        state=state,
        float_io=float_io,
        engine_options=engine_options,
    )
    return SessionOpener(model, options)
