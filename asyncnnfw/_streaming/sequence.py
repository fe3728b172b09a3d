import functools
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from asyncnnfw._errors import ClosedError, DeadlineError, InputError, StateError
from asyncnnfw._options import whole
from asyncnnfw._runtime import tracing
from asyncnnfw._streaming.endpoint import Endpoint, served_model
from asyncnnfw._streaming.entering import StreamBlock
from asyncnnfw._tensors.dtypes import Array, is_text
from asyncnnfw._tensors.interface import Values
from asyncnnfw._tensors.outputs import Outputs

if TYPE_CHECKING:
    from asyncnnfw._runtime.served import ServedModel

_NOT_OPEN = "the sequence is not open; use it inside its `async with` block"


class Sequence:
    """Carries a model's state from each step to the next. Get one from `Session.sequence`."""

    __module__ = "asyncnnfw"

    def __init__(self, endpoint: Endpoint, initial: object) -> None:
        self._endpoint = endpoint
        self._given = initial
        self._entered = self._open = False
        self._initial: dict[int, Array] = {}
        # It is keyed by input position. A step replaces the dict, and never writes to its arrays.
        self._state: dict[int, Array] = {}
        self._hidden: tuple[Array, ...] = ()  # Empty until a step has ended.
        self._integers: dict[int, tuple[int, Array]] = {}

    async def __aenter__(self) -> Self:
        import anyio

        if self._entered:
            raise StateError("a sequence is entered once; call session.sequence() for another")
        if self._endpoint.closed:
            raise ClosedError("the session is closed")
        served = served_model(self._endpoint)
        self._initial = _initial_state(served, self._given)
        inputs = enumerate(served.reader.infos)
        self._fed = {info.name: i for i, info in inputs if i not in self._initial}
        self._carried = tuple(served.state.items())
        self._turn = anyio.Semaphore(1)
        self._entered = self._open = True
        self.reset()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False

    async def run(
        self, inputs: object, *, timeout: float | None = None, priority: int = 0
    ) -> Outputs:
        """Runs a step, after any that were begun earlier. Leave the state out of `inputs`.

        A step that fails or is cancelled leaves the state as it was. `timeout` is in seconds and
        includes the wait for earlier steps. A higher `priority` goes first.
        """
        return await self._step(self._request(inputs), timeout, priority)

    def stream(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        prefetch: int | None = None,
        return_exceptions: bool = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Runs a step for each item of `source`, when its result is asked for. Use `async with`.

        It yields Outputs, or with `ordered=False`, (position, Outputs). Up to `prefetch` items are
        read ahead. With `return_exceptions`, a step's error is yielded and not raised.
        """
        from asyncnnfw._streaming.buffers import StepInputs
        from asyncnnfw._streaming.ends import Steps
        from asyncnnfw._streaming.flow import Flow

        async def steps() -> AsyncIterator[Steps]:
            limit = None if prefetch is None else whole("prefetch", prefetch)
            copy = functools.partial(self._request, copy=True)
            items = StepInputs("the sequence", limit, copy, self._endpoint)
            async with (flow := Flow(source, items, return_exceptions)):
                yield Steps(flow, ordered, self._step)

        return StreamBlock(steps(), "sequence.stream(source)")

    def reset(self) -> None:
        """Goes back to the initial state. A step that is running now will not change it."""
        self._state, self._hidden = dict(self._initial), ()

    def _request(self, inputs: Any, copy: bool = False) -> list[Any]:
        """Returns the inputs in the model's order, with None in the state's places."""
        if not self._open:
            raise ClosedError(_NOT_OPEN)
        if request := self._usual_request(inputs, copy):
            return request
        reader = served_model(self._endpoint).reader
        request = reader.by_position(inputs, self._initial)
        if copy:
            for i in self._fed.values():
                request[i] = reader.array(i, request[i])
            if isinstance(request, Values):
                optional = reader.optional
                request.optional = {
                    name: optional.array(optional.position(name), value)
                    for name, value in request.optional.items()
                }
        return request

    def _usual_request(self, inputs: Any, copy: bool) -> list[Any] | None:
        """A short cut for arrays and integers: the reader would add a third to a Silero step."""
        if type(inputs) is np.ndarray:
            inputs = (inputs,)
        if type(inputs) not in (list, tuple, dict) or len(inputs) != len(self._fed):
            return None
        values = map(inputs.get, self._fed) if type(inputs) is dict else inputs
        request: list[Any] = [None] * (len(inputs) + len(self._initial))
        for i, value in zip(self._fed.values(), values):  # noqa: B905 (checked above)
            if type(value) is np.ndarray:
                request[i] = value.copy() if copy else value
            elif type(value) is int:  # Such as a sample rate, which is the same in every step.
                if (last := self._integers.get(i)) is None or last[0] != value:
                    array = served_model(self._endpoint).reader.array(i, value)
                    last = self._integers[i] = value, array
                request[i] = last[1]
            else:
                return None
        return request

    async def _step(
        self, request: list[Any], timeout: float | None = None, priority: int = 0
    ) -> Outputs:
        waited = 0.0
        if self._turn.value:
            self._turn.acquire_nowait()
        else:
            waited = await self._wait_for_turn(timeout)
            timeout = None if timeout is None else timeout - waited
        try:
            if not self._open:
                raise ClosedError(_NOT_OPEN)
            before = self._state
            for position, array in before.items():
                request[position] = array
            if self._hidden:
                request = request if isinstance(request, Values) else Values(request)
                request.state = self._hidden
            call = served_model(self._endpoint).pool.submit(request, timeout, priority, False)
            call.waited = waited
            await call
            outputs = call.outputs()
            if self._state is before:
                self._state = {position: outputs[i].copy() for i, position in self._carried}
                self._hidden = call.state or ()
            return outputs
        finally:
            self._turn.release()

    async def _wait_for_turn(self, timeout: float | None) -> float:
        """Returns the seconds that it waited."""
        import anyio

        start = monotonic()
        with anyio.move_on_after(timeout):
            await self._turn.acquire()
            return monotonic() - start
        with tracing.span("run", model=served_model(self._endpoint).pool.model_name) as span:
            span.set(queued=monotonic() - start)
            message = "the step timed out while it was queued behind earlier steps of its sequence"
            raise DeadlineError(message, state="queued")


def _initial_state(served: "ServedModel", initial: object) -> dict[int, Array]:
    reader, positions = served.reader, sorted(served.state.values())
    if not positions and not reader.interface.state:
        raise StateError(
            "the session carries no state; open it with state={'output name': 'input name'}"
        )
    if initial is None or isinstance(initial, Mapping):
        given = {reader.position(name): value for name, value in (initial or {}).items()}
        fits = given.keys() <= set(positions)
    else:
        values = initial if isinstance(initial, list | tuple) else [initial]
        given = dict(zip(positions, values, strict=False))
        fits = len(values) == len(positions)
    if not fits and not positions:
        raise InputError("the model's state is hidden, so it cannot be given; leave initial out")
    if not fits:
        raise InputError(
            f"initial holds only the state, {reader.names(positions)}: "
            "give any of those by name, or all of them in that order"
        )
    return {i: reader.array(i, given[i]) if i in given else _zeros(served, i) for i in positions}


def _zeros(served: "ServedModel", position: int) -> Array:
    info, axes = served.layout.inputs[position], served.layout.input_axes
    dynamic = [axis for axis, size in enumerate(info.shape) if size is None]
    # A lone dynamic axis holds the rows, even where no BatchPolicy says so, unless the model is
    # fixed at one row. Any other is a length, such as a cache's, and a guess would change results.
    one_row = all(
        axis is None or tensor.shape[axis] == 1
        for tensor, axis in zip(served.layout.inputs, axes, strict=True)
    )
    info = served.reader.infos[position]
    if (
        info.shape is None
        or len(dynamic) > 1
        or (dynamic and one_row and axes[position] is not None)
    ):
        raise InputError(
            f"state {info.name!r} has shape {info.shape}, so the size of its zeros is unknown; "
            f"give it as sequence(initial={{{info.name!r}: ...}})"
        )
    zero = info.zero_point if info.is_quantized and info.dtype.kind != "f" else 0
    return np.full(
        [1 if size is None else size for size in info.shape],
        "" if is_text(info.dtype) else zero,
        info.dtype,
    )
