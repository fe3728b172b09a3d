"""Random traffic: every request ends exactly once, with its own lone result."""

import asyncio
import collections

import numpy as np
import pytest
from support import onnx_models

from asyncnnfw import BatchPolicy, DeadlineError, InferenceError, open_session


@pytest.mark.asyncio
@pytest.mark.parametrize("seed", range(8))
async def test_every_request_ends_once_with_its_own_result(seed):
    random = np.random.default_rng(seed)
    policy = BatchPolicy(
        max_size=[None, 4, 7][seed % 3], pad=0 if seed % 2 else None, max_delay=2e-4 * (seed > 5)
    )
    ends = collections.Counter()

    async def call():
        shape = random.choice([1, 1, 1, 2, 5, 70]), random.integers(1, 9)
        ids = random.integers(0, len(onnx_models.TABLE), shape).astype(random.choice(["i8", "u1"]))
        if bad := random.random() < 0.05:
            ids.flat[random.integers(ids.size)] = 255
        expected = None if bad else onnx_models.TABLE[ids]
        timeout = random.random() / 500 if random.random() < 0.1 else None
        try:
            (y,) = await session.run(ids, timeout=timeout, priority=random.integers(3))
        except InferenceError:
            assert bad
            return "failed"
        except DeadlineError:
            assert timeout is not None
            return "failed"
        finally:
            ids[:] = 255  # The input is the caller's again, however the call ended.
        np.testing.assert_array_equal(y, expected, strict=True)
        return "completed"

    options = {"workers": 1 + seed % 3, "batching": policy, "max_queue": [5, 1024][seed // 4]}
    async with open_session(onnx_models.embedding(), **options) as session:
        assert session.batching.enabled and session.batching.reason is None
        tasks = []
        for _ in range(100):
            tasks += [asyncio.create_task(call()) for _ in range(10)]
            await asyncio.sleep(0)
            random.choice(tasks[-30:]).cancel()
        await asyncio.wait(tasks)
    ends.update("cancelled" if task.cancelled() else task.result() for task in tasks)
    stats = session.stats()
    assert stats.completed + stats.failed + stats.cancelled == 1000 and stats.queued == 0
    # A caller may be cancelled when its result is already on its way.
    assert stats.completed >= ends["completed"] > 500 and stats.failed >= ends["failed"] > 0
