"""A stage's name, timeout and errors, and results that come as they finish."""

import collections
import itertools
import pickle
import threading

import anyio
import pytest
from support.pools import FOREVER, open_slow, quick
from support.streams import Source, collect, nothing_left, number, on_virtual_clock, taking

from asyncnnfw import Branches, DeadlineError, InputError, Stage, pipeline

pytestmark = pytest.mark.anyio


async def test_unordered_results_pass_a_slow_item():
    async def stuck_on_one(n):
        await (anyio.sleep_forever() if n == 1 else anyio.lowlevel.checkpoint())
        return FOREVER if n == 2 else quick(n)

    async with open_slow(batching=False, workers=2) as session:
        both = Branches(n=[Stage(stuck_on_one, concurrency=2), session, number])
        with nothing_left(session):
            async with pipeline(range(400), both, ordered=False) as results:
                numbers = {(await anext(results))["n"] for _ in range(398)}
    assert numbers == set(range(400)) - {1, 2}


async def test_callers_share_unordered_streaming_stages():
    async def tokens(_):
        for n in range(1000):
            yield n

    callers = [("a", None), ("b", None)]
    stages = Stage(tokens, carry=True, concurrency=2), Stage(str, carry=True)
    results = await collect(pipeline(callers, *stages, ordered=False))
    assert {caller for caller, _ in results[:100]} == {"a", "b"}
    for name in "ab":
        assert [int(text) for caller, text in results if caller == name] == list(range(1000))


async def test_by_default_a_stuck_or_endless_stream_holds_up_no_other_and_each_keeps_its_order():
    async def words(caller):
        for n in itertools.count() if caller == "endless" else range(50):
            yield caller, n

    async def sounds(word):
        if word == ("stuck", 1):
            await anyio.sleep_forever()
        for part in range(2):
            for _ in range(3 - word[1] % 3):
                await anyio.lowlevel.checkpoint()
            yield word[0], 2 * word[1] + part

    heard = collections.defaultdict(list)
    with nothing_left():
        async with pipeline(["stuck", "endless", "last"], words, sounds, ordered=False) as results:
            while len(heard["last"]) < 100:
                caller, n = await anext(results)
                heard[caller].append(n)
    assert len(heard["stuck"]) == 2
    assert all(each == list(range(len(each))) for each in heard.values())


async def test_an_error_names_its_stage_and_keeps_the_carried_value():
    async with open_slow() as session:
        stages = Stage(session, carry=True, name="model"), lambda pair: 1 / number(pair[1])
        source = ["no pair", ("junk.png", "junk"), ("zero.png", quick(0))]
        errors = await collect(pipeline(source, *stages, return_exceptions=True))
    assert [(error.carried, *error.__notes__) for error in errors] == [
        (None, "in stage 1 (model), on item 0 of the source"),
        ("junk.png", "in stage 1 (model), on item 1 of the source"),
        ("zero.png", "in stage 2 (<lambda>), on item 2 of the source"),
    ]
    assert pickle.loads(pickle.dumps(errors[1])).carried == "junk.png"


class Particular(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


@pytest.mark.parametrize("make", [lambda: OSError(2, "gone", "a.png"), lambda: Particular(code=3)])
async def test_items_that_share_an_exception_each_have_their_own_value(make):
    async def fail(_):
        raise shared

    shared, stage = make(), Stage(fail, carry=True)
    shared.__cause__ = cause = KeyError()
    errors = await collect(
        pipeline(zip("abc", range(3), strict=True), stage, return_exceptions=True)
    )
    with pytest.raises(type(shared)) as caught:
        await collect(pipeline([("d", 0)], stage))
    assert errors[0] is shared
    for error, name, item in zip([*errors, caught.value], "abcd", [0, 1, 2, 0], strict=True):
        assert (type(error), str(error), error.__cause__) == (type(shared), str(shared), cause)
        assert error.__notes__ == [f"in stage 1 (fail), on item {item} of the source"]
        assert error.carried == name


async def test_an_error_from_a_pipeline_within_a_stage_names_both_stages():
    async def inner(n):
        await collect(pipeline([("in", n)], Stage(lambda n: 1 / n, carry=True, name="divide")))

    stream = pipeline([("out", 0)], Stage(inner, carry=True), return_exceptions=True)
    (error,) = await collect(stream)
    assert [note.split(",")[0] for note in error.__notes__] == [
        "in stage 1 (divide)",
        "in stage 1 (inner)",
    ]
    assert error.carried == "out"


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_timeout_cancels_an_async_stage_and_fails_its_item(streaming):
    async def wait(_):
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    async def stream(item):
        yield await wait(item)

    ended, stage = [], Stage(stream if streaming else wait, timeout=0.001, name="slow")
    with nothing_left():
        errors = await collect(pipeline(range(3), stage, return_exceptions=True))
    assert [type(error) for error in errors] == [DeadlineError] * 3 and len(ended) == 3
    assert "0.001 s" in str(errors[0]) and "(slow)" in errors[0].__notes__[0]


async def test_a_stages_own_timeout_error_comes_as_itself():
    async def fail(_):
        raise TimeoutError("mine")

    with pytest.raises(TimeoutError, match="mine"):
        await collect(pipeline([1], Stage(fail, timeout=1000)))


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_plain_functions_timeout_is_heard_while_it_still_runs(streaming):
    def wait(_):
        assert release.wait(60)
        events.append("returned")

    def stream(item):
        yield wait(item)

    events, release = [], threading.Event()
    stage = Stage(stream if streaming else wait, timeout=0.001)
    with nothing_left():
        async with pipeline([1], stage, return_exceptions=True) as results:
            events.append(type(await anext(results)))
            release.set()
            assert [result async for result in results] == []
    # On a busy machine, a generator's time may run out before its first step.
    assert events == [DeadlineError, "returned"] or (streaming and events == [DeadlineError])


@on_virtual_clock
async def test_a_timeout_counts_a_generators_work_but_not_its_waits():
    async def count(n):
        for i in range(n):
            await anyio.sleep(1)
            yield i

    stream = pipeline([10, 12, 2], Stage(count, timeout=10.5), taking(50), return_exceptions=True)
    results = await collect(stream)
    assert isinstance(results.pop(20), DeadlineError)
    assert results == [*range(10), *range(10), 0, 1]


async def test_a_generator_with_a_timeout_may_wait_for_a_slow_reader_and_be_left():
    async def count(_):
        for i in range(100):
            yield i

    with nothing_left():
        async with pipeline(Source(), Stage(count, timeout=1000)) as results:
            for i in range(10):
                await anyio.wait_all_tasks_blocked()
                assert await anext(results) == i


@pytest.mark.parametrize(
    "option",
    [{"name": 3}, {"timeout": -1}, {"timeout": "1"}, {"priority": 0.5}, {"priority": 1 << 63}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InputError, match=f"{next(iter(option))} must be"):
        Stage(str, **option)
