"""Gives a request its span, its Server-Timing and its line in the log, on either protocol."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from time import monotonic

from asyncnnfw import Outputs
from asyncnnfw._runtime import tracing
from asyncnnfw.serve._log import request_logger
from asyncnnfw.serve._peers import Address

TIMING = "server-timing"
"""A request that has a header of this name gets one in its response."""

_MAX_PATH, _MAX_MESSAGE = 200, 1000  # The log quotes so many characters.

current_observation: ContextVar["Observation | None"] = ContextVar("observation", default=None)


class Observation:
    """Watches one request. Its work must run in a `with` block of this, and then `end` it.

    Most requests succeed with nothing that asks about them, so that case does as little as it can.
    """

    span = tracing.NO_SPAN
    _level, _message = logging.INFO, ""

    def __init__(
        self, method: str, path: str, client: Address | None, began: float, wants_timing: bool
    ) -> None:
        self.client, self.began, self.wants_timing = client, began, wants_timing
        self._method, self._path = method, path
        self._figures: dict[str, tracing.Value] = {}
        self._is_wanted = wants_timing or request_logger.isEnabledFor(logging.INFO)
        self._block: ExitStack | None = None

    def trace(self, protocol: str, headers: Mapping[str, str], is_hosted: bool = False) -> None:
        """`is_hosted` says that another server called us, and may have made a span of its own."""
        self._is_wanted = True
        self.span = tracing.server_span("request", headers, monotonic() - self.began, is_hosted)
        self.span.set(protocol=protocol)

    def __enter__(self) -> None:
        self._token = current_observation.set(self)
        if self._is_wanted:
            self._block = ExitStack()
            self._block.callback(tracing.reported.reset, tracing.reported.set(self._figures))
            self._block.enter_context(self.span.current())

    def __exit__(self, *_: object) -> None:
        if self._block:
            self._block.close()
        current_observation.reset(self._token)

    def note(self, outputs: Outputs) -> None:
        if self._is_wanted:
            self._figures.update(vars(outputs.timing))

    def fail(self, error: Exception, message: str, is_clients_fault: bool) -> None:
        self._level = logging.WARNING if is_clients_fault else logging.ERROR
        self._message = message[:_MAX_MESSAGE]
        if not is_clients_fault:  # OpenTelemetry's conventions leave the others to the client.
            self.span.fail(error)

    def server_timing(self) -> str:
        figures = self._figures | {"total": monotonic() - self.began}
        return ", ".join(
            f"{name};dur={1000 * value:.3f}" if type(value) is float else f'{name};desc="{value}"'
            for name, value in figures.items()
            if value is not None
        )

    def end(self, status: int | str, model: str | None) -> None:
        """`model` must be a name that the repository knows, and never just a client's text."""
        if not self._is_wanted and self._level == logging.INFO:
            return
        self.span.set(status=status, model=model)
        self.span.end()
        if not request_logger.isEnabledFor(self._level):
            return
        figures = {
            "model": model,
            **self._figures,
            "total": monotonic() - self.began,
            "trace": self.span.trace_id,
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
