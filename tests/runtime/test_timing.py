"""Where a request's time went: its timing, a deadline's state, and quantiles."""

import copy
import math
import pickle
import threading
from time import monotonic

import anyio
import numpy as np
import pytest
from support import onnx_models
from support.pools import FOREVER, gathering, open_slow, outcomes, quick, until, worker_held

import asyncnnfw.sync
from asyncnnfw import BatchPolicy, DeadlineError, Histogram, InputError, Outputs, open_session

pytestmark = pytest.mark.anyio

ROW = np.ones((1, 4), np.float32)


class Gate:
    """A model that returns its input, but first waits to be opened if that holds a 7."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, x):
        if (x == 7).any():
            self.entered.set()
            self.opened.wait()
        return x

    def session(self, **options):
        return open_session(self, examples=[ROW], workers=1, batching=False, **options)


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_timing_has_the_batch_and_adds_up_to_no_more_than_the_call(isolation):
    async with open_session(onnx_models.identity(), isolation=isolation, **gathering(4)) as session:
        began = monotonic()
        results = await outcomes(session, [ROW, ROW.repeat(2, 0), ROW])
        took, stats = monotonic() - began, session.stats()
    timings = [result.timing for result in results]
    assert {(each.batch_size, each.device) for each in timings} == {(4, "cpu")}
    assert sum(each.queued for each in timings) == pytest.approx(stats.queue_time.total)
    for each in timings:
        assert stats.compute_time.total <= each.computed < each.queued + each.computed < took


async def test_a_wait_is_queued_time_and_a_slow_run_is_computed_time():
    gate, timings = Gate(), {}

    async def run(value):
        timings[value] = (await session.run(ROW * value)).timing

    async with gate.session(max_queue=1) as session, anyio.create_task_group() as tasks:
        tasks.start_soon(run, 7)
        await until(gate.entered.is_set)
        tasks.start_soon(run, 1)
        tasks.start_soon(run, 2)  # One of these two waits for room.
        await until(lambda: session.stats().queued == 2)
        began = monotonic()
        await anyio.sleep(0.01)
        held = monotonic() - began
        gate.opened.set()
    assert min(timings[7].computed, timings[1].queued, timings[2].queued) >= held


async def test_a_request_that_is_split_has_its_largest_batch():
    policy = BatchPolicy(max_size=4)
    async with open_session(onnx_models.identity(), batching=policy, workers=2) as session:
        began = monotonic()
        timing = (await session.run(ROW.repeat(41, 0))).timing
        assert timing.queued + timing.computed < monotonic() - began
        assert timing.batch_size == session.stats().batch_size.quantile(1) <= 4


async def test_streams_and_sequences_have_timing():
    async with open_session(onnx_models.add((1, 4)), state={"y": "b"}) as session:
        async with session.stream([[ROW, ROW]]) as results:
            found = [result async for result in results]
        async with session.sequence() as sequence:
            found.append(await sequence.run(ROW))
            async with sequence.stream([ROW]) as results:
                found += [result async for result in results]
    assert [(each.timing.batch_size, each.timing.computed > 0) for each in found] == [(1, True)] * 3


async def test_a_step_counts_its_wait_for_earlier_steps():
    gate, timings = Gate(), []

    def step(x, total):
        return {"sum": gate(x) + total}

    async def run(value):
        timings.append((await sequence.run(ROW * value)).timing)

    options = {"examples": [[ROW, ROW]], "state": {"sum": "total"}, "batching": False}
    async with open_session(step, **options) as session, session.sequence([ROW]) as sequence:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run, 7)
            await until(gate.entered.is_set)
            tasks.start_soon(run, 1)
            await anyio.wait_all_tasks_blocked()
            began = monotonic()
            with pytest.raises(DeadlineError, match="queued behind") as late:
                await sequence.run(ROW, timeout=0.01)
            held = monotonic() - began
            gate.opened.set()
    assert late.value.state == "queued" and timings[1].queued >= held


def test_timing_survives_a_copy_and_a_pickle():
    with asyncnnfw.sync.open_session(onnx_models.identity()) as session:
        outputs = session.run(ROW)
    assert outputs.timing.batch_size == 1 and outputs.timing.computed > 0
    for again in copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)):
        assert again(outputs).timing == again(outputs.timing) == outputs.timing
        assert again(Outputs({"y": ROW})).timing is None


async def test_a_deadline_says_whether_there_was_room():
    async with open_slow(max_queue=1) as session, worker_held(session):
        async with anyio.create_task_group() as tasks:
            with pytest.raises(DeadlineError, match="queued for a worker") as queued:
                await session.run(quick(0), timeout=0.001)
            tasks.start_soon(session.run, quick(1))
            await until(lambda: session.stats().queued == 1)
            with pytest.raises(DeadlineError, match="waiting for room") as waiting:
                await session.run(quick(2), timeout=0.001)
            tasks.cancel_scope.cancel()
    assert (waiting.value.state, queued.value.state) == ("waiting", "queued")
    again = pickle.loads(pickle.dumps(waiting.value))
    assert (again.state, str(again)) == ("waiting", str(waiting.value))


async def test_a_deadline_says_that_the_request_was_running():
    async with open_slow() as session:
        timeout = 0.01
        while not session.stats().queue_time.count:  # A busy machine may be slow to start it.
            with pytest.raises(DeadlineError) as late:
                await session.run(FOREVER, timeout=(timeout := 2 * timeout))
    assert late.value.state == "running" and "running" in str(late.value)


def test_a_deadline_that_a_worker_finds_has_a_state_too():
    with asyncnnfw.sync.open_session(onnx_models.identity()) as session:
        for _ in range(20):  # Either the worker or the caller finds it first.
            with pytest.raises(DeadlineError, match="queued for a worker"):
                session.run(ROW, timeout=0)


async def test_quantiles_follow_the_values():
    async with open_session(onnx_models.identity(), **gathering(6)) as session:
        assert session.stats().queue_time.quantile(0.5) == 0
        queued = sorted([(await session.run(ROW.repeat(6, 0))).timing.queued for _ in range(100)])
        stats = session.stats()
    assert [stats.batch_size.quantile(q) for q in (0, 0.5, 0.99, 1)] == [6] * 4
    assert (stats.queue_time.quantile(0), stats.queue_time.quantile(1)) == (queued[0], queued[-1])
    for n in range(1, 101):
        assert (
            queued[n - 1] / 2 - 1e-6
            <= stats.queue_time.quantile(n / 100)
            <= 2 * queued[n - 1] + 1e-6
        )


def test_quantiles_of_a_histogram_from_an_earlier_release_use_its_bounds():
    histogram = Histogram((1, 2, math.inf), (0, 3, 1), 9)
    assert [histogram.quantile(q) for q in (0.25, 0.5, 0.75, 1)] == [1, 1.5, 2, 2]


@pytest.mark.parametrize("q", [-0.1, 99, math.nan, "0.5", None])
def test_a_quantile_is_from_0_to_1(q):
    with pytest.raises(InputError, match="from 0 to 1"):
        Histogram((1.0,), (1,), 1).quantile(q)
