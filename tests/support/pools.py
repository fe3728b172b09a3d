"""Ways to put a session in a known state, with no sleeping on a guess."""

import contextlib
import dataclasses

import anyio
import numpy as np

import asyncnnfw
from support import onnx_models

FOREVER = np.full((1, 1), 1e12, np.float32)  # For onnx_models.slow: ends only when stopped.


def quick(value):
    """A request that onnx_models.slow answers at once, with the same value."""
    return np.full((1, 1), -1 - value, np.float32)


def open_slow(batching=True, **options):
    """Its loop decides for all the rows at once, so it batches only on trust."""
    if batching:
        policy = asyncnnfw.BatchPolicy() if batching is True else batching
        batching = dataclasses.replace(policy, verify=False)
    options = {"workers": 1, "batching": batching, **options}
    return asyncnnfw.open_session(onnx_models.slow(), **options)


def gathering(size, **policy):
    """Options under which the next `size` rows all wait for each other."""
    return {"workers": 1, "batching": asyncnnfw.BatchPolicy(max_size=size, max_delay=20, **policy)}


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.001)


@contextlib.asynccontextmanager
async def worker_held(session):
    """Keeps one worker of an `open_slow` session busy for the length of the block."""
    started = session.stats().queue_time.count
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.run, FOREVER)
        await until(lambda: session.stats().queue_time.count > started)
        yield
        tasks.cancel_scope.cancel()


async def outcomes(session, requests, **options):
    """Each request's Outputs or error, from as many concurrent callers."""
    results = [None] * len(requests)

    async def call(index):
        try:
            results[index] = await session.run(requests[index], **options)
        except asyncnnfw.Error as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(requests)):
            tasks.start_soon(call, index)
    return results
