"""Opening, running and closing, on every loop."""

import asyncio
import contextvars
import dataclasses
import inspect
import logging
import pickle

import anyio
import numpy as np
import pytest
from support import onnx_models, tflite_models
from support.dense_reference import dense_reference
from support.pools import FOREVER, open_slow, outcomes, quick, until, worker_held

import asyncnnfw
from asyncnnfw import BatchPolicy, ClosedError, InputError, open_session

ROWS = np.random.default_rng(0).standard_normal((256, 1, 16), np.float32)


@pytest.mark.anyio
async def test_concurrent_callers_get_their_own_results():
    async with open_session(tflite_models.dense()) as session:
        assert session.stats().completed == session.stats().batches == 0
        results = await outcomes(session, ROWS)
        stats = session.stats()
    np.testing.assert_allclose([y for (y,) in results], dense_reference(ROWS), atol=1e-4)
    assert (stats.completed, stats.failed, stats.cancelled, stats.queued) == (256, 0, 0, 0)
    assert stats.queue_time.count == stats.batch_size.total == 256
    assert stats.compute_time.count == stats.batches == stats.devices["cpu"].batches
    assert stats.mean_batch_size == 256 / stats.batches
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.completed = 0


@pytest.mark.asyncio
async def test_outputs_by_position_and_by_name():
    b, a = np.full((1, 4), 3, np.float32), np.full((1, 4), 2, np.float32)
    async with open_session(tflite_models.fan_out()) as session:
        outputs = await session.run([b, a])
    total, difference, product = outputs
    assert (total[0, 0], difference[0, 0], product[0, 0]) == (5, 1, 6)
    assert list(dict(outputs)) == ["sum", "difference", "product"]
    assert outputs["product"] is outputs[2] is outputs[-1]
    assert "sum" in outputs and "other" not in outputs and len(outputs) == 3
    with pytest.raises(KeyError, match="difference"):
        outputs["other"]
    np.testing.assert_equal(dict(pickle.loads(pickle.dumps(outputs))), dict(outputs))


@pytest.mark.asyncio
@pytest.mark.parametrize("width", [4, 1000, 100_000])
async def test_outputs_belong_to_the_caller(width):
    requests = [np.full((1, width), i, np.float32) for i in range(20)]
    async with open_session(tflite_models.identity(shape=(1, width))) as session:
        kept = [await session.run(x) for x in requests] + await outcomes(session, requests)
        kept[0][0][:] = 0
        await outcomes(session, [-x for x in requests])
    np.testing.assert_array_equal([y for (y,) in kept], requests * 2)


@pytest.mark.asyncio
async def test_run_and_open_are_coroutines_that_raise_only_when_awaited():
    opening = open_session("no such file", workers=0)
    with pytest.raises(InputError, match="workers"):
        await opening
    session = await asyncio.create_task(open_session(tflite_models.dense()))
    running = session.run("nonsense")
    assert inspect.iscoroutine(running)
    with pytest.raises(InputError):
        await asyncio.create_task(running)
    await session.aclose()


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "tensorrt"}, "engine must be"),
        ({"device": "tpu"}, "device must be"),
        ({"device": ["cpu", "cpu"]}, "different devices"),
        ({"threads": 1.5}, "threads must be"),
        ({"max_queue": 0}, "max_queue must be"),
        ({"overflow": "drop"}, "'wait' or 'reject'"),
        ({"batching": 8}, "BatchPolicy"),
        ({"engine_options": {"colour": 1}}, "colour"),
        ({"state": {"y": "z"}}, "no input 'z'"),
        ({"batching": BatchPolicy(axis={"z": 1})}, "axis names 'z'"),
        ({"batching": BatchPolicy(axis=2)}, "no axis 2"),
        ({"examples": [np.zeros(3)]}, r"examples\[0\]"),
    ],
)
async def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        await open_session(tflite_models.dense(), **options)


@pytest.mark.anyio
async def test_cancelling_a_caller_stops_its_run():
    async with open_slow() as session:
        async with worker_held(session):
            pass
        assert (await session.run(quick(1)))[0] == quick(1)
        assert (session.stats().cancelled, session.stats().failed) == (1, 0)


@pytest.mark.asyncio
async def test_a_task_keeps_its_context_and_cancel_message():
    variable = contextvars.ContextVar("variable")

    async def caller(value):
        variable.set(value)
        await session.run(quick(value))
        return variable.get()

    async with open_slow() as session:
        assert await asyncio.gather(*map(caller, range(20))) == list(range(20))
        task = asyncio.create_task(session.run(FOREVER))
        await asyncio.sleep(0)
        task.cancel("why")
        with pytest.raises(asyncio.CancelledError, match="why"):
            await task


@pytest.mark.anyio
@pytest.mark.parametrize("drain", [True, False])
async def test_closing_ends_every_accepted_request(drain):
    results = []

    async def callers():
        results.extend(await outcomes(session, [quick(i) for i in range(6)]))

    session = await open_slow(max_queue=3)
    async with anyio.create_task_group() as tasks, worker_held(session):
        tasks.start_soon(callers)
        await until(lambda: session.stats().queued == 6)
        tasks.start_soon(session.aclose, drain)
        await until(lambda: session.closed)
        with pytest.raises(ClosedError):
            await session.run(quick(0))
    if drain:
        assert [y.item() for (y,) in results] == [quick(i).item() for i in range(6)]
    else:
        assert [type(result) for result in results] == [ClosedError] * 6
    await session.aclose()


@pytest.mark.asyncio
async def test_a_ticker_runs_during_load_a_long_run_and_close():
    ticks = 0

    async def ticker():
        nonlocal ticks
        while True:
            await asyncio.sleep(0.001)
            ticks += 1

    async def ticks_during(work):
        before = ticks
        return await work, ticks - before

    def refuse(*_):
        raise AssertionError("the default executor is the user's")

    asyncio.get_running_loop().run_in_executor = refuse
    task = asyncio.create_task(ticker())
    large = tflite_models.dense(1024, 6)
    session, during_load = await ticks_during(open_session(large))
    await session.aclose()
    assert during_load >= 3

    # Neither the run nor the close can end until the ticker has gone on.
    session = await open_slow()
    run = asyncio.create_task(session.run(FOREVER))
    await until(lambda: session.stats().queue_time.count == 1)
    closing = asyncio.create_task(session.aclose())
    goal = ticks + 20
    await until(lambda: ticks > goal)
    assert not run.done() and not closing.done()
    run.cancel()
    await closing
    task.cancel()
    del asyncio.get_running_loop().run_in_executor


@pytest.mark.asyncio
async def test_opening_is_logged_with_the_path_on_one_line(tmp_path, caplog, capfd):
    path = tmp_path / "two\nlines.onnx"
    path.write_bytes(onnx_models.dense())
    with caplog.at_level(logging.INFO, "asyncnnfw"):
        async with open_session(path):
            pass
    assert any("onnxruntime" in message for message in caplog.messages)
    assert not any("\n" in message for message in caplog.messages)
    assert capfd.readouterr().err == ""


def test_errors_share_a_base_and_pickle():
    assert issubclass(InputError, ValueError) and issubclass(asyncnnfw.DeadlineError, TimeoutError)
    for name in filter(lambda name: name.endswith("Error"), asyncnnfw.__all__):
        error = pickle.loads(pickle.dumps(getattr(asyncnnfw, name)("why")))
        assert isinstance(error, asyncnnfw.Error) and str(error) == "why"
