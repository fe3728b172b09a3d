import itertools
from array import array
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import NamedTuple, TypeVar

import anyio
import numpy as np

Request = TypeVar("Request")


class Load(NamedTuple):
    requests_per_second: float
    p50: float  # seconds
    p99: float


async def measure(
    call: Callable[[Request], Awaitable[object]],
    requests: Sequence[Request],
    callers: int,
    seconds: float,
) -> Load:
    """Runs tasks that each await one call after another, taking the requests in turn.

    Every caller finishes at least one call. Calls under way when the time is up are awaited and
    counted, with their time. The first error stops all callers and is raised as it is.
    """
    turns = itertools.cycle(requests)
    latencies = array("d")
    start = now = 0.0  # Starting and ending the tasks stays off the clock.

    async def caller() -> None:
        nonlocal start, now
        sent = perf_counter()
        start = start or sent
        for request in turns:
            await call(request)
            now = perf_counter()
            latencies.append(now - sent)
            if now >= start + seconds:
                return
            sent = now

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(callers):
                tasks.start_soon(caller)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    p50, p99 = np.percentile(latencies, [50, 99])
    return Load(len(latencies) / (now - start), float(p50), float(p99))
