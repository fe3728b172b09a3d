"""Gives a request its span, its Server-Timing and its line in the log, on either protocol."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Self

from asyncnnfw import Outputs
from asyncnnfw._runtime import tracing
from asyncnnfw.serve._log import request_logger
from asyncnnfw.serve._peers import Address

TIMING = "server-timing"
"""A request that has a header of this name gets one in its response."""

_MAX_PATH, _MAX_MESSAGE = 200, 1000  # The log quotes so many characters.

current_observation: ContextVar["Observation | None"] = ContextVar("observation", default=None)


class Observation:
    """Watches one request. Its work must run in a `with` block of this, and then `end` it."""

    def __init__(self, method: str, path: str, client: Address | None, began: float) -> None:
        self.client, self.began = client, began
        self.wants_timing = False
        self.span = tracing.NO_SPAN
        self.figures: dict[str, tracing.Value] = {}
        self._method, self._path = method, path
        self._level, self._message = logging.INFO, ""

    def trace(self, protocol: str, headers: Mapping[str, str], is_hosted: bool = False) -> None:
        """`is_hosted` says that another server called us, and may have made a span of its own."""
        self.span = tracing.server_span("request", headers, monotonic() - self.began, is_hosted)
        self.span.set(protocol=protocol)

    def __enter__(self) -> Self:
        self._tokens = current_observation.set(self), tracing.reported.set(self.figures)
        self._block = self.span.current()
        self._block.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._block.__exit__(None, None, None)
        current_observation.reset(self._tokens[0])
        tracing.reported.reset(self._tokens[1])

    def note(self, outputs: Outputs) -> None:
        if self.wants_timing or request_logger.isEnabledFor(logging.INFO):
            self.figures.update(vars(outputs.timing))

    def fail(self, error: Exception, message: str, is_clients_fault: bool) -> None:
        self._level = logging.WARNING if is_clients_fault else logging.ERROR
        self._message = message[:_MAX_MESSAGE]
        if not is_clients_fault:  # OpenTelemetry's conventions leave the others to the client.
            self.span.fail(error)

    def server_timing(self) -> str:
        figures = self.figures | {"total": monotonic() - self.began}
        return ", ".join(
            f"{name};dur={1000 * value:.3f}" if type(value) is float else f'{name};desc="{value}"'
            for name, value in figures.items()
            if value is not None
        )

    def end(self, status: int | str, model: str | None) -> None:
        """`model` must be a name that the repository knows, and never just a client's text."""
        trace = self.span.trace_id
        self.span.set(status=status, model=model)
        self.span.end()
        if not request_logger.isEnabledFor(self._level):
            return
        figures = {
            "model": model,
            **self.figures,
            "total": monotonic() - self.began,
            "trace": trace,
        }
        shown = " ".join(
            f"{name}={1000 * value:.3f}ms" if type(value) is float else f"{name}={value}"
            for name, value in figures.items()
            if value is not None
        )
        request_logger.log(
            self._level,
            "%s %s %r %s %s%s",
            # Behind a proxy, a hosting server may have taken the address from a header.
            ascii(":".join(map(str, self.client[:2])))[1:-1] if self.client else "-",
            self._method,
            self._path[:_MAX_PATH],
            status,
            shown,
            f" error={self._message!r}" if self._message else "",
        )
