"""Serves the user's own async functions as models."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import anyio
import numpy as np

from asyncnnfw import (
    DeadlineError,
    Error,
    InferenceError,
    InputError,
    Outputs,
    QueueFullError,
    TensorInfo,
)
from asyncnnfw._tensors.dtypes import Array, is_text
from asyncnnfw._tensors.inputs import InputReader
from asyncnnfw._tensors.lists import TensorList

MAX_CALLS = 1024

Handler = Callable[[dict[str, Array], Mapping[str, Any]], Awaitable[Any]]

log = logging.getLogger("asyncnnfw")


def _reader(kind: str, infos: Sequence[TensorInfo]) -> InputReader:
    return InputReader(TensorList(kind, infos, [""] * len(infos)), [None] * len(infos), False)


def _each(convert: Callable[[Any], object], array: Array) -> Array:
    return np.fromiter(map(convert, array.flat), object, array.size).reshape(array.shape)


def _as_bytes(item: str | bytes) -> bytes:
    return item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item


def _as_str(item: str | bytes) -> str:
    return item if isinstance(item, str) else item.decode("utf-8", "surrogateescape")


def _cancels_this_call(error: BaseException) -> bool:
    """Tells whether our own task was cancelled, and not just a future that it awaited."""
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return bool(task and task.cancelling())


class Function:
    """Calls `handler(inputs, models)`, and checks its inputs and its result."""

    def __init__(
        self,
        name: str,
        handler: Handler,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        models: Mapping[str, Any],
        max_calls: int = MAX_CALLS,
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._name, self._handler, self._models = name, handler, models
        self._input_reader = _reader("input", inputs)
        self._output_reader = _reader("output", outputs)
        self._max_calls = max_calls
        self._calls: set[anyio.Event] = set()

    async def run(self, inputs: Mapping[str, Array], *, timeout: float | None = None) -> Outputs:
        if len(self._calls) >= self._max_calls:
            raise QueueFullError(
                f"function {self._name!r} has its limit of {self._max_calls} calls under way"
            )
        # BYTES are always bytes to the function, whether they came as JSON or as binary data.
        arrays = _read(self._input_reader, inputs, _as_bytes)
        self._calls.add(ended := anyio.Event())
        try:
            with anyio.move_on_after(timeout):
                return self._outputs(await self._call(arrays))
            message = f"function {self._name!r} was still running after {timeout:g} s"
            raise DeadlineError(message, state="running")
        finally:
            self._calls.remove(ended)
            ended.set()

    def calls_under_way(self) -> list[anyio.Event]:
        """Returns an event for each running call, which is set when that call ends."""
        return list(self._calls)

    async def _call(self, arrays: dict[str, Array]) -> object:
        try:
            return await self._handler(arrays, self._models)
        except (Exception, SystemExit, asyncio.CancelledError) as raised:
            if _cancels_this_call(raised):
                raise
            error: BaseException = raised
            while isinstance(error, ExceptionGroup):  # The function used a task group.
                error = error.exceptions[0]
            if isinstance(error, Error):
                raise error from None
            # The message may hold what clients should not see, so only the log gets it.
            log.error("function %r failed", self._name, exc_info=raised)
            raise InferenceError(
                f"function {self._name!r} raised {type(error).__name__}; see the server's log"
            ) from None

    def _outputs(self, result: object) -> Outputs:
        try:
            if not isinstance(result, Mapping | Outputs):
                raise InputError(f"it must be a mapping by name, got {type(result).__name__}")
            if missing := [info.name for info in self.outputs if info.name not in result]:
                raise InputError(f"it lacks {missing}")
            declared = {info.name: result[info.name] for info in self.outputs}
            return Outputs(_read(self._output_reader, declared, _as_str))
        except InputError as error:
            fault = str(error).replace("input ", "output ", 1)
            raise InferenceError(
                f"the result of function {self._name!r} is not as declared: {fault}"
            ) from None


def _read(
    reader: InputReader, values: Mapping[str, object], text: Callable[[Any], object]
) -> dict[str, Array]:
    """Copies the values as their declared types and shapes, and applies `text` to each string."""
    arrays = map(reader.array, range(len(reader.infos)), reader.by_position(values))
    return {
        info.name: _each(text, array) if is_text(info.dtype) else array
        for info, array in zip(reader.infos, arrays, strict=True)
    }
