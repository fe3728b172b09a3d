import contextlib
import functools

import anyio
import numpy as np
import pytest
from support import onnx_models
from support.needs import corpus
from support.onnx_models import node
from support.pools import until
from support.streams import collect, nothing_left

import asyncnnfw
from asyncnnfw import (
    BatchPolicy,
    ClosedError,
    DeadlineError,
    InferenceError,
    InputError,
    StateError,
)

pytestmark = pytest.mark.anyio


def adder(shape=("n", 1)):
    """The state gains x, which must be under 10."""
    nodes = [node("Gather", "table x", "step"), node("Add", "total step", "next")]
    inputs = {"total": list(shape), "x": (np.int64, [shape[0], 1])}
    table = {"table": np.arange(10, dtype=np.float32)}
    return onnx_models.build(nodes, inputs, {"next": list(shape)}, table)


def open_adder(shape=("n", 1), **options):
    return asyncnnfw.open_session(adder(shape), state={"next": "total"}, **options)


def open_stalled():
    """A lone step waits in the queue until another request fills its batch."""
    return open_adder(batching=BatchPolicy(max_size=2, max_delay=60), workers=1)


async def release(session):
    await until(lambda: session.stats().queued == 1)
    await session.run([[[0.0]], [[0]]])


def x(value):
    return np.array([[value]])


async def add(sequence, value, **options):
    return (await sequence.run(x(value), **options))[0].item()


@pytest.fixture
async def session():
    async with open_adder() as session:
        yield session


async def test_each_sequence_has_its_own_state(session):
    async with session.sequence() as a, session.sequence({"total": [[100]]}) as b:
        assert [await add(s, n) for n in (1, 2) for s in (a, b)] == [1, 101, 3, 103]
        a.reset()
        b.reset()
        assert (await a.run({"x": x(1)}))["next"] == 1
        assert (await b.run([[[1]]]))["next"] == 101


async def test_the_state_shares_no_memory_with_the_caller(session):
    initial = np.ones((1, 1), np.float32)
    async with session.sequence(initial) as sequence:
        initial[:] = 50
        (await sequence.run(x(1)))[0][:] = 50
        assert await add(sequence, 1) == 3


async def test_concurrent_steps_run_in_the_order_that_they_began(session):
    totals = []

    async def step():
        turn = len(totals)
        totals.append(None)
        totals[turn] = await add(sequence, 1)

    async with session.sequence() as sequence, anyio.create_task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(step)
    assert totals == list(range(1, 51))


async def test_a_failed_step_leaves_the_state(session):
    async with session.sequence() as sequence:
        await add(sequence, 2)
        for bad, kind in [(x(99), InferenceError), (x(0.5), InputError)]:
            with pytest.raises(kind):
                await sequence.run(bad)
        with pytest.raises(InputError, match="carried as state"):
            await sequence.run({"x": x(1), "total": [[0]]})
        assert await add(sequence, 1) == 3


async def test_a_cancelled_or_late_step_leaves_the_state():
    async with open_stalled() as session, session.sequence() as sequence:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(add, sequence, 5)
            await until(lambda: session.stats().queued == 1)
            with pytest.raises(DeadlineError, match="earlier steps"):
                await add(sequence, 6, timeout=0.001)
            tasks.cancel_scope.cancel()
        with pytest.raises(DeadlineError):
            await add(sequence, 7, timeout=0.001)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(release, session)
            assert await add(sequence, 1) == 1


async def test_a_step_in_flight_does_not_undo_a_reset():
    async with open_stalled() as session, session.sequence() as sequence:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(add, sequence, 5)
            await until(lambda: session.stats().queued == 1)
            sequence.reset()
            await release(session)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(release, session)
            assert await add(sequence, 1) == 1


async def test_the_state_outlasts_a_reload(session):
    async with session.sequence() as sequence:
        await add(sequence, 2)
        await session.reload(adder())
        assert await add(sequence, 1) == 3


@pytest.mark.parametrize("buffer", [x(0), np.int8([[0]]).data], ids=["array", "memoryview"])
async def test_a_stream_of_steps_may_refill_one_buffer(session, buffer):
    def source():
        for n in range(40):
            buffer[0, 0] = n % 10
            yield buffer

    async with session.sequence() as sequence:
        results = await collect(sequence.stream(source()))
    assert [outputs[0].item() for outputs in results] == list(np.cumsum(np.arange(40) % 10))


async def test_the_state_never_outruns_the_reader_of_a_stream(session):
    async with session.sequence() as sequence:
        with nothing_left(session):
            async with sequence.stream([x(1)] * 100) as results:
                assert [(await anext(results))[0] for _ in range(3)] == [1, 2, 3]
                sequence.reset()
                assert (await anext(results))[0] == 1
        assert await add(sequence, 1) == 2


async def test_a_stream_of_steps_goes_on_past_an_error_only_if_asked(session):
    source = [x(1), x(99), x(1)]
    async with session.sequence() as sequence:
        with pytest.raises(InferenceError, match="in the sequence, on item 1"):
            await collect(sequence.stream(source))
        first, error, last = await collect(sequence.stream(source, return_exceptions=True))
    assert (first[0], type(error), last[0]) == (2, InferenceError, 3)


async def test_a_cancelled_wait_in_a_stream_loses_no_step():
    async with open_stalled() as session, session.sequence() as sequence:
        stream = sequence.stream([x(4)])
        async with stream as results, anyio.create_task_group() as tasks:
            async with anyio.create_task_group() as impatient:
                impatient.start_soon(results.__anext__)
                await until(lambda: session.stats().queued == 1)
                impatient.cancel_scope.cancel()
            tasks.start_soon(release, session)
            assert (await anext(results))[0] == 4


async def test_a_sequence_is_a_stage(session):
    async with session.sequence() as sequence:
        stream = asyncnnfw.pipeline(range(5), x, sequence, lambda outputs: outputs[0].item())
        assert await collect(stream) == [0, 1, 3, 6, 10]
        with pytest.raises(InputError, match="1 for a sequence"):
            asyncnnfw.Stage(sequence, concurrency=2)


@pytest.mark.parametrize("initial", [{"x": x(1)}, {"totl": 0}, [], np.zeros((1, 2))])
async def test_a_bad_initial_state_is_refused_on_entry(session, initial):
    sequence = session.sequence(initial)
    with pytest.raises(InputError, match="total"):
        await sequence.__aenter__()


@pytest.mark.parametrize("shape", [("n", "length"), (1, "length")])
async def test_a_state_of_unknown_length_must_be_given(shape):
    async with open_adder(shape) as session:
        with pytest.raises(InputError, match="initial="):
            await session.sequence().__aenter__()
        async with session.sequence(np.zeros((1, 3))) as sequence:
            assert (await sequence.run(x(2)))[0].tolist() == [[2, 2, 2]]


async def test_a_sequence_needs_state_and_its_block(session):
    async with asyncnnfw.open_session(adder()) as stateless:
        with pytest.raises(StateError, match="state="):
            await stateless.sequence().__aenter__()
    async with session.sequence() as sequence:
        pass
    with pytest.raises(ClosedError, match="async with"):
        await add(sequence, 1)


async def check_interleaved(session, streams, carried):
    """Runs all the streams at once, and compares each with a run that carries state by hand."""
    results = [[] for _ in streams]
    async with contextlib.AsyncExitStack() as stack, anyio.create_task_group() as tasks:
        for steps, into in zip(streams, results, strict=True):
            sequence = await stack.enter_async_context(session.sequence())
            tasks.start_soon(collect, sequence.stream(steps), into)
    stats = session.stats()
    for steps, got in zip(streams, results, strict=True):
        state = np.zeros_like(got[0][1])
        for step, outputs in zip(steps, got, strict=True):
            alone = await session.run(step | {carried: state})
            state = alone[1]
            for a, b in zip(outputs, alone, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)
    return stats


async def test_64_silero_streams_share_batches_and_equal_their_isolated_runs():
    noise = functools.partial(np.random.default_rng(0).normal, 0, 0.2)
    streams = [[{"input": noise((1, 576)), "sr": 16000} for _ in range(6)] for _ in range(64)]
    examples = [steps[0] | {"state": noise((2, 1, 128))} for steps in streams[:8]]
    # The delay keeps the batch size from depending on how busy this machine is.
    axis = {"state": 1, "stateN": 1, "sr": None}
    policy = BatchPolicy(axis=axis, max_size=16, max_delay=0.02)
    model = corpus("models", "silero_vad.onnx")
    options = {"state": {"stateN": "state"}, "batching": policy, "examples": examples}
    async with asyncnnfw.open_session(model, **options) as session:
        assert (await check_interleaved(session, streams, "state")).mean_batch_size > 4


async def test_64_dtln_streams_equal_their_isolated_runs():
    model = corpus("models", "dtln1_float.tflite")
    async with asyncnnfw.open_session(model, batching=False) as session:
        (frame, state), output = session.inputs, session.outputs[1]
    random = np.random.default_rng(0).random
    streams = [[{frame.name: random((1, 1, 257))} for _ in range(4)] for _ in range(64)]
    async with asyncnnfw.open_session(model, state={output.name: state.name}) as session:
        assert (await check_interleaved(session, streams, state.name)).mean_batch_size == 1
