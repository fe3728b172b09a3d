import asyncio
import collections
import contextlib
import contextvars
import functools
import itertools
import sys
import threading

import anyio
import numpy as np
import pytest
from support.pools import open_slow, quick, until
from support.streams import Source, collect, nothing_left, number

from asyncnnfw import InputError, Stage, Tensor, pipeline

pytestmark = pytest.mark.anyio


@pytest.fixture
async def session():
    async with open_slow() as session:
        yield session


def plain(function):
    return function


def coroutine(function):
    async def stage(item):
        await anyio.lowlevel.checkpoint()
        return function(item)

    return stage


def generator(function):
    def stage(item):
        yield function(item)

    return stage


def async_generator(function):
    async def stage(item):
        yield function(item)

    return stage


def returning_a_coroutine(function):
    return lambda item: coroutine(function)(item)


def callable_object(function):
    return type("Object", (), {"__call__": staticmethod(coroutine(function))})()


def partial(function):
    return functools.partial(async_generator(function))


KINDS = [plain, coroutine, generator, async_generator, returning_a_coroutine]
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.parametrize("kind", [*KINDS, callable_object, partial])
async def test_functions_and_sessions_chain_in_order(session, kind):
    stages = Stage(kind(quick), concurrency=3), session, session, kind(number)
    with nothing_left(session):
        assert await collect(pipeline(range(40), *stages)) == list(range(40))


async def test_no_stages_and_no_items_are_fine(session):
    assert await collect(pipeline([None, 0])) == [None, 0]
    assert await collect(pipeline([], session, number)) == []


async def test_stages_run_at_once_on_threads_of_their_own():
    variable = contextvars.ContextVar("variable")
    variable.set("seen")
    together, threads = threading.Barrier(3, timeout=30), set()

    def meet_on(*items):
        def stage(item):
            if item in items:
                together.wait()
                threads.add((threading.current_thread(), variable.get()))
            return item

        return stage

    stream = pipeline(range(3), Stage(meet_on(1, 2), concurrency=2), meet_on(0))
    assert await collect(stream) == [0, 1, 2]
    assert [(thread.name, value) for thread, value in threads] == [("asyncnnfw stage", "seen")] * 3


async def test_a_concurrent_stage_keeps_its_limit_and_the_order():
    gates, running = [anyio.Event() for _ in range(6)], []

    async def stage(n):
        running.append(n)
        await gates[n].wait()
        return n

    async with pipeline(range(6), Stage(stage, concurrency=3)) as results:
        await anyio.wait_all_tasks_blocked()
        assert sorted(running) == [0, 1, 2]
        for gate in reversed(gates):
            gate.set()
            await anyio.wait_all_tasks_blocked()
        assert [n async for n in results] == list(range(6))


async def test_generators_fan_out_and_drop(session):
    def repeat(n):
        yield from [quick(n)] * (n % 3 * 5)

    async def odd(outputs):
        if number(outputs) % 2:
            yield number(outputs)

    results = await collect(pipeline(range(12), Stage(repeat, concurrency=4), session, odd))
    assert results == [n for n in range(12) for _ in range(n % 3 * 5) if n % 2]


async def test_a_slow_reader_slows_an_endless_source_and_an_endless_generator():
    made = itertools.count()

    async def endless(_):
        while True:
            yield next(made)

    async with pipeline(source := Source(), endless, coroutine(int)) as results:
        assert [await anext(results) for _ in range(20)] == list(range(20))
        await anyio.wait_all_tasks_blocked()
        assert source.pulled < 5
        assert next(made) < 30


async def test_stages_that_drop_everything_leave_the_loop_free(session):
    async def flood(outputs):
        while True:
            yield outputs

    async def drop(_):
        return
        yield

    with anyio.move_on_after(0.05) as scope:
        await collect(pipeline([quick(0)], session, flood, drop, drop))
    assert scope.cancelled_caught


Frame = collections.namedtuple("Frame", "name pixels")


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (np.asarray, bytes),
        (lambda view: view, bytes),
        (lambda view: view.obj, bytes),
        (lambda view: Tensor("x", view), bytes),
        (lambda view: collections.UserDict(x=view), lambda item: bytes(item["x"])),
        (lambda view: {"frames": [Frame("a", view)]}, lambda item: bytes(item["frames"][0].pixels)),
    ],
)
async def test_a_source_or_generator_may_refill_one_buffer(wrap, unwrap):
    def refill(_=None):
        buffer = memoryview(bytearray(1))
        for n in range(20):
            buffer[0] = n
            yield wrap(buffer)

    async def refill_asynchronously(_):
        for item in refill():
            yield item

    for stream in pipeline(refill()), pipeline([0], refill), pipeline([0], refill_asynchronously):
        assert [unwrap(item)[0] for item in await collect(stream)] == list(range(20))


async def test_an_item_with_no_array_is_passed_as_itself():
    item = {"names": ["a"]}
    assert (await collect(pipeline([item], plain)))[0] is item


def inverse(n):
    return 1 / (n - 3)


@each_kind
async def test_an_error_comes_as_itself_after_earlier_results(kind):
    seen, results, source = [], [], (n for n in itertools.count())
    stages = Stage(kind(inverse), concurrency=2), lambda y: seen.append(y) or y
    with nothing_left(), pytest.raises(ZeroDivisionError) as caught:
        await collect(pipeline(source, *stages), results)
    assert results == seen == [inverse(n) for n in range(3)]
    (note,) = caught.value.__notes__
    assert note == f"in stage 1 ({stages[0].function.__name__}), on item 3 of the source"
    assert source.gi_frame is None


@each_kind
async def test_returned_errors_keep_their_place_and_skip_later_stages(session, kind):
    source = Source(6, {1: KeyError("mine"), 4: "junk"})
    stream = pipeline(source, plain, session, number, kind(inverse), str, return_exceptions=True)
    kinds = [type(result) for result in await collect(stream)]
    assert kinds == [str, KeyError, str, ZeroDivisionError, InputError, str]


async def test_a_generator_that_fails_keeps_what_it_had_yielded():
    def stage(n):
        yield n
        raise KeyError(n)

    results = await collect(pipeline([1, 2], stage, return_exceptions=True))
    assert list(map(repr, results)) == ["1", "KeyError(1)", "2", "KeyError(2)"]


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
async def test_a_stage_cannot_end_the_results_by_accident(error):
    def stage(_):
        raise error

    with pytest.raises(RuntimeError, match="stage 1"):
        await collect(pipeline([1], stage))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stage_that_awaits_a_cancelled_future_fails_its_item():
    cancelled = asyncio.Future()
    cancelled.cancel()
    results = await collect(pipeline([1, 2], lambda _: cancelled, return_exceptions=True))
    assert [type(result) for result in results] == [asyncio.CancelledError] * 2


@pytest.mark.parametrize("error", [SystemExit(2), ExceptionGroup("mine", [KeyError()])])
async def test_the_readers_own_exception_passes_unchanged(error):
    with nothing_left(), pytest.raises(type(error)) as caught:
        async with pipeline(itertools.count(), str):
            try:
                sys.exit(1)
            except SystemExit as cause:
                raise error from cause
    assert caught.value is error
    assert caught.value.__cause__ is caught.value.__context__ is not None


@each_kind
async def test_nothing_is_left_after_a_cancellation_at_any_turn(session, kind):
    for turns in [*range(12), 20, 40, 80, 160]:
        source = Source()
        stream = pipeline(source, kind(np.copy), session, Stage(kind(number), concurrency=2))
        with nothing_left(session):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(collect, stream)
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
        assert source.closed


async def test_leaving_closes_generators_and_waits_for_threads():
    events, busy, leaving = [], threading.Event(), threading.Event()

    @contextlib.contextmanager
    def logged(name):
        try:
            yield
        finally:
            events.append((name, threading.current_thread().name))

    async def first(n):
        with logged("async"):
            while True:
                yield n

    def second(n):
        with logged("plain"):
            busy.set()
            leaving.wait(30)
            while True:
                yield n

    with nothing_left():
        async with pipeline([1], first, second):
            await until(busy.is_set)
            leaving.set()
    here = threading.current_thread().name
    assert sorted(events) == [("async", here), ("plain", "asyncnnfw stage")]


async def test_bad_arguments_say_what_is_wrong():
    with pytest.raises(InputError, match="overflow"):
        await collect(pipeline([], overflow="reject"))
    with pytest.raises(InputError, match="a stage must be"):
        await collect(pipeline([], [str]))
    with pytest.raises(InputError, match="concurrency"):
        Stage(str, concurrency=0)
