"""The life of a stream: leaving, deadlines, slow readers, the queue and closing, on every loop."""

import contextlib
import gc
import pickle
import threading
import time

import anyio
import pytest
from support.decoders import Reference, write_decoder
from support.programs import run_program

from asyncnnfw import (
    ClosedError,
    DeadlineError,
    QueueFullError,
    StateError,
    open_generator,
)

pytestmark = pytest.mark.anyio

BACKLOG = 64


async def until(holds):
    with anyio.fail_after(20):
        while not holds():
            await anyio.sleep(0.002)


async def test_tokens_come_one_by_one_and_add_up_to_the_run(folder):
    async with open_generator(folder) as generator:
        async with generator.stream("hello", max_tokens=100) as stream:
            tokens = [await anext(stream)]
            assert stream.finish_reason is None
            tokens += [token async for token in stream]
        whole = await generator.run("hello", max_tokens=100)
    assert [token.id for token in tokens] == whole.ids == Reference(folder).greedy("hello", 100)
    assert "".join(token.text for token in tokens) == whole.text
    assert stream.finish_reason == whole.finish_reason == "length"
    assert stream.generated_tokens == whole.generated_tokens == 100
    values = whole, tokens[0], generator.stats()
    assert pickle.loads(pickle.dumps(values)) == values


async def test_leaving_or_cancelling_frees_the_slot(endless):
    async with open_generator(endless, max_streams=1) as generator:
        async with generator.stream("a", max_tokens=None) as stream:
            await anext(stream)
            assert generator.stats().running == 1
        assert generator.stats().running == 0
        with pytest.raises(StateError, match="inside the block"):
            await anext(stream)
        with anyio.move_on_after(0.05):
            await generator.run("b", max_tokens=None)
        assert generator.stats().running == 0
        assert (await generator.run("c", max_tokens=5)).ids == Reference(endless).greedy("c", 5)
        await until(lambda: generator.stats().held_tokens == 0)
        assert (generator.stats().cancelled, generator.stats().completed) == (2, 1)


async def test_a_read_that_is_cancelled_loses_no_token(folder):
    ids = []
    async with open_generator(folder) as generator:
        async with generator.stream("abc", max_tokens=200) as stream:
            while not stream.finish_reason:
                with anyio.move_on_after(0.0001):
                    ids += [(await anext(stream)).id]
    assert ids == Reference(folder).greedy("abc", 200)


async def test_a_deadline_ends_a_running_stream_and_a_waiting_one(endless):
    async with (
        open_generator(endless, max_streams=1) as generator,
        anyio.create_task_group() as group,
    ):
        with pytest.raises(DeadlineError):
            await generator.run("a", max_tokens=None, timeout=0.05)
        group.start_soon(lambda: generator.run("b", max_tokens=None))
        await until(lambda: generator.stats().running)
        async with generator.stream("c", timeout=0) as late:
            with pytest.raises(DeadlineError):
                await anext(late)
        assert (generator.stats().expired, generator.stats().failed) == (2, 2)
        group.cancel_scope.cancel()


async def test_a_deadline_needs_no_loop(endless):
    async with open_generator(endless) as generator:
        async with generator.stream([1] * 100_000, timeout=0.05):
            for _ in range(10_000):
                if generator.stats().running:
                    time.sleep(0.002)
            assert generator.stats().expired == 1


async def test_a_slow_reader_holds_up_nobody_and_loses_nothing(folder):
    reference = Reference(folder)
    async with open_generator(folder, max_streams=1, max_reuse_bytes=0) as generator:
        async with generator.stream("slow", max_tokens=200) as slow:
            assert (await generator.run("quick", max_tokens=9)).ids == reference.greedy("quick", 9)
            stats = generator.stats()
            assert (stats.generated_tokens, stats.queued, stats.running) == (BACKLOG + 9, 1, 0)
            assert [token.id async for token in slow] == reference.greedy("slow", 200)
        assert generator.stats().prompt_tokens == len("slowquick")


async def test_a_reader_that_never_has_to_wait_can_be_cancelled(folder):
    async with open_generator(folder) as generator, generator.stream("x", max_tokens=60) as stream:
        await until(lambda: generator.stats().completed)
        with anyio.CancelScope() as scope:
            async for _ in stream:
                scope.cancel()
                time.sleep(0.005)
        assert scope.cancelled_caught and stream.generated_tokens < 10


async def test_streams_that_nobody_reads_count_towards_the_queue(folder):
    opening = open_generator(folder, max_streams=1, max_queue=2, overflow="reject")
    async with opening as generator, contextlib.AsyncExitStack() as unread:
        for count in 1, 2, 3:
            await unread.enter_async_context(generator.stream("x"))
            await until(lambda n=count: generator.stats().generated_tokens == n * BACKLOG)
        with pytest.raises(QueueFullError):
            await generator.run("x")


async def test_higher_priorities_get_a_slot_first_and_a_full_queue_rejects(endless):
    """What each prompt reuses shows which ran before it."""
    reused = {}

    async def run(priority):
        result = await generator.run(
            "x" * {5: 17, 0: 33, -1: 49}[priority], max_tokens=1, priority=priority
        )
        reused[priority] = result.reused_tokens

    async def hold(scope):
        with scope:
            await generator.run([1] * 500_000)

    opening = open_generator(
        endless, max_streams=1, max_queue=3, overflow="reject", share_cache=True
    )
    async with opening as generator, anyio.create_task_group() as group:
        group.start_soon(hold, scope := anyio.CancelScope())
        await until(lambda: generator.stats().running)
        for priority in 0, 5, -1:
            group.start_soon(run, priority)
        await until(lambda: generator.stats().queued == 3)
        with pytest.raises(QueueFullError, match="max_queue=3"):
            await generator.run("x")
        scope.cancel()
    assert reused == {5: 0, 0: 16, -1: 32}
    assert generator.stats().rejected == 1


async def test_streams_wait_for_room_by_default(folder):
    async with open_generator(folder, max_streams=2, max_queue=1) as generator:
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(lambda: generator.run("x", max_tokens=3))
    assert (generator.stats().completed, generator.stats().queue_time.count) == (20, 20)


async def test_a_long_prompt_freezes_neither_a_running_stream_nor_a_new_one(endless):
    async with open_generator(endless) as generator, generator.stream([1] * 500_000):
        result = await generator.run("short", max_tokens=10)
        assert generator.stats().prompt_tokens < 250_000
    assert result.ids == Reference(endless).greedy("short", 10)


async def test_closing_lets_streams_finish_even_unread(folder):
    generator = await open_generator(folder, max_streams=1)
    async with (
        generator.stream("a", max_tokens=150) as a,
        generator.stream("b", max_tokens=99) as b,
    ):
        await generator.aclose()
        assert [len([token async for token in each]) for each in (a, b)] == [150, 99]
    with pytest.raises(ClosedError):
        await generator.run("c")
    assert generator.closed and generator.stats().held_tokens == 0


async def test_closing_abruptly_fails_streams(endless):
    generator = await open_generator(endless, max_streams=1)
    async with generator.stream([1] * 500_000) as a, generator.stream("b") as b:
        await generator.aclose(drain=False)
        for stream in a, b:
            with pytest.raises(ClosedError):
                await anext(stream)


async def test_misuse_says_what_to_write(folder):
    with pytest.raises(TypeError, match="async with"), open_generator(folder):
        pass
    generator = await open_generator(folder)
    with pytest.raises(TypeError, match=r"async with generator\.stream"):
        aiter(generator.stream("x"))
    with pytest.warns(ResourceWarning, match="unclosed Generator"):
        del generator
        gc.collect()


def test_loops_on_several_threads_share_a_generator(folder):
    generator, results = anyio.run(lambda: open_generator(folder)), {}

    def serve(prompt, backend):
        results[prompt] = anyio.run(lambda: generator.run(prompt, max_tokens=90), backend=backend)

    threads = [
        threading.Thread(target=serve, args=(f"loop {i}", backend))
        for i, backend in enumerate(["asyncio", "trio"] * 2)
    ]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    anyio.run(generator.aclose)
    assert len(results) == 4
    assert all(each.ids == Reference(folder).greedy(p, 90) for p, each in results.items())


def test_a_closed_loop_takes_its_streams_with_it_and_exit_waits_for_none(endless):
    program = """
        async def start():
            block = generator.stream([1] * 500_000)
            kept.append((block, await block.__aenter__()))

        kept = []
        loop = asyncio.new_event_loop()
        generator = loop.run_until_complete(asyncnnfw.open_generator(sys.argv[1]))
        loop.run_until_complete(start())
        loop.close()
        print(generator.stats().running, generator.stats().cancelled)
        loop = asyncio.new_event_loop()
        try:
            loop.run_until_complete(anext(kept[0][1]))
        except asyncnnfw.StateError as error:
            print("ended with the event loop" in str(error))
        loop.run_until_complete(start())
        print(generator.stats().running)
    """
    assert run_program(program, endless).split() == ["0", "1", "True", "1"]


def test_a_forked_child_is_told_to_open_its_own(tmp_path):
    program = """
        async def text(generator):
            return (await generator.run("long " * 500, max_tokens=9)).text

        async def own():
            async with asyncnnfw.open_generator(sys.argv[1]) as generator:
                return await text(generator)

        generator = asyncio.run(asyncnnfw.open_generator(sys.argv[1]))
        before = asyncio.run(text(generator))
        if os.fork() == 0:
            try:
                asyncio.run(text(generator))
            except asyncnnfw.StateError as error:
                print("before a fork" in str(error), asyncio.run(own()) == before)
            asyncio.run(generator.aclose())
            sys.exit()
        print(os.wait()[1], asyncio.run(text(generator)) == before)
        asyncio.run(generator.aclose())
    """
    folder = write_decoder(tmp_path, context=4096)
    assert run_program(program, folder).split() == ["True", "True", "0", "True"]
