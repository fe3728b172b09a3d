"""Text of mixed lengths, on a real transformer."""

import numpy as np
import pytest
from support.needs import minilm
from support.pools import outcomes

from asyncnnfw import InferenceError, open_session

pytestmark = pytest.mark.asyncio


def sentence(length, seed=0):
    ids = np.random.default_rng(seed).integers(1000, 20000, (1, length))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


@pytest.mark.parametrize(
    ("file", "safe"), [("onnx/model.onnx", True), ("onnx/model_quantized.onnx", False)]
)
async def test_results_under_load_equal_lone_results(file, safe):
    requests = [sentence(length, seed) for seed, length in enumerate([3, 18, *range(10, 42)] * 2)]
    async with open_session(minilm(file)) as session:
        assert session.batching.padding == ("proved" if safe else None)
        assert session.batching.enabled == safe == (session.batching.reason is None)
        results = await outcomes(session, requests)
        assert (session.stats().mean_batch_size > 1) == safe
        for request, (y,) in zip(requests, results, strict=True):
            np.testing.assert_allclose(y, (await session.run(request))[0], atol=1e-4, strict=True)


async def test_too_many_tokens_or_an_unknown_id_fails_alone():
    requests = [sentence(12, seed) for seed in range(8)]
    requests[2] = sentence(513)
    requests[5][0][0, 3] = 10**6
    async with open_session(minilm(), workers=1) as session:
        results = await outcomes(session, requests)
    assert [i for i, result in enumerate(results) if isinstance(result, InferenceError)] == [2, 5]
