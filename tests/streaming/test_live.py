"""With `drop_oldest`, results stay current and the slowest stage stays busy."""

import collections
import statistics
import time

import anyio
import pytest
import trio
from support.pools import open_slow, quick, until, worker_held
from support.streams import Source, collect, number, on_virtual_clock, taking

from asyncnnfw import Branches, Stage, merge, pipeline

SECONDS = 25


async def camera(rate=30, seconds=SECONDS):
    """Each frame is the time at which it was taken."""
    for _ in range(int(seconds * rate)):
        yield trio.current_time()
        await trio.sleep(1 / rate)


def slowest(seconds, concurrency=1, **how):
    return Stage(taking(seconds, **how), name="slowest", concurrency=concurrency)


def wide(seconds, concurrency=4):
    return Stage(taking(seconds), concurrency=concurrency)


def crops(count):
    async def stage(frame):
        for _ in range(count):
            yield frame

    return stage


def every(count):
    seen = []

    async def stage(frame):
        seen.append(frame)
        if len(seen) % count == 0:
            yield frame

    return stage


def clips(count):
    async def stage(frames):
        seen = 0
        async for frame in frames:
            if (seen := seen + 1) % count == 0:
                yield frame

    return Stage(stage, whole=True)


def both(a, b):
    async def first(results):
        return results["a"]

    return Branches(a=a, b=b), first


# The stages, and the seconds that a frame spends in them when it never waits.
SHAPES = {
    "alone": lambda: ([slowest(0.2)], 0.2),
    "quick before": lambda: ([taking(0.001), wide(0), taking(0.005), slowest(0.2)], 0.206),
    "quick after": lambda: ([slowest(0.2), taking(0.001), wide(0.01)], 0.211),
    "half as slow before": lambda: ([taking(0.1), slowest(0.2)], 0.3),
    "rising": lambda: ([taking(0.18), taking(0.19), slowest(0.2)], 0.57),
    "falling": lambda: ([slowest(0.2), taking(0.19), taking(0.18)], 0.57),
    "equal": lambda: ([taking(0.2), slowest(0.2), taking(0.2), taking(0.2)], 0.8),
    "long and wide before": lambda: ([wide(0.6, 16), slowest(0.2)], 0.8),
    "long and wide after": lambda: ([slowest(0.2), wide(0.6, 16)], 0.8),
    "wide itself": lambda: ([taking(0.02), slowest(0.4, 4)], 0.42),
    "barely too slow": lambda: ([taking(0.01), slowest(0.06)], 0.07),
    "uneven": lambda: ([taking(0.001), slowest(0.2, varying=0.5)], 0.201),
    "uneven pair": lambda: ([taking(0.1, varying=0.3), slowest(0.2, varying=0.3)], 0.3),
    "uneven three": lambda: (
        [taking(0.1, varying=0.3), taking(0.15, varying=0.3), slowest(0.2, varying=0.3)],
        0.45,
    ),
    "branches": lambda: ([wide(0.005), *both(slowest(0.2), taking(0.05))], 0.205),
    "long branch": lambda: ([*both([taking(0.15), slowest(0.2)], wide(0.3))], 0.35),
    "after branches": lambda: ([*both(taking(0.05), taking(0.1)), slowest(0.2)], 0.3),
    "crops": lambda: ([taking(0.05), crops(8), slowest(0.03)], 0.29),
    "every third": lambda: ([every(3), slowest(0.2)], 0.2),
    "clips": lambda: ([clips(8), slowest(0.5)], 0.5),
}


async def watch(stages, source=None, reading=0, **options):
    """The age of each result after the first five seconds, and the statistics."""
    ages, start = [], trio.current_time()
    async with pipeline(source or camera(), *stages, overflow="drop_oldest", **options) as results:
        async for taken in results:
            # The last frame has no newer one to give way to.
            if 5 < taken - start < SECONDS - 0.1:
                ages.append(trio.current_time() - taken)
            await trio.sleep(reading)
    return ages, results.stats()


@pytest.mark.parametrize(
    ("shape", "ordered"),
    [*((shape, True) for shape in SHAPES), ("wide itself", False), ("long branch", False)],
)
@on_virtual_clock
async def test_results_are_current_and_the_slowest_stage_is_busy(shape, ordered):
    stages, work = SHAPES[shape]()
    ages, stats = await watch(stages, ordered=ordered)
    assert (statistics.median if "uneven" in shape else max)(ages) <= 1.5 * work
    assert stats["slowest"].working >= 0.9 * stats.seconds
    assert stats.bottleneck == "slowest" or shape == "equal"


@on_virtual_clock
async def test_a_slow_reader_gets_current_results_too():
    ages, stats = await watch([wide(0.001), taking(0.1)], reading=0.3)
    assert max(ages) <= 1.5 * 0.101
    assert len(ages) >= 0.9 * (SECONDS - 6) / 0.3
    assert stats.bottleneck == "the reader"


@on_virtual_clock
async def test_nothing_is_dropped_while_the_stages_keep_up():
    ages, stats = await watch([taking(0.03), wide(0.1), taking(0.02)], camera(rate=5))
    assert (stats.dropped, stats.bottleneck) == (0, "the source")
    assert max(ages) == pytest.approx(0.15)


@on_virtual_clock
async def test_it_follows_stages_whose_speeds_change():
    def changing(before, after):
        async def stage(taken):
            await trio.sleep(before if trio.current_time() < start + 3 else after)
            return taken

        return stage

    start = trio.current_time()
    ages, stats = await watch([changing(0.3, 0.05), Stage(changing(0.01, 0.2), name="later")])
    assert max(ages) <= 1.5 * 0.25
    assert stats["later"].working >= 0.9 * (SECONDS - 3)


@pytest.mark.parametrize("stuck", [0, 20])
@on_virtual_clock
async def test_an_item_that_is_stuck_keeps_no_others_out(stuck):
    async def fetch(taken):
        calls.append(taken)
        await trio.sleep(SECONDS if len(calls) == stuck + 1 else 0.001)
        return taken

    calls = []
    ages, _ = await watch([Stage(fetch, concurrency=4), slowest(0.2)], ordered=False)
    assert len(ages) >= 0.9 * (SECONDS - 6) / 0.2
    assert statistics.median(ages) <= 1.5 * 0.2


@on_virtual_clock
async def test_cameras_in_step_each_get_their_share():
    async def named(name, rate):
        async for taken in camera(rate, 20):
            yield name, taken

    source = merge(named("a", 30), named("b", 30), named("c", 120))
    stream = pipeline(source, Stage(taking(0.1), carry=True), overflow="drop_oldest")
    async with stream as results:
        seen = [(name, trio.current_time() - taken) async for name, taken in results]
    counts = collections.Counter(name for name, _ in seen)
    assert len(counts) == 3 and max(counts.values()) - min(counts.values()) <= 1
    assert max(age for _, age in seen[:-3]) <= 0.15
    assert len(seen) + results.dropped == 20 * 180


@pytest.mark.anyio
async def test_no_frame_queues_for_a_busy_model_whatever_comes_before():
    async def frames():
        yield quick(0)
        await until(lambda: session.stats().queued == 1)
        for n in range(1, 1000):
            yield quick(n)
        over.set()  # The source has waited for neither the model nor the reader.

    over, numbers = anyio.Event(), []
    async with open_slow() as session, anyio.create_task_group() as tasks:
        stages = Stage(lambda frame: frame, concurrency=4), session, number
        async with worker_held(session):
            tasks.start_soon(collect, pipeline(frames(), *stages, overflow="drop_oldest"), numbers)
            await over.wait()
        await until(lambda: len(numbers) == 2)
    assert numbers == [0, 999]


@pytest.mark.anyio
async def test_a_source_that_blocks_the_loop_does_not_delay_each_hop_by_a_frame():
    def frames():
        for n in range(20):
            time.sleep(0.002)  # Longer than a time slice, and any longer is as good.
            taken.append(n)
            yield n

    async def passing(n):
        return n

    taken = []
    async with pipeline(frames(), *[passing] * 3, overflow="drop_oldest") as results:
        assert (await anext(results), taken) == (0, [0])


@pytest.mark.anyio
async def test_no_error_is_dropped_and_no_part_of_an_item():
    async def thrice(item):
        for _ in range(3):
            yield number([item])

    source = Source(200, {100: KeyError(), 101: KeyError()})
    stream = pipeline(source, thrice, overflow="drop_oldest", return_exceptions=True)
    counts = collections.Counter(map(repr, await collect(stream)))
    assert counts.pop("KeyError()") == 2
    assert set(counts.values()) == {3}
