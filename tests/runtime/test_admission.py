"""Deadlines, priorities and overload."""

import asyncio
import contextlib
import time
import tracemalloc
import weakref

import anyio
import numpy as np
import pytest
from support import onnx_models
from support.pools import FOREVER, open_slow, outcomes, quick, until, worker_held

from asyncnnfw import DeadlineError, InputError, QueueFullError, open_session


@pytest.mark.anyio
async def test_a_deadline_is_heard_while_every_worker_is_busy():
    async with open_slow(max_queue=2) as session:
        async with worker_held(session):
            start = time.monotonic()
            results = await outcomes(session, [quick(i) for i in range(5)], timeout=0.02)
            assert time.monotonic() - start >= 0.02
            assert [type(result) for result in results] == [DeadlineError] * 5
            assert session.stats().queued == 0
        await session.run(quick(0), timeout=30)
        stats = session.stats()
    assert (stats.failed, stats.expired, stats.queue_time.count) == (5, 5, 2)


@pytest.mark.anyio
async def test_a_deadline_stops_a_run_under_way():
    async with open_slow() as session:
        for timeout in (0.01, 0, -1):
            with pytest.raises(DeadlineError):
                await session.run(FOREVER, timeout=timeout)
        assert (await session.run(quick(1), timeout=np.inf))[0] == quick(1)


@pytest.mark.asyncio
async def test_an_expired_request_lets_go_of_its_input_at_once():
    request = FOREVER.copy()
    reference = weakref.ref(request)
    async with open_slow() as session:
        with contextlib.suppress(DeadlineError):
            await session.run(request, timeout=0.01)
        del request
        assert reference() is None


@pytest.mark.asyncio
async def test_after_most_callers_leave_the_pool_has_its_full_capacity():
    async with open_slow(max_queue=1000, overflow="reject") as session:
        for leave in (True, False):
            async with worker_held(session):
                tasks = [asyncio.create_task(session.run(quick(i))) for i in range(1000)]
                await until(lambda: session.stats().queued == 1000)
                if leave:
                    for i in range(1000):
                        if i % 5:
                            tasks[i].cancel()
                    assert session.stats().queued == 200
            stayed = range(0, 1000, 5 if leave else 1)
            assert [(await tasks[i])[0] for i in stayed] == [quick(i) for i in stayed]
        assert session.stats().batch_size.total == 2 + 200 + 1000


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("max_queue", "expected"), [(10, [1, 4, 0, 3, 5, 2]), (1, [0, 1, 4, 3, 5, 2])]
)
async def test_priority_then_arrival_decides_the_order(max_queue, expected):
    order = []

    async def call(number, priority):
        await session.run(quick(number), priority=priority)
        order.append(number)

    async with open_slow(batching=False, max_queue=max_queue) as session:
        async with worker_held(session):
            calls = asyncio.gather(*(call(*pair) for pair in enumerate([0, 7, -1, 0, 7, 0])))
            await until(lambda: session.stats().queued == 6)
        await calls
    assert order == expected


@pytest.mark.anyio
@pytest.mark.parametrize("limit", [{"max_queue": 2}, {"max_queue_bytes": 8}])
async def test_a_full_queue_rejects_at_once(limit):
    async with open_slow(overflow="reject", **limit) as session:
        async with anyio.create_task_group() as tasks, worker_held(session):
            tasks.start_soon(outcomes, session, [quick(0), quick(1)])
            await until(lambda: session.stats().queued == 2)
            with pytest.raises(QueueFullError):
                await session.run(quick(2))
        assert (session.stats().rejected, session.stats().completed) == (1, 2)


@pytest.mark.asyncio
async def test_a_gather_of_100_000_calls_just_works():
    values = np.arange(400_000, dtype=np.float32).reshape(-1, 1, 4)
    async with open_session(onnx_models.identity()) as session:
        results = await asyncio.gather(*map(session.run, values))
    np.testing.assert_array_equal([y for (y,) in results], values)


@pytest.mark.anyio
async def test_requests_that_wait_for_room_are_converted_only_once_they_have_it():
    results = []
    large = np.full((100_000, 1), -1.0)

    async def callers():
        results.extend(await outcomes(session, [large] * 20 + [np.full((1, 1), 1e300)]))

    async with open_slow(batching=False, max_queue_bytes=400_000) as session:
        async with anyio.create_task_group() as tasks, worker_held(session):
            tracemalloc.start()
            tasks.start_soon(callers)
            await until(lambda: session.stats().queued >= 20)
            held = tracemalloc.take_snapshot().traces
            tracemalloc.stop()
    assert sum(trace.size == 400_000 for trace in held) == 1
    assert sorted(type(result).__name__ for result in results) == ["InputError"] + ["Outputs"] * 20


@pytest.mark.asyncio
async def test_a_request_larger_than_the_queue_is_refused():
    async with open_slow(max_queue_bytes=100) as session:
        with pytest.raises(InputError, match="104 bytes, more than max_queue_bytes=100"):
            await session.run(np.zeros((26, 1), np.float32))
