"""Sends a server's log to standard error, without ever holding the server up."""

import contextlib
import io
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

from asyncnnfw.serve._log import harmless

_MAX_WAITING = 4096
_SECONDS_AT_EXIT = 2


class _Stderr(io.StringIO):
    """Writes from a thread, as a full pipe or a paused terminal would otherwise stop the loop."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0

    def write(self, text: str) -> int:
        if sys.stderr is None:  # It was closed at the start, so a socket may have its number.
            return 0
        if sys.stderr is not sys.__stderr__:  # A progress bar has it, and makes room for the text.
            return sys.stderr.write(text)
        if self._waiting.qsize() >= _MAX_WAITING:
            self._dropped += text.count("\n")
        else:
            self._note_dropped()
            self._waiting.put(text)
        return len(text)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        writer = threading.Thread(target=self._pass_on, name="asyncnnfw log", daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._note_dropped()
            self._waiting.put(None)
            writer.join(_SECONDS_AT_EXIT)

    def _note_dropped(self) -> None:
        dropped, self._dropped = self._dropped, 0
        if dropped:
            self._waiting.put(f"asyncnnfw: {dropped} lines were dropped, as nothing read them\n")

    def _pass_on(self) -> None:
        """It bypasses `sys.stderr`, whose lock Python needs at exit, when this may be stuck."""
        texts: list[str | None] = []
        while None not in texts:
            texts = [self._waiting.get() for _ in range(self._waiting.qsize() or 1)]
            data = memoryview("".join(filter(None, texts)).encode(errors="backslashreplace"))
            with contextlib.suppress(OSError):  # A server outlives its terminal.
                while data:
                    data = data[os.write(2, data) :]


stderr = _Stderr()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # The server's own tracebacks come marked, and would otherwise be marked twice.
        return harmless(super().format(record).replace("\n  | ", "\n"))


@contextlib.contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    """Also takes other packages' warnings, unless a function's module gives them a handler."""
    handler = logging.StreamHandler(stderr)
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("asyncnnfw")
    before = ours.level, ours.propagate, logging.lastResort
    ours.setLevel(level.upper())
    ours.addHandler(handler)
    ours.propagate, logging.lastResort = False, handler
    try:
        with stderr.running():
            yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(before[0])
        ours.propagate, logging.lastResort = before[1:]
