"""Lays out a session's stream."""

from collections.abc import AsyncIterator

from asyncnnfw._options import whole
from asyncnnfw._streaming.buffers import Requests, UnorderedRequests
from asyncnnfw._streaming.endpoint import Endpoint
from asyncnnfw._streaming.ends import Results
from asyncnnfw._streaming.entering import StreamBlock
from asyncnnfw._streaming.flow import Flow
from asyncnnfw._streaming.sources import read_into


def of_requests(
    endpoint: Endpoint, source: object, ordered: bool, prefetch: int | None, return_exceptions: bool
) -> StreamBlock[Results]:
    async def steps() -> AsyncIterator[Results]:
        setup = "the session", None if prefetch is None else whole("prefetch", prefetch), endpoint
        requests = (Requests if ordered else UnorderedRequests)(*setup)
        read_into(flow := Flow(return_exceptions), source, requests)
        async with flow:
            yield Results(flow, requests, ordered)

    return StreamBlock(steps(), "session.stream(source)")
