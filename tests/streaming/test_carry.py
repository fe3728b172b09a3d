"""A caller's own value goes past a pipeline's stages, and stays with its item."""

import numpy as np
import pytest
from support.pools import open_slow, quick

from asyncnnfw import InputError, Stage, pipeline

pytestmark = pytest.mark.anyio


@pytest.fixture
async def session():
    async with open_slow() as session:
        yield session


async def test_the_value_passes_functions_generators_and_sessions(session):
    def twice(number):
        yield from (quick(number), quick(number))

    async def read(outputs):
        return -1 - outputs[0].item()

    stages = [Stage(work, carry=True) for work in (abs, twice, session, read)]
    async with pipeline([(f"{i}.jpg", -i) for i in range(200)], *stages) as results:
        assert [r async for r in results] == [(f"{i // 2}.jpg", i // 2) for i in range(400)]


async def test_an_error_takes_only_its_own_value_with_it(session):
    items = [("a", quick(0)), ("b", "junk"), quick(1), ("d", quick(2), 3), (None, quick(3))]
    async with pipeline(items, Stage(session, carry=True), return_exceptions=True) as results:
        first, *errors, last = [result async for result in results]
    assert (first[0], first[1][0], last[0], last[1][0]) == ("a", quick(0), None, quick(3))
    assert all(isinstance(error, InputError) for error in errors)
    assert "(value, input), got ndarray" in str(errors[1]) and "tuple of 3" in str(errors[2])


@pytest.mark.parametrize("overflow", ["wait", "drop_oldest"])
async def test_a_source_may_refill_the_value_too(session, overflow):
    def source():
        buffer = np.zeros((1, 1), np.float32)
        for i in range(50):
            buffer[:] = quick(i)
            yield buffer, buffer

    async with pipeline(source(), Stage(session, carry=True), overflow=overflow) as results:
        same = [value == outputs[0] async for value, outputs in results]
    assert same and all(same)
