"""Threads that follow the load, on the real engines. tests/native has the policy's own tests."""

import os

import numpy as np
import psutil
import pytest
from support import onnx_models, tflite_models
from support.dense_reference import dense_reference
from support.engines import require
from support.pools import outcomes, until

from asyncnnfw import open_session

pytestmark = pytest.mark.asyncio

# No core reads these 48 MB in the 0.2 ms below which a run keeps to one thread.
WIDTH, DEPTH = 1024, 12
MODELS = {"onnxruntime": onnx_models, "litert": tflite_models, "openvino": onnx_models}
X = np.random.default_rng(0).standard_normal((24, 1, WIDTH), np.float32)


@pytest.fixture(autouse=True, params=[2, 6])
def cpus(request, monkeypatch):
    for module in "devices", "open":
        monkeypatch.setattr(f"asyncnnfw._opening.{module}.usable_cpus", lambda: request.param)
    return request.param


def wide_batches(session):
    return session.stats().devices["cpu"].wide_batches


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("engine", MODELS)
async def test_answers_hold_as_the_load_comes_and_goes(engine, isolation):
    require(engine)
    expected = dense_reference(X, DEPTH)
    model = MODELS[engine].dense(WIDTH, DEPTH)
    async with open_session(model, engine=engine, isolation=isolation) as session:
        for _ in range(4):
            lone = [await session.run(x) for x in X]
            for results in lone, await outcomes(session, X):
                np.testing.assert_allclose([y for (y,) in results], expected, atol=1e-3)
        assert 0 < wide_batches(session) < session.stats().batches


@pytest.mark.parametrize("options", [{"workers": 2}, {"threads": 1}, {"workers": 1, "threads": 2}])
async def test_workers_or_threads_that_are_given_stay_as_they_are(options):
    async with open_session(onnx_models.dense(WIDTH, DEPTH), **options) as session:
        for x in X:
            await session.run(x)
        assert wide_batches(session) == 0


@pytest.mark.parametrize("engine", ["onnxruntime", "litert"])
async def test_the_extra_threads_go_with_the_session(engine):
    async def serve():
        async with open_session(MODELS[engine].dense(WIDTH, DEPTH), engine=engine) as session:
            for x in X:
                await session.run(x)
            await outcomes(session, X)

    await serve()
    before = psutil.Process(os.getpid()).num_threads()
    await serve()
    await until(lambda: psutil.Process(os.getpid()).num_threads() <= before)
