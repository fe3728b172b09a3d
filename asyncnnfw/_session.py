"""A session: one model, its pool of workers, and its life from open to close."""

import threading
import warnings
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, Literal

from asyncnnfw._errors import ClosedError
from asyncnnfw._options import (
    Batching,
    BatchPolicy,
    EngineName,
    Isolation,
    Options,
    Overflow,
    WantedShape,
)
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.opener import Closable, Opener, load_in_thread, name_of
from asyncnnfw._runtime.threads import NoThreadError, in_thread
from asyncnnfw._streaming import sequence
from asyncnnfw._streaming.endpoint import Endpoint
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.outputs import Outputs

if TYPE_CHECKING:
    from asyncnnfw._models.source import ModelLike
    from asyncnnfw._runtime.counters import Counters
    from asyncnnfw._runtime.pool import Pool
    from asyncnnfw._runtime.served import ServedModel
    from asyncnnfw._runtime.stats import Stats

_NEEDS_ASYNC_WITH = """a session needs `async with`, or else the blocking form of open_session:
    async with asyncnnfw.open_session(model) as session:
    with asyncnnfw.sync.open_session(model) as session:"""


class Session(Endpoint, Closable):
    """A model being served. Get one from `open_session`. Any loop or thread may use it."""

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH

    def __init__(self, served: "ServedModel", options: Options) -> None:
        self._served = served
        self._options = options
        self._lock = threading.RLock()  # Guards replacing `_served`, and the fields below.
        self._closed = False
        self._pools = [served.pool]  # The current one, and any that a reload has left draining.
        self._retired: list[Counters] = []  # The sum over those that have finished.
        self._reloads_begun = self._reload_in_place = 0

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._served.reader.infos

    @property
    def optional_inputs(self) -> tuple[TensorInfo, ...]:
        """Inputs that a request may give by name, or leave out."""
        return self._served.reader.optional.infos

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._served.outputs

    @property
    def engine(self) -> str:
        return self._served.engine

    @property
    def isolation(self) -> Literal["process", "thread"]:
        """Where the engine runs: in a worker process, or in this one."""
        return self._served.isolation

    @property
    def signatures(self) -> tuple[str, ...]:
        """The names that `signature=` takes for this file."""
        return self._served.signatures

    @property
    def batching(self) -> Batching:
        """How the device that batches most does so. `stats().devices` has each device's."""
        each = [setup.batching for setup in self._served.devices.values()]
        return max(each, key=lambda batching: (batching.enabled, batching.max_size))

    @property
    def closed(self) -> bool:
        return self._closed

    async def run(
        self, inputs: object, *, timeout: float | None = None, priority: int = 0
    ) -> Outputs:
        """Runs one request: an array, a list in the model's order, or a mapping by name.

        Leave the inputs unchanged until this returns or is cancelled. `timeout` is in seconds and
        includes any wait for room in the queue. A higher `priority` goes first.
        """
        call = self._served.pool.submit(inputs, timeout, priority, False)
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
        With `return_exceptions`, a request's error takes the place of its result, and the stream
        goes on. Leaving the block cancels what is left and closes the source.
        """
        from asyncnnfw._streaming import streams

        return streams.of_requests(self, source, ordered, prefetch, return_exceptions)

    def sequence(self, initial: object = None) -> sequence.Sequence:
        """Begins one caller's steps through a stateful model. Use `async with`.

        `initial` gives `state=` inputs by name, or all of them in order. Others start as zeros.
        """
        return sequence.Sequence(self, initial)

    def stats(self) -> "Stats":
        self._served.pool.check_process()
        with self._lock:
            counters = self._retired + [pool.counters() for pool in self._pools]
            return reduce(add, counters).snapshot(self._served.devices)

    async def reload(self, model: "ModelLike") -> None:
        """Swaps in a model with the same inputs and outputs, once it is verified and warm.

        Requests that were accepted earlier finish on the old model before this returns. If it
        raises, the old model goes on serving.
        """
        self._served.pool.check_process()
        with self._lock:
            if self._closed:
                raise ClosedError("the session is closed")
            turn = self._reloads_begun = self._reloads_begun + 1
        served = await _load(model, self._options)
        retiring = served.pool
        try:
            served.check_replaces(self._served)
            with self._lock:
                if self._closed:
                    raise ClosedError("the session was closed during the reload")
                # Of reloads that overlap, the one that began last stays.
                if turn > self._reload_in_place:
                    self._reload_in_place = turn
                    retiring, self._served = self._served.pool, served
                    retiring.successor = served.pool
                    self._pools.append(served.pool)
        finally:
            retiring.close(True)
        # The swap is done. If no thread can start to wait for the old pool, `aclose` will.
        with suppress(NoThreadError):
            await in_thread(self._retire, retiring)

    async def aclose(self, drain: bool = True) -> None:
        """Refuses new requests, lets accepted ones finish, and releases the engine.

        With `drain=False`, requests that have not started fail with ClosedError. If this call is
        cancelled, closing goes on in the background.
        """
        for pool in self._close(drain):
            await in_thread(pool.join)

    def __del__(self, warn: Any = warnings.warn) -> None:
        if not self._closed and not self._served.pool.inherited():
            self._served.pool.close(True)
            warn(f"unclosed {self!r}; use `async with` or aclose()", ResourceWarning, source=self)

    def __repr__(self) -> str:
        devices = ", ".join(self._served.devices)
        return f"<Session on {self.engine} ({devices}){', closed' * self._closed}>"

    def _close(self, drain: bool) -> list["Pool"]:
        if self._served.pool.inherited():
            return []
        with self._lock:
            self._closed = True
            pools = list(self._pools)
        for pool in pools:
            pool.close(drain)
        return pools

    def _retire(self, pool: "Pool") -> None:
        pool.join()
        with self._lock:
            if pool in self._pools:
                self._pools.remove(pool)
                self._retired = [reduce(add, self._retired, pool.counters())]


async def _load(model: "ModelLike", options: Options) -> "ServedModel":
    def load(job: Job) -> "ServedModel":
        # Imported on this thread, because that is slow enough to hold up a loop.
        from asyncnnfw._opening.open import open_model

        return open_model(model, options, job)

    served = await load_in_thread(load, model)
    served.pool.model_name = name_of(model)
    return served


class SessionOpener(Opener[Session]):
    """What `open_session` returns: await it, or enter it with `async with`."""

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH

    def __init__(self, model: "ModelLike", options: Options) -> None:
        async def open_session() -> Session:
            return Session(await _load(model, options), options)

        super().__init__(open_session())


def open_session(
    model: "ModelLike",
    *,
    engine: EngineName = "auto",
    device: str | Sequence[str] = "cpu",
    workers: int | None = None,
    threads: int | None = None,
    batching: bool | BatchPolicy = True,
    examples: Sequence[Any] | None = None,
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    max_queue_bytes: int = 1 << 30,
    signature: str | None = None,
    state: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    input_shapes: Mapping[str, WantedShape] | None = None,
    float_io: bool = False,
    engine_options: Mapping[str, object] | None = None,
    isolation: Isolation = "auto",
    max_run_seconds: float | None = None,
) -> SessionOpener:
    """Loads a model, finds out whether it can be batched, and starts its workers.

    Use it with `async with`, or await it and later await `session.aclose()`.

    Args:
        model: The path or the bytes of a TFLite, ONNX, circle or OpenVINO model. Or a name such
            as "hf://owner/name", or a Hugging Face folder. Or a function or a PyTorch module, which
            needs `examples`.
        engine: The library that runs it. "auto" takes the first that can.
        device: "cpu", "gpu", "npu", one such as "gpu:1", or a list of them that share one queue.
        workers: How many batches run at once on each device. By default, one for each CPU core, and
            one for each accelerator.
        threads: The threads of each run. By default a run uses the cores that it finds idle.
        batching: False runs each request by itself. A `BatchPolicy` sets limits, axes and padding.
        examples: Real requests, for the trials at open to use in place of made-up ones.
        max_queue: How many requests may wait for a worker.
        overflow: What a request does when the queue is full: "wait", or "reject", which raises
            `QueueFullError`.
        max_queue_bytes: How many bytes of input the queue may hold.
        signature: Which of a TFLite file's signatures to run. By default, the first.
        state: For `session.sequence()`, the input that each output is carried to, by name.
        outputs: The names of the outputs to compute. By default, all of them.
        input_shapes: New shapes for some inputs, by name. A size is a number, a range or None.
        float_io: Whether a quantized model takes and gives floats.
        engine_options: The engine's own settings, such as {"precision": "float16"}.
        isolation: "process" runs the engine in a worker process, where a crash fails one request.
            "thread" runs it in this process, with no guard. "auto" is "process" wherever the model
            allows that, which Python code does not.
        max_run_seconds: A run that lasts longer is ended, and the request at fault gets an
            `InferenceError`. It needs a worker process.
    """
    options = dict(locals())
    return SessionOpener(options.pop("model"), Options(**options))
