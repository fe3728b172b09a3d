"""A session's life, from open to close."""

import _thread
import contextlib
import os
import sys
import warnings
from collections.abc import Generator, Sequence
from typing import Any, Self

from asyncnnfw._options import require
from asyncnnfw.nnfw._compiler import Compiler
from asyncnnfw.nnfw._order import State
from asyncnnfw.nnfw._training import Training
from asyncnnfw.nnfw._values import PathLike


class Session(Compiler, Training):
    """An onert session. Use it with `async with`, or await it and later `await aclose()`.

    With a `path`, entering it loads that model and sets `backends`. `preflight=False` skips the
    trial in another process that turns a crash on a bad model into a ModelError.
    """

    __module__ = "asyncnnfw.nnfw"

    def __init__(
        self,
        path: PathLike | None = None,
        backends: str | Sequence[str] | None = None,
        *,
        preflight: bool = True,
    ) -> None:
        super().__init__(preflight)
        require(path is not None or backends is None, "backends", backends, "given with a path")
        self._opening = path, backends

    async def __aenter__(self) -> Self:
        self._check_open()
        path, backends = self._opening
        if path is not None and self._state is State.INITIALIZED:
            try:
                await self.load_model_from_path(path)
                if backends is not None:
                    self.set_available_backends(backends)
            except BaseException:
                self._close_in_background()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def aclose(self) -> None:
        """Waits for any run, and releases onert. If cancelled, it goes on in the background."""
        if self._process == os.getpid():
            await self._in_turn("aclose", self._release, closing=True)

    def __del__(self, warn: Any = warnings.warn) -> None:
        if self._process == os.getpid() and self.state not in (State.INITIALIZED, State.CLOSED):
            warn(f"unclosed {self!r}; use `async with` or aclose()", ResourceWarning, source=self)
            if not sys.is_finalizing():
                self._close_in_background()

    def __repr__(self) -> str:
        return f"<nnfw.Session, {self.state.value}>"

    def _close_in_background(self) -> None:
        def close() -> None:
            if self._job:
                self._job.done.wait()
            self._release()

        self._closed = True
        _thread.start_new_thread(close, ())  # Unlike Thread.start, this takes no lock.

    def _release(self) -> None:
        if self._state is State.RUNNING:
            with contextlib.suppress(BaseException):  # Nobody is left to hear of it.
                self._native.wait()
        self._state = State.CLOSED
        # In this order: onert first, then the kernels, arrays and files that it refers to.
        for name in "_native", "_model", "_ports", "_signatures", "_targets", "_expected":
            vars(self).pop(name, None)
        self._kernels.clear()
