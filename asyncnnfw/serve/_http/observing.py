"""Begins an HTTP request's Observation, and counts and ends it with its response."""

from collections.abc import Awaitable, Iterable
from time import monotonic

from starlette.types import Message, Send

from asyncnnfw._runtime import tracing
from asyncnnfw.serve._http.errors import DISCONNECTED
from asyncnnfw.serve._observing import TIMING, Observation
from asyncnnfw.serve._peers import Address
from asyncnnfw.serve._responses import ResponseCounts

_TIMING = TIMING.encode()


def observe(
    method: str,
    path: str,
    headers: Iterable[tuple[bytes, bytes]],
    client: Address | None,
    began: float,
    is_hosted: bool,
) -> Observation:
    given = dict(headers)
    observation = Observation(method, path, client, began, _TIMING in given)
    # Probes and scrapes would fill the traces, so a GET has a span only if its client asks.
    if tracing.enabled() and (method == "POST" or b"traceparent" in given):
        text = {_ascii(name): _ascii(value) for name, value in given.items()}
        observation.trace("http", text, is_hosted)
    return observation


def _ascii(text: bytes) -> str:
    return text.decode("ascii", "backslashreplace")


class ObservedSend:
    """Stands for an ASGI `send`. It notes the response's status, and adds any Server-Timing."""

    def __init__(self, send: Send, observation: Observation) -> None:
        self._send, self._observation = send, observation
        self.status = 0

    def __call__(self, message: Message) -> Awaitable[None]:
        if "status" in message:
            self.status = message["status"]
            if self._observation.wants_timing:
                timing = _TIMING, self._observation.server_timing().encode()
                message = {**message, "headers": [*message.get("headers", ()), timing]}
        return self._send(message)

    def end(self, responses: ResponseCounts) -> None:
        status = self.status or DISCONNECTED
        responses.record(status, monotonic() - self._observation.began)
        self._observation.end(status, responses.model)
