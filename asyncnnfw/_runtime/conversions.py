"""Converts large inputs on a thread, so that the event loop stays free."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.inputs import convert

_PIECE = 1 << 18  # A caller who cancels waits for at most so many elements.


class Conversion:
    """Converts one request's arrays. Those beyond `infos` are left as they are."""

    def __init__(
        self, arrays: Sequence[Array], infos: Sequence[TensorInfo], done: Callable[[], None]
    ) -> None:
        self.arrays = list(arrays)
        self.error: Exception | None = None
        self.done: Callable[[], None] | None = done
        self._infos = infos
        self._reading = threading.Lock()  # Held while the caller's memory is read.

    def stop(self) -> None:
        """Once this returns, the caller's memory is never read again."""
        self.done = None
        with self._reading:
            self.arrays = []

    def run(self) -> None:
        try:
            for i, (array, info) in enumerate(zip(self.arrays, self._infos, strict=False)):
                if info.dtype.hasobject or (array.dtype == info.dtype and array.flags.c_contiguous):
                    continue
                result = np.empty(array.shape, info.dtype)
                for source, target in _pieces(array, result):
                    with self._reading:
                        if self.done is None:
                            return
                        target[...] = convert(source, info, copy=False)
                self.arrays[i : i + 1] = [result]
        except Exception as error:
            self.error = error.with_traceback(None)

    def finish(self) -> None:
        if self.done:
            self.done()


def _pieces(source: Array, target: Array) -> Iterator[tuple[Array, Array]]:
    if source.size <= _PIECE:
        yield source, target
    elif step := _PIECE * len(source) // source.size:
        yield from (
            (source[i : i + step], target[i : i + step]) for i in range(0, len(source), step)
        )
    else:
        for pair in zip(source, target, strict=True):
            yield from _pieces(*pair)


class Work(Protocol):
    """`run` is called on the converter's thread, and then `finish` on the loop."""

    def run(self) -> None: ...
    def finish(self) -> None: ...


class Converter:
    """Runs conversions in order. It has a thread only while there are any."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self._call_soon = call_soon
        self._waiting: collections.deque[Work] = collections.deque()
        self._changed = threading.Condition()
        self._has_thread = False

    def add(self, conversion: Work) -> None:
        """Raises RuntimeError if no thread can be had."""
        with self._changed:
            if not self._has_thread:
                threading.Thread(target=self._work, name="asyncnnfw", daemon=True).start()
                self._has_thread = True
            self._waiting.append(conversion)
            self._changed.notify()

    def _work(self) -> None:
        while conversion := self._next():
            conversion.run()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._call_soon(conversion.finish)
            del conversion

    def _next(self) -> Work | None:
        with self._changed:
            # Starting a thread costs about as much as a conversion, so this one lingers.
            self._has_thread = bool(self._changed.wait_for(lambda: self._waiting, timeout=0.1))
            return self._waiting.popleft() if self._has_thread else None
