import asyncio
import contextlib
import itertools

import anyio
import numpy as np
import pytest
from support import onnx_models
from support.pools import FOREVER, open_slow, quick, until, worker_held
from support.streams import Source, collect, nothing_left, number

import asyncnnfw
from asyncnnfw import ClosedError, InferenceError, InputError

pytestmark = pytest.mark.anyio


@pytest.fixture
async def session():
    async with open_slow(batching=False, workers=2) as session:
        yield session


async def asynchronously(items):
    for item in items:
        yield item


@pytest.mark.parametrize("form", [iter, list, asynchronously])
@pytest.mark.parametrize("length", [0, 1, 700])
async def test_results_come_in_order(session, form, length):
    results = await collect(session.stream(form(Source(length))))
    assert [number(outputs) for outputs in results] == list(range(length))


async def test_it_keeps_enough_in_flight_to_fill_batches():
    async with open_slow(batching=asyncnnfw.BatchPolicy(max_size=8)) as session:
        async with anyio.create_task_group() as tasks, worker_held(session):
            tasks.start_soon(collect, session.stream(Source(16)))
            await until(lambda: session.stats().queued == 16)
            before = session.stats().batches
        assert session.stats().completed == 16
        assert session.stats().batches - before <= 3  # With that of the held request.


async def test_unordered_results_pass_a_slow_one(session):
    async with session.stream(Source(50, {0: FOREVER}), ordered=False, prefetch=4) as results:
        pairs = [await anext(results) for _ in range(49)]
    assert [(position, number(outputs)) for position, outputs in pairs] == [
        (n, n) for n in range(1, 50)
    ]


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_result_comes_while_the_source_is_silent(session, ordered):
    send, receive = anyio.create_memory_object_stream(1)
    with send:
        async with session.stream(receive, ordered=ordered) as results:
            for n in range(3):
                await send.send(quick(n))
                result = await anext(results)
                assert number(result if ordered else result[1]) == n
        assert send.statistics().open_receive_streams == 0


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_slow_reader_slows_an_endless_source(session, ordered):
    source = Source()
    async with session.stream(source, ordered=ordered, prefetch=5) as results:
        for read in range(3):
            await until(lambda: session.stats().completed >= read + 5)  # noqa: B023
            await anyio.wait_all_tasks_blocked()
            assert source.pulled == read + 5
            await anext(results)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
async def test_the_source_may_refill_one_buffer(session, dtype):
    def refill(buffer):
        for n in range(300):
            buffer[:] = quick(n)
            yield {"x": buffer}

    results = await collect(session.stream(refill(np.zeros((1, 1), dtype))))
    assert [number(outputs) for outputs in results] == list(range(300))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(
    ("bad", "kind", "place"),
    [
        (np.array([[99]]), InferenceError, "the session"),
        (np.array([[0.5]]), InputError, "the session"),
        (KeyError("mine"), KeyError, "the source"),
    ],
)
async def test_an_error_comes_as_itself_after_earlier_results(bad, kind, place, ordered):
    def source():
        return Source(9, {n: bad if n == 5 else np.array([[n]]) for n in range(9)})

    def places(results):
        pairs = enumerate(results) if ordered else results
        return {n: y if isinstance(y, Exception) else y[0][0, 0, 0] // 4 for n, y in pairs}

    async with asyncnnfw.open_session(onnx_models.embedding()) as session:
        results = []
        with nothing_left(session), pytest.raises(kind) as caught:
            await collect(session.stream(source(), ordered=ordered), results)
        assert caught.value.__notes__[-1] == f"in {place}, on item 5 of the source"
        assert places(results).items() >= {n: n for n in range(5)}.items()
        assert len(results) == 5 or not ordered

        got = places(
            await collect(session.stream(source(), ordered=ordered, return_exceptions=True))
        )
        assert isinstance(got.pop(5), kind)
        assert got == {n: n for n in range(9) if n != 5}


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("way", ["break", "raise", "cancel"])
async def test_leaving_cancels_what_is_left_and_closes_the_source(session, ordered, way):
    source = Source(special=dict.fromkeys(range(1, 20), FOREVER))
    with nothing_left(session), contextlib.suppress(KeyError), anyio.CancelScope() as scope:
        async with session.stream(source, ordered=ordered, prefetch=10) as results:
            async for _ in results:
                if way == "break":
                    break
                if way == "raise":
                    raise KeyError
                scope.cancel()
    assert source.closed
    assert session.stats().cancelled == source.pulled - 1
    assert number(await session.run(quick(7))) == 7
    with pytest.raises(ClosedError, match="async with"):
        await anext(results)


async def test_a_source_is_closed_even_if_nothing_was_read(session):
    async with session.stream(source := Source()):
        pass
    assert source.closed


async def test_a_finished_source_stays_open_until_the_block_ends(session):
    async with session.stream(source := Source(2)) as results:
        assert len([outputs async for outputs in results]) == 2
        assert not source.closed
    assert source.closed


async def test_a_stream_can_be_the_source_of_another_through_a_generator(session):
    async def first():
        async with session.stream(source) as results:
            async for outputs in results:
                yield outputs

    source = Source()
    with nothing_left(session):
        async with session.stream(first(), prefetch=2) as results:
            assert [number(await anext(results)) for _ in range(3)] == [0, 1, 2]
    assert source.closed


async def test_a_cancelled_wait_loses_no_result(session):
    arrived = anyio.Event()

    async def late():
        await arrived.wait()
        yield quick(3)

    async with session.stream(late()) as results:
        with anyio.move_on_after(0.001):
            await anext(results)
        arrived.set()
        assert [number(outputs) async for outputs in results] == [3]


async def test_an_endless_stream_of_refused_items_leaves_the_loop_free(session):
    stream = session.stream(itertools.repeat("junk"), prefetch=10**9, return_exceptions=True)
    with anyio.move_on_after(0.02) as scope:
        await collect(stream)
    assert scope.cancelled_caught


async def test_closing_the_session_ends_a_stream_with_an_error(session):
    with pytest.raises(ClosedError):
        async with session.stream(Source()) as results:
            await session.aclose()
            async for _ in results:
                pass


async def test_a_stream_goes_on_across_a_reload(session):
    async with session.stream(Source(20), prefetch=4) as results:
        first = await anext(results)
        await session.reload(onnx_models.slow())
        assert [number(first)] + [number(outputs) async for outputs in results] == list(range(20))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [([], {"prefetch": 0}, "prefetch"), (3, {}, "iterable"), (asynchronously, {}, "call it")],
)
async def test_bad_arguments_are_refused_on_entry(session, source, options, message):
    stream = session.stream(source, **options)
    with pytest.raises(InputError, match=message):
        await collect(stream)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_on_asyncio_a_source_may_await_while_it_cleans_up(session):
    waiting, cleaned = asyncio.Event(), []

    async def silent():
        try:
            waiting.set()
            yield await asyncio.Future()
        finally:
            await asyncio.sleep(0.001)
            cleaned.append(True)

    with nothing_left(session):
        task = asyncio.create_task(collect(session.stream(silent())))
        await waiting.wait()
        while task.cancel():
            await asyncio.sleep(0)
    assert task.cancelled()
    assert cleaned


@pytest.mark.parametrize(
    ("way", "options", "most"),
    [
        ("ordered", {}, 4),
        ("unordered", {}, 4),
        ("pipeline", {}, 4),
        ("sequence", {}, 4),
        ("prefetch", {"max_queue_bytes": 48 << 20}, 6),
    ],
)
async def test_large_items_are_read_ahead_by_their_bytes(way, options, most):
    item, pulled = np.zeros((1, 2 << 20), np.float32), []
    source = (pulled.append(i) or item for i in range(12))
    model, options = onnx_models.identity(shape=["n", "size"]), options | {"batching": False}
    if way == "sequence":
        nodes = [onnx_models.node("Identity", *pair) for pair in (("x", "y"), ("old", "new"))]
        model = onnx_models.build(nodes, {"x": [1, "m"], "old": [1]}, {"y": [1, "m"], "new": [1]})
        options["state"] = {"new": "old"}
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        session = await enter(asyncnnfw.open_session(model, workers=1, **options))
        if way == "pipeline":
            stream = asyncnnfw.pipeline(source, session)
        elif way == "sequence":
            stream = (await enter(session.sequence())).stream(source)
        else:
            prefetch = 100 if way == "prefetch" else None
            stream = session.stream(source, ordered=way != "unordered", prefetch=prefetch)
        ahead = []
        async for _ in await enter(stream):
            await anyio.wait_all_tasks_blocked()
            ahead.append(len(pulled) - len(ahead) - 1)
    assert len(ahead) == 12 and 2 <= max(ahead) <= most


async def test_a_stream_that_is_not_entered_shows_the_right_form():
    async with open_slow() as session:
        with pytest.raises(TypeError, match=r"async with session\.stream\(source\) as results"):
            async for _ in session.stream([]):
                pass
        with pytest.raises(TypeError, match=r"async with session\.stream"):
            with session.stream([]):
                pass
        with pytest.raises(TypeError, match=r"async with pipeline\("):
            list(asyncnnfw.pipeline([], session))
