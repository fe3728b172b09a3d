"""What the tests of streams, sequences and pipelines share."""

import contextlib
import functools
import itertools
import math
import random
import threading

import anyio
import pytest
import trio
import trio.testing

from asyncnnfw._streaming import ends, tasks, workers
from support.pools import quick


class Source:
    """Requests for `open_slow` that carry 0, 1, 2..., unless `special` has another for the place.

    It raises a special that is an exception, and can go on afterwards.
    """

    def __init__(self, length=None, special=None):
        self._numbers = itertools.islice(itertools.count(), length)
        self._special = special or {}
        self.pulled = 0
        self.closed = False

    def __iter__(self):
        return self

    def __next__(self):
        number = next(self._numbers)
        self.pulled += 1
        item = self._special.get(number, quick(number))
        if isinstance(item, Exception):
            raise item
        return item

    def close(self):
        self.closed = True


def number(outputs):
    """Which of a Source's requests this is the result of."""
    return int(-1 - outputs[0].item())


async def collect(stream, into=None):
    into = [] if into is None else into
    async with stream as results:
        async for result in results:
            into.append(result)
    return into


@contextlib.contextmanager
def nothing_left(*sessions):
    """Checks that the block leaves no task, thread or queued request behind."""

    def alive():
        # Trio's own helpers, and the task that drains the completion port, belong to the loop.
        ours = {task.id for task in anyio.get_running_tasks() if task.name != "asyncnnfw"}
        return ours | set(threading.enumerate())

    before = alive()
    yield
    assert alive() <= before
    assert not any(session.stats().queued for session in sessions)


def on_virtual_clock(test):
    """Runs an async test under trio, with a clock that jumps whenever every task is waiting.

    Tasks that are ready at the same moment run in the same order every time.
    """

    @functools.wraps(test)
    def run(**arguments):
        clock = trio.testing.MockClock(autojump_threshold=0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
            patch.setattr("trio._core._run._r", random.Random(0))
            for module in ends, tasks, workers:  # Their slices are of real time.
                patch.setattr(module, "TIME_SLICE", math.inf)
            trio.run(functools.partial(test, **arguments), clock=clock)

    return run


def taking(seconds, varying=0):
    """A stage that passes its item on after so many seconds, give or take a share of them."""
    chance = random.Random(seconds)

    async def stage(item):
        await anyio.sleep(seconds * chance.uniform(1 - varying, 1 + varying))
        return item

    return stage
