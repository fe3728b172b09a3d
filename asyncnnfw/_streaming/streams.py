"""Checks the options of a session's stream or a pipeline, and lays out its buffers."""

from collections.abc import AsyncIterator
from typing import Any

from asyncnnfw._options import require, whole
from asyncnnfw._streaming.buffers import (
    FunctionCalls,
    Items,
    LiveRequests,
    Newest,
    Requests,
    UnorderedRequests,
)
from asyncnnfw._streaming.copies import snapshot
from asyncnnfw._streaming.endpoint import Endpoint
from asyncnnfw._streaming.ends import Results
from asyncnnfw._streaming.entering import StreamBlock
from asyncnnfw._streaming.flow import Flow
from asyncnnfw._streaming.sequence import Sequence
from asyncnnfw._streaming.stage import Stage

_SOURCE_AHEAD = 2  # Items between a pipeline's source and its first stage.


async def connect(
    source: object, stages: tuple[Any, ...], overflow: str, return_exceptions: bool
) -> AsyncIterator[Results]:
    require(overflow in ("wait", "drop_oldest"), "overflow", overflow, "'wait' or 'drop_oldest'")
    live = overflow == "drop_oldest"
    steps = [stage if isinstance(stage, Stage) else Stage(stage) for stage in stages]
    buffers = [_buffer(number, stage, live) for number, stage in enumerate(steps, 1)]
    first: Items | Requests
    if buffers and not live and isinstance(buffers[0], Requests):
        first = buffers[0]  # Submitting copies each item, so the source needs no buffer of its own.
        del steps[0], buffers[0]
    else:
        first = (Newest if live else Items)("the source", _SOURCE_AHEAD, snapshot)
    flow = Flow(source, first, return_exceptions)
    for stage, buffer in zip(steps, buffers, strict=True):
        if isinstance(buffer, FunctionCalls):
            work: Any = stage.function
            function = work.run if isinstance(work, Sequence) else work
            flow.add_function(buffer, function, stage.concurrency or 1, stage.carry)
        else:
            flow.add_requests(buffer)
    async with flow:
        yield Results(flow)


def of_requests(
    endpoint: Endpoint, source: object, ordered: bool, prefetch: int | None, return_exceptions: bool
) -> StreamBlock[Results]:
    async def steps() -> AsyncIterator[Results]:
        setup = "the session", None if prefetch is None else whole("prefetch", prefetch), endpoint
        requests = Requests(*setup) if ordered else UnorderedRequests(*setup, not return_exceptions)
        async with (flow := Flow(source, requests, return_exceptions)):
            yield Results(flow, ordered)

    return StreamBlock(steps(), "session.stream(source)")


def _buffer(number: int, stage: Stage, live: bool) -> Requests | FunctionCalls:
    work, count = stage.function, stage.concurrency
    if isinstance(work, Endpoint):
        kind = LiveRequests if live else Requests
        return kind(f"stage {number} (a session)", count, work, stage.carry)
    name = getattr(work, "__name__", type(work).__name__)
    return FunctionCalls(f"stage {number} ({name})", (count or 1) * (1 if live else 2))
