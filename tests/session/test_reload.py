"""Swapping the model under load."""

import asyncio
import gc
import os
import threading
from pathlib import Path
from unittest import mock

import anyio
import numpy as np
import pytest
from support import onnx_models, tflite_models
from support.adapter import in_new_process
from support.crashes import worker_processes
from support.dense_reference import dense_reference
from support.onnx_models import node
from support.pools import open_slow, quick, until, worker_held

from asyncnnfw import ClosedError, ModelError, UnsupportedError, open_session
from asyncnnfw._opening import open as opening_module

X = np.random.default_rng(0).standard_normal((16, 1, 16), np.float32)


def version_of(y, x):
    (seed,) = [s for s in range(4) if np.allclose(y, dense_reference(x, seed=s), atol=1e-4)]
    return seed


@pytest.mark.anyio
async def test_no_request_is_lost_or_mixed():
    seen = [[] for _ in X]

    async def caller(i):
        while 3 not in seen[i]:
            seen[i].append(version_of((await session.run(X[i]))[0], X[i]))

    async with open_session(tflite_models.dense(), max_queue=8) as session:
        async with anyio.create_task_group() as tasks:
            for i in range(len(X)):
                tasks.start_soon(caller, i)
            for seed in (1, 2, 3):
                await session.reload(tflite_models.dense(seed=seed))
                assert version_of((await session.run(X[0]))[0], X[0]) == seed
    assert all(versions == sorted(versions) for versions in seen)
    assert session.stats().completed == sum(map(len, seen)) + 3


@pytest.mark.asyncio
@pytest.mark.parametrize(
    "model", [b"<html>", tflite_models.dense()[:300], tflite_models.dense(width=8), "missing"]
)
async def test_a_bad_file_leaves_the_old_model_serving(model):
    async with open_session(tflite_models.dense()) as session:
        with pytest.raises(ModelError):
            await session.reload(model)
        assert version_of((await session.run(X[0]))[0], X[0]) == 0


@pytest.mark.asyncio
async def test_of_overlapping_reloads_the_last_stays():
    async with open_session(tflite_models.dense()) as session:
        await asyncio.gather(*(session.reload(tflite_models.dense(seed=s)) for s in (1, 2, 3)))
        assert version_of((await session.run(X[0]))[0], X[0]) == 3


@pytest.mark.asyncio
async def test_the_new_model_serves_while_the_old_one_drains():
    async with open_slow() as session:
        async with worker_held(session):
            old = session._served.pool
            reloading = asyncio.create_task(session.reload(onnx_models.slow()))
            await until(lambda: session._served.pool is not old)
            assert (await session.run(quick(1)))[0] == quick(1)
            # As another thread would, that read the old pool just before the swap.
            late = old.submit(quick(2), None, 0, False)
            await late
            assert late.outputs()[0] == quick(2) and not reloading.done()
        await reloading


@pytest.mark.asyncio
async def test_closing_during_a_reload_ends_it():
    session = await open_session(tflite_models.dense())
    reloading = asyncio.create_task(session.reload(tflite_models.dense(seed=1)))
    await asyncio.sleep(0)
    await session.aclose()
    for attempt in (reloading, session.reload(tflite_models.dense())):
        with pytest.raises(ClosedError):
            await attempt


def softmax(rows, axis):
    shape = [rows, 3]
    return onnx_models.build([node("Softmax", "x", "y", axis=axis)], {"x": shape}, {"y": shape})


@pytest.mark.asyncio
async def test_a_fixed_batch_that_could_be_split_must_stay_so():
    async with open_session(softmax(4, axis=1)) as session:
        with pytest.raises(ModelError, match="'x' would need exactly 4 rows"):
            await session.reload(softmax(4, axis=0))
        assert np.allclose((await session.run(np.ones((1, 3))))[0], 1 / 3)


@pytest.mark.asyncio
@pytest.mark.parametrize(("rows", "axes"), [(4, (0, 1)), ("n", (1, 0))])
async def test_batching_may_change_where_no_request_is_lost(rows, axes):
    async with open_session(softmax(rows, axes[0])) as session:
        await session.reload(softmax(rows, axes[1]))
        assert session.batching.enabled == (axes[1] == 1)


@pytest.mark.asyncio
async def test_inputs_whose_rows_were_free_to_differ_must_stay_so():
    def pair(second):
        shapes = {"a": ["n", 2], "b": [second, 2]}
        return onnx_models.build([node("Add", "a b", "y")], shapes, {"y": ["n", 2]})

    async with open_session(pair("m")) as session:
        with pytest.raises(ModelError, match="'b' would need as many rows as 'a'"):
            await session.reload(pair("n"))
        assert (await session.run([np.ones((3, 2)), np.ones((1, 2))]))[0].shape == (3, 2)


@pytest.mark.asyncio
async def test_an_input_must_keep_its_second_name():
    async with open_session(tflite_models.dense()) as session:
        with pytest.raises(ModelError, match="not also called 'serving_default_x:0'"):
            await session.reload(tflite_models.dense(signature="other"))


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("where", "error", "ours"),
    [
        ("asyncnnfw._models.source.Blob", MemoryError(), ModelError),
        ("asyncnnfw._opening.open.usable_cpus", OSError(24, "Too many open files"), ModelError),
        ("threading.Thread.start", RuntimeError("can't start new thread"), UnsupportedError),
    ],
)
async def test_a_lack_of_resources_is_our_error(where, error, ours):
    async with open_session(tflite_models.dense()) as session:
        with mock.patch(where, side_effect=error):
            for load in (session.reload, open_session):
                with pytest.raises(ours):
                    await load(tflite_models.dense(seed=1))
        assert version_of((await session.run(X[0]))[0], X[0]) == 0


def test_a_reload_with_any_number_of_descriptors_left_ends_well():
    in_new_process(
        """
        import asyncio, os, resource, asyncnnfw
        from support import tflite_models
        async def main():
            model, x, ends = tflite_models.dense(), rows(1, 16), set()
            async with asyncnnfw.open_session(model) as session:
                (y,) = await session.run(x)
                usual = resource.getrlimit(resource.RLIMIT_NOFILE)
                for limit in range(3, len(os.listdir("/proc/self/fd")) + 16):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, usual[1]))
                    try:
                        ends.add(await session.reload(model))
                    except asyncnnfw.Error as error:
                        assert "corrupt" not in str(error), error
                        ends.add("refused")
                    resource.setrlimit(resource.RLIMIT_NOFILE, usual)
                    assert np.allclose((await session.run(x))[0], y, atol=1e-4)
            assert ends == {None, "refused"}
        asyncio.run(main())
        """
    )


@pytest.mark.asyncio
@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_a_cancelled_open_keeps_nothing_until_a_collection(isolation, monkeypatch):
    def copies():
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return sum("memfd:asyncnnfw" in link for link in links), worker_processes()

    def held(*arguments):
        threads.append(threading.current_thread())
        cancelled.wait()
        return decide(*arguments)

    threads, cancelled, decide = [], threading.Event(), opening_module.try_batching
    monkeypatch.setattr(opening_module, "try_batching", held)
    gc.collect()
    before = copies()
    gc.disable()
    try:
        opening = asyncio.create_task(open_session(onnx_models.dense(), isolation=isolation))
        await until(lambda: threads)
        opening.cancel()
        await asyncio.wait([opening])
        cancelled.set()
        await until(lambda: not threads[0].is_alive())
        assert copies() == before
    finally:
        gc.enable()
