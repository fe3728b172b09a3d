"""Swapping the model under load."""

import asyncio

import anyio
import numpy as np
import pytest
from support import onnx_models, tflite_models
from support.dense_reference import dense_reference
from support.pools import open_slow, quick, until, worker_held

from asyncnnfw import ClosedError, ModelError, open_session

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
