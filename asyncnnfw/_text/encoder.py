"""What embedders and rerankers share: a session, and feeding it a list of texts."""

import itertools
import math
import numbers
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypedDict

import anyio
import numpy as np

from asyncnnfw._errors import ClosedError, DeadlineError, InputError
from asyncnnfw._options import (
    Batching,
    BatchPolicy,
    EngineName,
    Isolation,
    Options,
    Overflow,
    WantedShape,
    require,
    require_one_of,
)
from asyncnnfw._runtime import tracing
from asyncnnfw._runtime.jobs import Job, run_job
from asyncnnfw._runtime.opener import Closable, load_in_thread, name_of
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw._session import Session, open_session
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.timing import Timing

if TYPE_CHECKING:
    from asyncnnfw._runtime.calls import Call
    from asyncnnfw._runtime.stats import Stats
    from asyncnnfw._text.loading import Loaded
    from asyncnnfw._text.template import Tokens

ModelName: TypeAlias = str | os.PathLike[str]
Precision: TypeAlias = Literal["float32", "int8"]
Tokenize: TypeAlias = Callable[[int, Sequence[Any]], Iterable["Tokens"]]
"""Takes the position of a portion in the caller's list, and the portion."""

# Tokenizing this much takes under a millisecond, which a thread would add to a lone caller's time.
_TEXTS_ON_LOOP, _CHARACTERS_ON_LOOP = 16, 2000
_PORTION_CHARACTERS = 20_000  # A cancelled list stops tokenizing after this many.
# For each worker, a list keeps so many tokens in flight. That fills one batch while another runs,
# and is all that another caller waits behind.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 256, 32_768


class SessionOptions(TypedDict, total=False):
    """The options of `open_session` that apply to a text model."""

    engine: EngineName
    device: str | Sequence[str]
    workers: int | None
    threads: int | None
    batching: bool | BatchPolicy
    max_queue: int
    overflow: Overflow
    max_queue_bytes: int
    input_shapes: Mapping[str, WantedShape] | None
    engine_options: Mapping[str, object] | None
    isolation: Isolation
    max_run_seconds: float | None


class Encoder(Closable):
    _RERANKS: bool

    def __init__(self, loaded: "Loaded", options: Options) -> None:
        served = loaded.served
        self._loaded, self._template = loaded, loaded.template
        self._session = Session(served, options)
        self._inputs = [(info.name, info.dtype) for info in served.reader.infos]
        self._workers = served.workers
        self._max_requests = max(min(served.capacity, options.max_queue // 2), 1)
        self._max_tokens = sum(
            setup.workers * (_CPU_TOKENS if name == "cpu" else _ACCELERATOR_TOKENS)
            for name, setup in served.devices.items()
        )
        self._lock = threading.RLock()  # Guards the two fields below.
        self._closed = False
        self._lists = 0  # The session stays open until these have been fed to it.
        self._fed = threading.Event()

    @classmethod
    async def _open(cls, model: ModelName, precision: Precision, given: SessionOptions) -> Self:
        require_one_of("precision", precision, Precision)
        known = SessionOptions.__annotations__
        if unknown := given.keys() - known.keys():
            raise InputError(
                f"a text model has no option {min(unknown)!r}; it has precision, {', '.join(known)}"
            )
        settings: dict[str, Any] = {**(open_session.__kwdefaults__ or {}), **given}
        options = Options(**settings)

        def load(job: Job) -> "Loaded":
            # Imported on this thread, because that is slow enough to hold up a loop.
            from asyncnnfw._text import loading

            return loading.load(model, cls._RERANKS, precision, options, job)

        loaded = await load_in_thread(load, model)
        loaded.served.pool.model_name = name_of(model)
        return cls(loaded, options)

    @property
    def max_length(self) -> int:
        """The most tokens that the model takes, counting its prompt and special tokens."""
        return self._template.max_length

    @property
    def batching(self) -> Batching:
        return self._session.batching

    @property
    def engine(self) -> str:
        return self._session.engine

    @property
    def isolation(self) -> Literal["process", "thread"]:
        """Where the engine runs: in a worker process, or in this one."""
        return self._session.isolation

    @property
    def closed(self) -> bool:
        return self._closed or self._session.closed

    def stats(self) -> "Stats":
        """The session's statistics, in which each text or passage is one request."""
        return self._session.stats()

    async def aclose(self, drain: bool = True) -> None:
        """Refuses new calls, lets those that have begun finish, and releases the engine.

        With `drain=False`, calls with texts that have not started fail with ClosedError. If this
        call is cancelled, closing goes on in the background.
        """
        self._close(drain)
        if not self._fed.is_set():
            await in_thread(self._fed.wait)
        await self._session.aclose(drain)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.engine}{', closed' * self.closed}>"

    def _close(self, drain: bool) -> None:
        with self._lock:
            self._closed = True
            if drain and self._lists and not served_model(self._session).pool.inherited():
                return
        self._session._close(drain)
        self._fed.set()

    async def _encode(
        self,
        items: Sequence[Any],
        tokenize: Tokenize,
        shared: int,
        timeout: float | None,
        priority: int,
    ) -> tuple[Array, int]:
        """Returns a row for each item, and the count of tokens.

        `shared` counts the characters that `tokenize` adds to each item. The whole list is
        tokenized first, so that nothing runs if any of it is wrong.
        """
        timed = timeout is None or (isinstance(timeout, numbers.Real) and not math.isnan(timeout))
        require(timed, "timeout", timeout, "seconds or None")
        due = None if timeout is None else time.monotonic() + timeout
        with self._lock:
            if self.closed:
                raise ClosedError(f"the {type(self).__name__.lower()} is closed")
            self._lists += 1
        try:
            name = served_model(self._session).pool.model_name
            with tracing.span("score" if self._RERANKS else "embed", model=name) as span:
                rows, order = await self._tokenize(items, tokenize, shared, due)
                return await self._feed(rows, order, due, priority, span)
        finally:
            with self._lock:
                self._lists -= 1
            if self._closed:
                self._close(drain=True)

    async def _tokenize(
        self, items: Sequence[Any], tokenize: Tokenize, shared: int, due: float | None
    ) -> tuple[list["Tokens"], Iterable[int]]:
        if len(items) <= _TEXTS_ON_LOOP and _is_short(items, shared):
            # One at a time, since a batch would wait for the tokenizer's own threads.
            rows = [row for i, item in enumerate(items) for row in tokenize(i, [item])]
            return rows, _longest_first(rows)
        with anyio.move_on_after(_left(due)):
            return await run_job(
                lambda job: _tokenized(items, tokenize, shared, job, self._session)
            )
        message = "the request timed out while it was running the tokenizer"
        raise DeadlineError(message, state="running")

    async def _feed(
        self,
        rows: Sequence["Tokens"],
        order: Iterable[int],
        due: float | None,
        priority: int,
        span: tracing.Span,
    ) -> tuple[Array, int]:
        results = np.empty((len(rows), self._loaded.size), np.float32)
        flying: deque[tuple[int, Call]] = deque()
        sent = received = 0  # In tokens.
        timings: list[Timing] = []
        began = time.monotonic()
        try:
            for i in itertools.chain(order, [None]):
                while flying and (i is None or self._is_enough(len(flying), sent - received)):
                    place, call = flying[0]
                    await call
                    outputs = call.outputs()
                    results[place] = outputs[0][0]
                    timings.append(outputs.timing)
                    received += len(rows[place].ids)
                    flying.popleft()
                if i is not None:
                    pool, request = served_model(self._session).pool, self._request(rows[i])
                    # The list has one span, as thousands would crowd out the rest of a trace.
                    flying.append((i, pool.submit_untraced(request, _left(due), priority, False)))
                    sent += len(rows[i].ids)
        finally:
            for _, call in flying:
                call.cancel()
        if timings:
            queued, largest = timings[0].queued, max(timings, key=lambda each: each.batch_size)
            figures: dict[str, tracing.Value] = {
                "queued": queued,
                "computed": time.monotonic() - began - queued,
                "batch_size": largest.batch_size,
                "device": largest.device,
            }
            span.set(**figures)
            tracing.report(**figures)
        return results, sent

    def _is_enough(self, requests: int, tokens: int) -> bool:
        full = requests > self._workers and tokens >= self._max_tokens
        return full or requests >= self._max_requests

    def _request(self, row: "Tokens") -> list[Array]:
        arrays = []
        for name, dtype in self._inputs:
            array = np.zeros((1, len(row.ids)), dtype)
            match name:
                case "input_ids":
                    array[0] = row.ids
                case "attention_mask":
                    array[0] = 1
                case "pooling_mask":
                    array[0, row.prompt_length :] = 1
                case "position_ids":
                    array[0] = np.arange(len(row.ids))
                case "token_type_ids" if row.types is not None:
                    array[0] = row.types
            arrays.append(array)
        return arrays


def files_of(model: Encoder) -> Sequence[Path]:
    """Lists the files that the model was read from."""
    return model._loaded.files


def listed(name: str, items: Any) -> list[Any]:
    """Copies a caller's list, which another thread may then read."""
    ordered = isinstance(items, Collection) and not isinstance(items, str | bytes | Mapping | Set)
    if not ordered or getattr(items, "ndim", 1) == 0:
        advice = "; put one text in a list" * isinstance(items, str)
        raise InputError(f"{name} must be a list of strings, got {type(items).__name__}{advice}")
    return list(items)


def _left(due: float | None) -> float | None:
    return None if due is None else due - time.monotonic()


def _characters(item: object) -> int:
    return len(item) if isinstance(item, str | list | tuple) else getattr(item, "size", 0)


def _is_short(items: Sequence[Any], shared: int) -> bool:
    return sum(map(_characters, items)) + shared * len(items) <= _CHARACTERS_ON_LOOP


def _longest_first(rows: Sequence["Tokens"]) -> Iterable[int]:
    """Texts of like length then share a batch, and need little padding."""
    return sorted(range(len(rows)), key=lambda i: -len(rows[i].ids))


def _tokenized(
    items: Sequence[Any], tokenize: Tokenize, shared: int, job: Job, session: Session
) -> tuple[list["Tokens"], Iterable[int]]:
    rows: list[Tokens] = []
    characters = 0
    for end, item in enumerate(items, 1):
        characters += _characters(item) + shared + 20  # Even an empty text takes some time.
        if characters >= _PORTION_CHARACTERS or end == len(items):
            job.check()
            if session.closed:
                raise ClosedError("the model was closed before these texts had started")
            rows += tokenize(len(rows), items[len(rows) : end])
            characters = 0
    return rows, _longest_first(rows)
