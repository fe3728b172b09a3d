"""A stage with `whole=True` is given all the items."""

import asyncio
import contextlib
import itertools

import anyio
import pytest
from support.streams import Source, collect, nothing_left, on_virtual_clock

from asyncnnfw import Branches, InputError, Stage, pipeline

pytestmark = pytest.mark.anyio


async def groups(items, size=3):
    group = []
    async for item in items:
        if item == "bad":
            raise KeyError(item)
        group.append(item)
        if len(group) == size:
            yield group
            group = []
    if group:
        yield group


GROUPS = Stage(groups, whole=True)


async def test_it_groups_items_and_keeps_the_last_group():
    assert await collect(pipeline(range(8), GROUPS, sum)) == [3, 12, 13]
    pairs = Stage(lambda items: groups(items, 2), whole=True)
    assert await collect(pipeline(range(7), GROUPS, pairs)) == [[[0, 1, 2], [3, 4, 5]], [[6]]]
    assert await collect(pipeline([], GROUPS)) == []


async def test_an_earlier_stages_error_goes_past_it_or_ends_it_with_no_flush():
    stages = (lambda n: 12 // n), GROUPS
    results = await collect(pipeline([1, 2, 0, 3, 4], *stages, return_exceptions=True))
    assert isinstance(results[0], ZeroDivisionError) and results[1:] == [[12, 6, 4], [3]]
    with nothing_left(), pytest.raises(ZeroDivisionError):
        await collect(pipeline([1, 2, 3, 4, 0, 6], *stages), results := [])
    assert results == [[12, 6, 4]]


async def test_after_its_own_error_it_is_called_again_for_the_rest():
    error, rest = await collect(pipeline([1, "bad", 2, 3], GROUPS, return_exceptions=True))
    assert error.__notes__ == ["in stage 1 (groups), on item 1 of the source"]
    assert rest == [2, 3]


async def test_one_that_fails_before_any_item_is_not_called_for_ever():
    stream = pipeline(itertools.count(), Stage(lambda _: 3, whole=True), return_exceptions=True)
    (error,) = await collect(stream)
    assert isinstance(error, InputError) and "async generator, got int" in str(error)


async def test_one_that_returns_ends_an_endless_pipeline():
    async def first(items):
        yield await anext(items)

    with nothing_left():
        assert len(await collect(pipeline(source := Source(), Stage(first, whole=True)))) == 1
    assert source.closed


async def test_a_slow_reader_slows_it_and_leaving_closes_it():
    async def passing(items):
        try:
            async for item in items:
                yield item
        finally:
            closed.append(True)

    closed = []
    with nothing_left():
        async with pipeline(source := Source(), Stage(passing, whole=True)):
            await anyio.wait_all_tasks_blocked()
            assert source.pulled <= 6
    assert closed


async def test_it_may_run_a_pipeline_of_its_own_on_the_items():
    async def doubled(items):
        async with pipeline(items, lambda n: 2 * n) as results:
            async for result in results:
                yield result

    with nothing_left():
        async with pipeline(itertools.count(), Stage(doubled, whole=True)) as results:
            assert [await anext(results) for _ in range(20)] == list(range(0, 40, 2))


async def test_it_may_empty_the_list_that_it_has_yielded():
    async def pairs(items):
        group = []
        async for item in items:
            group.append(item)
            if len(group) == 2:
                yield group
                group.clear()

    assert await collect(pipeline(range(4), Stage(pairs, whole=True))) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_leaving_ends_it_even_if_its_own_timeout_swallows_the_cancellation(anyio_backend):
    async def silent():
        yield await anyio.sleep_forever()

    async def patient(items):
        waiting.set()
        with contextlib.suppress(asyncio.CancelledError):
            yield await anext(items)
        yield await anext(items)

    waiting = anyio.Event()
    with nothing_left():
        async with pipeline(silent(), Stage(patient, whole=True)):
            await waiting.wait()


@on_virtual_clock
async def test_it_may_give_up_a_wait_to_group_by_time():
    async def bursts():
        for n in range(6):
            await anyio.sleep(1 if n % 2 else 10)
            yield n

    async def by_pause(items):
        async for first in items:
            group = [first]
            with anyio.move_on_after(5):
                async for item in items:
                    group.append(item)
            yield group

    assert await collect(pipeline(bursts(), Stage(by_pause, whole=True))) == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stage(groups, whole=True, concurrency=2), "concurrency must be 1"),
        (lambda: Stage(groups, whole=True, carry=True), "carry must be False"),
        (lambda: Stage(groups, whole=True, timeout=1), "timeout must be None"),
        (lambda: Stage(lambda items: (yield), whole=True), "async generator function"),
        (lambda: Branches(a=[str, GROUPS]), "whole in 'a'"),
    ],
)
def test_what_makes_no_sense_for_it_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
