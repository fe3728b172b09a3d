"""Keeps PyTorch's exporter and our workers apart.

While it traces, the exporter patches torch.nn.Module for the whole process and swaps the module's
weights for fakes. A module that ran on another thread meanwhile would fail, or corrupt the trace.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager


class Tracing(ContextDecorator):
    """Any number of threads may be inside `with TRACING`, or one inside `TRACING.alone()`.

    A thread that is inside may enter again. As a decorator, it covers a whole function.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []  # A thread's id, for each time that it has entered.
        self._tracing = False

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._changed:
            while self._tracing and me not in self._inside:
                self._changed.wait()
            self._inside.append(me)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            if (me := threading.get_ident()) in self._inside:  # A fork empties the list.
                self._inside.remove(me)
            if self._tracing:
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._tracing)
            self._tracing = True
            self._changed.wait_for(lambda: not self._inside)
        try:
            yield
        finally:
            with self._changed:
                self._tracing = False
                self._changed.notify_all()


TRACING = Tracing()
os.register_at_fork(after_in_child=TRACING.reset)
