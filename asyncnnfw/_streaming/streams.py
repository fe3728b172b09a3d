"""Checks the options of a session's or a sequence's stream, and lays out its buffer."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from asyncnnfw._options import whole
from asyncnnfw._streaming.buffers import Requests, StepInputs, UnorderedRequests
from asyncnnfw._streaming.endpoint import Endpoint
from asyncnnfw._streaming.ends import Results, Steps
from asyncnnfw._streaming.entering import entered_as
from asyncnnfw._streaming.flow import Flow


@entered_as("session.stream(source)")
async def of_requests(
    endpoint: Endpoint, source: object, ordered: bool, prefetch: int | None, return_exceptions: bool
) -> AsyncIterator[Results]:
    setup = "the session", _limit(prefetch), endpoint
    requests = Requests(*setup) if ordered else UnorderedRequests(*setup, not return_exceptions)
    async with (flow := Flow(source, requests, return_exceptions)):
        yield Results(flow, ordered)


@entered_as("sequence.stream(source)")
async def of_steps(
    endpoint: Endpoint,
    copy: Callable[[Any], object],
    step: Callable[[Any], Awaitable[object]],
    source: object,
    ordered: bool,
    prefetch: int | None,
    return_exceptions: bool,
) -> AsyncIterator[Results]:
    """`copy` takes each item as it is read, and `step` takes the copy once its result is wanted."""
    items = StepInputs("the sequence", _limit(prefetch), copy, endpoint)
    async with (flow := Flow(source, items, return_exceptions)):
        yield Steps(flow, ordered, step)


def _limit(prefetch: int | None) -> int | None:
    return None if prefetch is None else whole("prefetch", prefetch)
