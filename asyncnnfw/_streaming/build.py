"""Checks the options of a stream or a pipeline, and lays out its buffers."""

import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from asyncnnfw._buffers import (
    Items,
    Jobs,
    LiveRequests,
    Newest,
    Requests,
    UnorderedRequests,
)
from asyncnnfw._ends import Results, Steps
from asyncnnfw._options import require, whole
from asyncnnfw._session import Session
from asyncnnfw._streaming.copies import snapshot
from asyncnnfw._streaming.flow import Flow
from asyncnnfw._streaming.pipeline import Stage
from asyncnnfw._streaming.sequence import Sequence

_SOURCE_AHEAD = 2  # Items between a pipeline's source and its first stage.
_STEPS_AHEAD = 16


@asynccontextmanager
async def stream(
    target: Session | Sequence,
    source: object,
    ordered: bool,
    prefetch: int | None,
    return_exceptions: bool,
) -> AsyncIterator[Results]:
    if prefetch is not None:
        prefetch = whole("prefetch", prefetch)
    if isinstance(target, Session):
        setup = "the session", prefetch or target._capacity, target
        requests = Requests(*setup) if ordered else UnorderedRequests(*setup, not return_exceptions)
        flow = Flow(source, requests, return_exceptions)
        results = Results(flow, ordered)
    else:
        copy = functools.partial(target._request, copy=True)
        steps = Items("the sequence", prefetch or _STEPS_AHEAD, copy)
        flow = Flow(source, steps, return_exceptions)
        results = Steps(flow, ordered, target)
    async with flow:
        yield results


@asynccontextmanager
async def pipeline(
    source: object, stages: tuple[Any, ...], overflow: str, return_exceptions: bool
) -> AsyncIterator[Results]:
    require(overflow in ("wait", "drop_oldest"), "overflow", overflow, "'wait' or 'drop_oldest'")
    live = overflow == "drop_oldest"
    steps = [stage if isinstance(stage, Stage) else Stage(stage) for stage in stages]
    buffers = [_buffer(number, stage, live) for number, stage in enumerate(steps, 1)]
    first: Items | Requests
    if buffers and not live and isinstance(buffers[0], Requests):
        first = buffers[0]  # Submitting is itself the copy.
        del steps[0], buffers[0]
    else:
        first = (Newest if live else Items)("the source", _SOURCE_AHEAD, snapshot)
    flow = Flow(source, first, return_exceptions)
    for stage, buffer in zip(steps, buffers, strict=True):
        if isinstance(buffer, Jobs):
            target: Any = stage.function
            function = target.run if isinstance(target, Sequence) else target
            flow.add_function(buffer, function, stage.concurrency or 1)
        else:
            flow.add_requests(buffer)
    async with flow:
        yield Results(flow)


def _buffer(number: int, stage: Stage, live: bool) -> Requests | Jobs:
    target, count = stage.function, stage.concurrency
    if isinstance(target, Session):
        kind = LiveRequests if live else Requests
        return kind(f"stage {number} (a session)", count or target._capacity, target)
    name = getattr(target, "__name__", type(target).__name__)
    return Jobs(f"stage {number} ({name})", (count or 1) * (1 if live else 2))
