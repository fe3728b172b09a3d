"""Keeps PyTorch's exporter and our workers apart.

While it traces, the exporter patches torch.nn.Module for the whole process and swaps the module's
weights for fakes. A module that ran on another thread meanwhile would fail, or corrupt the trace.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Tracing:
    """Any number of threads may be inside `with TRACING`, or one inside `TRACING.alone()`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self._tracing = False

    def __enter__(self) -> None:
        with self._changed:
            while self._tracing:
                self._changed.wait()
            self._running += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._running -= 1
            if self._tracing:
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._tracing)
            self._tracing = True
            self._changed.wait_for(lambda: self._running <= 0)
        try:
            yield
        finally:
            with self._changed:
                self._tracing = False
                self._changed.notify_all()


TRACING = Tracing()
os.register_at_fork(after_in_child=TRACING.reset)
