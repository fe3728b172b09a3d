"""Empty tensors: engines abort on some, and no data vouches for their other sizes."""

import os
import signal

import numpy as np
import pytest
from support import onnx_models
from support.crashes import worker_processes
from support.needs import corpus
from support.onnx_models import node
from support.pools import outcomes, until

from asyncnnfw import InferenceError, InputError, open_session

pytestmark = pytest.mark.asyncio


def recurrent(op, with_lookup=False):
    """An LSTM or GRU on x (length, n, 2). With the lookup, `i` picks x's offset from two."""
    gates = {"LSTM": 4, "GRU": 3}[op]
    weights = {name: np.full((1, gates * 2, 2), 0.1, np.float32) for name in "wr"}
    inputs = {"x": ["length", "n", 2]}
    nodes = [node(op, f"{'moved' if with_lookup else 'x'} w r", "y", hidden_size=2)]
    if with_lookup:
        inputs["i"], weights["table"] = (np.int64, [1]), np.zeros(2, np.float32)
        nodes[:0] = node("Gather", "table i", "offset"), node("Add", "x offset", "moved")
    return onnx_models.build(nodes, inputs, {"y": ["length", 1, "n", 2]}, weights)


def cache():
    inputs = {"past": ["n", "seen", 2], "x": ["n", 1, 2]}
    return onnx_models.build([node("Concat", "past x", "y", axis=1)], inputs, {"y": ["n", None, 2]})


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("isolation", "error"), [("thread", InputError), ("process", InferenceError)]
)
async def test_an_empty_batch_that_aborts_the_engine_fails_alone(op, isolation, error):
    good, empty = np.ones((3, 1, 2), np.float32), np.ones((3, 0, 2), np.float32)
    async with open_session(recurrent(op), isolation=isolation, workers=2) as session:
        (expected,) = await session.run(good)
        results = await outcomes(session, [good, empty, empty, good])
    assert [type(result) for result in results[1:3]] == [error, error]
    assert "SIGABRT" in str(results[1])
    assert all(np.array_equal(y, expected) for (y,) in results[::3])


async def test_silero_refuses_an_empty_batch():
    def request(rows):
        return [np.zeros((rows, 576), "f"), np.zeros((2, rows, 128), "f"), np.array(16000)]

    async with open_session(corpus("models", "silero_vad.onnx")) as session:
        with pytest.raises(InputError, match=r"'input' of shape \(0, 576\) and 'state'") as caught:
            await session.run(request(0))
        assert "silero_vad" not in str(caught.value)
        assert (await session.run(request(1)))[0].shape == (1, 1)


async def test_an_engines_error_does_not_vouch_for_a_pattern():
    empty = np.ones((3, 0, 2), np.float32)
    async with open_session(recurrent("LSTM", with_lookup=True)) as session:
        with pytest.raises(InferenceError, match="out of data bounds"):
            await session.run([empty, np.array([7])])
        with pytest.raises(InputError, match="SIGABRT"):
            await session.run([empty, np.array([0])])


async def test_a_cache_that_starts_empty_works_and_is_tried_once():
    request, others = [np.ones((1, 0, 2)), np.ones((1, 1, 2))], worker_processes()
    async with open_session(cache()) as session:
        assert worker_processes() == others
        assert (await session.run(request))[0].tolist() == [[[1, 1]]]
        for child in worker_processes() - others:
            os.kill(child, signal.SIGKILL)
        assert (await session.run(request))[0].tolist() == [[[1, 1]]]
        assert worker_processes() == others


async def test_the_process_that_tried_a_pattern_goes_when_idle_and_comes_back():
    others = worker_processes()
    async with open_session(cache()) as session:
        await session.run([np.ones((1, 0, 2)), np.ones((1, 1, 2))])
        assert worker_processes() != others
        await until(lambda: worker_processes() == others)
        (y,) = await session.run([np.ones((0, 3, 2)), np.ones((0, 1, 2))])
        assert y.shape == (0, 4, 2)


@pytest.mark.parametrize("shape", [(2**40, 0), (0, 2**40)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
async def test_a_vast_tensor_with_no_elements_is_refused_at_once(shape, dtype):
    async with open_session(onnx_models.identity(shape=("n", "length"))) as session:
        with pytest.raises(InputError, match="counting each 0"):
            await session.run(np.empty(shape, dtype))
        assert (await session.run(np.empty((5, 0), dtype)))[0].shape == (5, 0)
