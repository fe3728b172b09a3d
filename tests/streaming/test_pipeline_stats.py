"""`results.stats()` says where a pipeline's time went."""

import anyio
import pytest
from support.pools import open_slow
from support.streams import Source, number, on_virtual_clock, taking

from asyncnnfw import Stage, pipeline


async def stats_of(source, *stages, reading=0, **options):
    async with pipeline(source, *stages, **options) as results:
        async for _ in results:
            await anyio.sleep(reading)
    return results.stats()


@on_virtual_clock
async def test_the_table_points_to_the_bottleneck():
    stages = [
        Stage(taking(1), name="decode"),
        Stage(taking(8), name="model", concurrency=2),
        Stage(taking(2), name="draw"),
    ]
    stats = await stats_of(range(100), *stages)
    assert str(stats).splitlines() == [
        "stage     items   errors  working  starved  blocked",
        "decode      100        0      25%       0%      72%",
        "model       100        0      99%       0%       0%  <- bottleneck",
        "draw        100        0      49%      51%       0%",
        "In 405.00 s, the bottleneck was model.",
    ]
    assert [stage.working for stage in stats] == pytest.approx([100, 400, 200])
    assert stats["draw"] is stats[2] and stats["draw"].starved == pytest.approx(205)


@on_virtual_clock
async def test_the_source_or_the_reader_may_be_the_bottleneck():
    async def slow_source():
        for n in range(20):
            yield await taking(3)(n)

    assert (await stats_of(slow_source(), taking(2))).bottleneck == "the source"
    assert (await stats_of(range(20), taking(2), reading=3)).bottleneck == "the reader"
    assert (await stats_of([])).stages == ()


@on_virtual_clock
async def test_generators_and_whole_stages_are_not_working_while_they_wait():
    async def many(_):
        for n in range(20):
            yield await taking(1)(n)

    async def each(items):
        async for item in items:
            yield await taking(2)(item)

    stats = await stats_of([0, 1], many, Stage(each, whole=True), taking(10))
    assert [stage.items for stage in stats] == [2, 40, 40]
    assert [stage.working for stage in stats] == pytest.approx([40, 80, 400])
    assert min(stats["many"].blocked, stats["each"].blocked) > 200


@on_virtual_clock
async def test_work_in_hand_counts_and_time_stops_with_the_block():
    async with pipeline([0], taking(100)) as results:
        await anyio.sleep(7)
        assert (results.stats()[0].working, results.stats()[0].items) == (7, 0)
    await anyio.sleep(50)
    assert results.stats().seconds == 7


@pytest.mark.anyio
async def test_an_error_counts_only_where_it_arose_and_names_are_distinct():
    async with open_slow() as session:
        source = Source(10, {2: "junk", 3: KeyError()})
        stats = await stats_of(source, session, session, number, return_exceptions=True)
    assert [(stage.name, stage.items, stage.errors) for stage in stats] == [
        ("session", 9, 1),
        ("session 2", 8, 0),
        ("number", 8, 0),
    ]
