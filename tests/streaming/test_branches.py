"""One item goes down several branches, and several sources feed one pipeline."""

import collections
import contextlib
import itertools

import anyio
import numpy as np
import pytest
from support.pools import FOREVER, open_slow, quick, until
from support.streams import Source, collect, nothing_left, number

from asyncnnfw import Branches, InputError, Outputs, Stage, merge, pipeline

pytestmark = pytest.mark.anyio


async def test_each_item_gives_a_dict_by_name():
    async with open_slow() as session:
        inner = Branches(text=str, itself=[])
        both = Branches(model=[quick, session, number], name=abs, inner=inner)
        with nothing_left(session):
            results = await collect(pipeline(range(300), both))
    assert results == [
        {"model": n, "name": n, "inner": {"text": str(n), "itself": n}} for n in range(300)
    ]


async def test_the_branches_work_at_once():
    async def meet(item):
        arrived.append(item)
        await until(lambda: arrived.count(item) == 2)

    arrived = []
    assert len(await collect(pipeline(range(3), Branches(a=meet, b=meet)))) == 3


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_branch_with_a_generator_gives_a_list_in_order(ordered):
    async def late_if_even(n):
        for _ in range(0 if n % 2 else 10):
            await anyio.lowlevel.checkpoint()
        return n

    parts = [lambda n: (i for i in range(n)), Stage(late_if_even, concurrency=4)]
    results = await collect(pipeline([0, 1, 9], Branches(n=int, parts=parts), ordered=ordered))
    assert {each["n"]: each["parts"] for each in results} == {0: [], 1: [0], 9: list(range(9))}


@pytest.mark.parametrize("item", [[np.ones(3)], Outputs({"image": np.ones(3)})])
async def test_a_branch_that_writes_to_its_item_changes_no_others(item):
    async def erase(arrays):
        arrays[0][:] = 0
        erased.set()

    async def look(arrays):
        await erased.wait()
        return arrays[0].sum()

    erased = anyio.Event()
    (result,) = await collect(pipeline([item], Branches(erase=erase, look=look)))
    assert result["look"] == 3


async def test_an_error_takes_the_dicts_place_and_names_its_branch():
    both = Stage(Branches(text=str, inverse=lambda n: 1 / n), carry=True)
    items = [("a", 1), ("b", 0), ("c", 2)]
    async with pipeline(items, both, return_exceptions=True) as results:
        first, error, last = [result async for result in results]
    assert (first, last[0]) == (("a", {"text": "1", "inverse": 1}), "c")
    assert error.__notes__ == ["in stage 1 (inverse), on item 1 of the source"]
    assert error.carried == "b"
    assert [(each.name, each.errors) for each in results.stats()] == [("text", 0), ("inverse", 1)]


@pytest.mark.parametrize("ordered", [True, False])
async def test_an_error_that_is_raised_waits_for_no_other_branch(ordered):
    async def stuck(_):
        await anyio.sleep_forever()

    both = Branches(a=stuck, b=Branches(c=stuck, d=lambda n: 1 / n))
    with nothing_left(), pytest.raises(ZeroDivisionError):
        await collect(pipeline([0], both, ordered=ordered))


async def test_a_stuck_branch_holds_the_source_back_and_leaving_stops_them_all():
    async with open_slow() as session:
        with nothing_left(session):
            stuck = [lambda _: FOREVER, Stage(session, concurrency=2)]
            async with pipeline(source := Source(), Branches(stuck=stuck, free=[])):
                await until(lambda: source.pulled >= 6)
                await anyio.wait_all_tasks_blocked()
                assert source.pulled <= 8


def test_there_must_be_a_branch_and_each_must_be_a_stage():
    with pytest.raises(InputError, match="given a branch"):
        Branches()
    with pytest.raises(InputError, match="a stage must be"):
        Branches(a=[str, 3])


async def endless(name):
    while True:
        yield name


async def silent():
    await anyio.sleep_forever()
    yield


@contextlib.asynccontextmanager
async def alone(source):
    async with contextlib.aclosing(aiter(source)) as items:
        yield items


each_way = pytest.mark.parametrize("reading", [alone, pipeline, lambda it: pipeline(it, str)])


@each_way
async def test_merged_sources_take_turns_and_a_silent_one_holds_up_none(reading):
    source = merge(itertools.repeat("a"), silent(), merge(endless("b"), itertools.repeat("c")))
    with nothing_left():
        async with reading(source) as results:
            counts = collections.Counter()
            for _ in range(300):
                counts[await anext(results)] += 1
                await anyio.lowlevel.checkpoint()
    assert counts.keys() == set("abc") and min(counts.values()) >= 90


@each_way
async def test_a_merge_ends_with_its_last_source_and_keeps_each_ones_order(reading):
    async with reading(merge("abcdef", [], "XY")) as results:
        text = "".join([letter async for letter in results])
    assert sorted(text, key=str.isupper) == list("abcdefXY")
    assert await collect(reading(merge())) == []


@each_way
async def test_an_error_names_its_source_and_all_are_closed(reading):
    sources = Source(), Source(special={2: KeyError()})
    with nothing_left(), pytest.raises(KeyError) as caught:
        await collect(reading(merge(*sources)))
    assert caught.value.__notes__ == ["in source 2, on item 2 of the source"]
    assert all(source.closed for source in sources)


@pytest.mark.parametrize("way", ["stream", "pipeline"])
async def test_a_session_takes_merged_sources_and_outlasts_ones_error(way):
    source = merge(Source(50, {3: KeyError()}), Source(5))
    async with open_slow() as session:
        if way == "stream":
            results = await collect(session.stream(source, return_exceptions=True))
        else:
            results = await collect(pipeline(source, session, return_exceptions=True))
    numbers = [number(each) for each in results if not isinstance(each, KeyError)]
    assert len(results) == 55 and sorted(numbers) == sorted([0, 1, 2, 4, *range(50)])


async def test_a_merge_is_an_iterator_that_can_be_closed_or_handed_on():
    sources = Source(), Source()
    with nothing_left():
        async with contextlib.aclosing(merge(*sources)) as items:
            await anext(items)
        assert all(source.closed for source in sources)

        first = await anext(items := merge("abcdef", "XYZ"))
        assert sorted([first, *await collect(pipeline(items))]) == list("XYZabcdef")


async def test_what_cannot_be_merged_is_named():
    with pytest.raises(InputError, match=r"source 2 must be an iterable.*call it first"):
        await collect(pipeline(merge([], silent)))
