"""Empty tensors: engines abort on some, and no data vouches for their other sizes."""

import numpy as np
import pytest
from support import onnx_models
from support.needs import corpus
from support.onnx_models import node
from support.pools import outcomes

from asyncnnfw import InferenceError, InputError, open_session

pytestmark = pytest.mark.asyncio


def recurrent(op):
    """An LSTM or GRU on x (length, n, 2)."""
    gates = {"LSTM": 4, "GRU": 3}[op]
    weights = {name: np.full((1, gates * 2, 2), 0.1, np.float32) for name in "wr"}
    nodes = [node(op, "x w r", "y", hidden_size=2)]
    return onnx_models.build(
        nodes, {"x": ["length", "n", 2]}, {"y": ["length", 1, "n", 2]}, weights
    )


def cache():
    inputs = {"past": ["n", "seen", 2], "x": ["n", 1, 2]}
    return onnx_models.build([node("Concat", "past x", "y", axis=1)], inputs, {"y": ["n", None, 2]})


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
async def test_an_empty_batch_that_aborts_the_engine_fails_alone(op):
    good, empty = np.ones((3, 1, 2), np.float32), np.ones((3, 0, 2), np.float32)
    async with open_session(recurrent(op), workers=2) as session:
        (expected,) = await session.run(good)
        results = await outcomes(session, [good, empty, empty, good])
    assert [type(result) for result in results[1:3]] == [InferenceError] * 2
    assert "SIGABRT" in str(results[1])
    assert all(np.array_equal(y, expected) for (y,) in results[::3])


async def test_silero_refuses_an_empty_batch():
    def request(rows):
        return [np.zeros((rows, 576), "f"), np.zeros((2, rows, 128), "f"), np.array(16000)]

    async with open_session(corpus("models", "silero_vad.onnx")) as session:
        with pytest.raises(InferenceError) as caught:
            await session.run(request(0))
        assert "silero_vad" not in str(caught.value)
        assert (await session.run(request(1)))[0].shape == (1, 1)


async def test_a_cache_that_starts_empty_works():
    async with open_session(cache()) as session:
        (y,) = await session.run([np.ones((1, 0, 2)), np.ones((1, 1, 2))])
    assert y.tolist() == [[[1, 1]]]


@pytest.mark.parametrize("shape", [(2**40, 0), (0, 2**40)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
async def test_a_vast_tensor_with_no_elements_is_refused_at_once(shape, dtype):
    async with open_session(onnx_models.identity(shape=("n", "length"))) as session:
        with pytest.raises(InputError, match="counting each 0"):
            await session.run(np.empty(shape, dtype))
        assert (await session.run(np.empty((5, 0), dtype)))[0].shape == (5, 0)
