"""A generator in a worker process."""

import os
import signal

import pytest
from support.crashes import worker_processes
from support.decoders import Reference

from asyncnnfw import UnsupportedError, open_generator

pytestmark = pytest.mark.asyncio


async def test_it_runs_in_one_worker_process_unless_told_otherwise(folder):
    others = worker_processes()
    for options, isolation, count in ({}, "process", 1), ({"isolation": "thread"}, "thread", 0):
        async with open_generator(folder, **options) as generator:
            assert (generator.isolation, len(worker_processes() - others)) == (isolation, count)
            made = await generator.run("hello", max_tokens=30)
            assert made.ids == Reference(folder).greedy("hello", 30)
    with pytest.raises(UnsupportedError, match="needs a worker process"):
        await open_generator(folder, isolation="thread", max_run_seconds=5)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
async def test_a_stream_goes_on_from_its_cache_when_the_process_is_replaced(folder, blow):
    others, ids = worker_processes(), []
    async with open_generator(folder, max_run_seconds=1) as generator:
        async with generator.stream("hello", max_tokens=200) as tokens:
            ids.append((await anext(tokens)).id)
            (child,) = worker_processes() - others
            os.kill(child, blow)  # Unread, the stream pauses long before its end.
            ids += [token.id async for token in tokens]
        assert child not in worker_processes() and generator.stats().crashes == 1
    assert ids == Reference(folder).greedy("hello", 200)
