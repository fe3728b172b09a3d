"""A stage's timeout and priority reach its session or sequence."""

import anyio
import numpy as np
import pytest
from support import onnx_models
from support.pools import FOREVER, open_slow, quick, until, worker_held
from support.streams import collect, nothing_left, number

import asyncnnfw
from asyncnnfw import Branches, DeadlineError, Stage, pipeline

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: Branches(a=it)])
async def test_a_timeout_takes_a_request_out_of_the_sessions_queue(wrap):
    async with open_slow() as session, worker_held(session):
        with nothing_left(session):
            stage = Stage(wrap(session), timeout=0.001, carry=True)
            (error,) = await collect(pipeline([("a", quick(0))], stage, return_exceptions=True))
        assert (type(error), error.state, error.carried) == (DeadlineError, "queued", "a")
        assert session.stats().expired == 1


async def test_a_stage_with_a_higher_priority_goes_first():
    async with open_slow(batching=False) as session, anyio.create_task_group() as tasks:
        async with worker_held(session):
            tasks.start_soon(collect, pipeline([FOREVER], session))
            await until(lambda: session.stats().queued == 1)
            urgent = pipeline([quick(7)], Stage(Branches(a=[session, number]), priority=1))
            tasks.start_soon(collect, urgent, results := [])
            await until(lambda: session.stats().queued == 2)
        await until(lambda: results)
        tasks.cancel_scope.cancel()
    assert results == [{"a": 7}]


async def test_a_step_that_times_out_leaves_its_sequence_as_it_was():
    add = [onnx_models.node("Add", "total x", "next")]
    model = onnx_models.build(add, {"total": ["n", 1], "x": ["n", 1]}, {"next": ["n", 1]})
    one, options = np.ones((1, 1), np.float32), {"state": {"next": "total"}}
    async with asyncnnfw.open_session(model, **options) as session, session.sequence() as sequence:
        with pytest.raises(DeadlineError, match="the request timed out"):
            await collect(pipeline([one], Stage(sequence, timeout=0)))
        assert (await sequence.run(one))[0] == 1
