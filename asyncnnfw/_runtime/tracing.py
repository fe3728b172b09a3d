"""Makes OpenTelemetry spans, once the application has set a tracer provider.

OpenTelemetry is never imported here unless the application has imported it. A span holds only
names and numbers that we choose. An exception's message may quote a user's data, so of an error
only the class is kept.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from asyncnnfw._errors import DeadlineError

if TYPE_CHECKING:
    from opentelemetry import trace

Value: TypeAlias = str | bool | int | float | None

reported: ContextVar[dict[str, Value] | None] = ContextVar("reported", default=None)
"""A server sets this to a dict, to learn where the time of a task's request went."""


def enabled() -> bool:
    """Whether a tracer provider is set. `is_traced` in calls.pyx asks the same, for less."""
    # The public `get_tracer_provider` reads the environment, which costs as much as a request.
    return getattr(sys.modules.get("opentelemetry.trace"), "_TRACER_PROVIDER", None) is not None


class Span:
    """A span that has begun. With no tracer provider, its methods do nothing.

    A `with` block makes it the current span, and ends it with the block's exception.
    """

    def __init__(self, span: "trace.Span | None") -> None:
        self._span = span
        self._ended = span is None

    def set(self, **attributes: Value) -> None:
        """Sets attributes, each under "asyncnnfw.". It leaves out those that are None."""
        if self._span is not None and not self._ended:
            self._span.set_attributes(_prefixed(attributes))

    def report(self, **figures: Value) -> None:
        """Sets attributes, and gives them to a server that listens, even with no provider."""
        self.set(**figures)
        if (listener := reported.get()) is not None:
            listener.update(figures)

    def current(self) -> AbstractContextManager[object]:
        """Makes it the parent of the spans that begin in a block. Do not `yield` in that block."""
        return nullcontext() if self._span is None else _as_current(self._span)

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts. What is not an Exception is taken for a cancellation."""
        if self._span is None or self._ended:
            return
        if isinstance(error, Exception):
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", type(error).__qualname__)
            self._span.set_status(StatusCode.ERROR)
            self.set(state=error.state if isinstance(error, DeadlineError) else None)
        elif error is not None:
            self.set(cancelled=True)
        self._ended = True
        self._span.end()

    def __enter__(self) -> Self:
        if self._span is not None:
            self._block = self.current()
            self._block.__enter__()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._span is not None:
            self._block.__exit__(None, None, None)
            self.end(error)


NO_SPAN = Span(None)


def span(name: str, /, **attributes: Value) -> Span:
    """Begins the span "asyncnnfw.<name>", under the current one."""
    if not enabled():
        return NO_SPAN
    return Span(tracer().start_span(f"asyncnnfw.{name}", attributes=_prefixed(attributes)))


def tracer() -> "trace.Tracer":
    from opentelemetry import trace

    return _tracer_of(trace.get_tracer_provider())


@functools.lru_cache(maxsize=1)
def _tracer_of(provider: "trace.TracerProvider") -> "trace.Tracer":
    return provider.get_tracer("asyncnnfw")


@contextmanager
def _as_current(span: "trace.Span") -> Iterator[None]:
    from opentelemetry import context, trace

    token = context.attach(trace.set_span_in_context(span))
    try:
        yield
    finally:
        context.detach(token)


def _prefixed(attributes: Mapping[str, Value]) -> dict[str, Any]:
    return {f"asyncnnfw.{key}": value for key, value in attributes.items() if value is not None}
