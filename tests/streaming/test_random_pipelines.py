"""Random pipelines give what a plain, sequential reading of their stages gives.

Each part of a pipeline is made along with its reading, which is a function from a list to a list.
In those lists, a `Failed` stands for an error.
"""

import collections
import contextlib
import itertools
import random
import threading
from typing import NamedTuple

import anyio
import pytest
from support.pools import open_slow, quick
from support.streams import nothing_left, number

from asyncnnfw import Branches, Stage, merge, pipeline

pytestmark = pytest.mark.anyio
SEEDS = 200


class Failed(NamedTuple):
    stage: int
    item: int


class Planned(Exception):
    pass


class Left(Exception):
    pass


class Part(NamedTuple):
    stages: list
    read: object
    fans_out: bool = False


def for_each(results_of):
    return lambda items: [y for x in items for y in ([x] if type(x) is Failed else results_of(x))]


def in_turn(parts):
    def read(items):
        for part in parts:
            items = part.read(items)
        return items

    stages = [stage for part in parts for stage in part.stages]
    return Part(stages, read, any(part.fans_out for part in parts))


def flattened(value):
    """One number for a dict of the branches' results, which any change of their order changes."""
    return sum(i * ord(letter) for i, letter in enumerate(repr(value))) % 1000


class Maker:
    def __init__(self, seed, session):
        self.random, self.session = random.Random(seed), session
        self.ordered, self.errors = self.chance(0.5), self.chance(0.6)
        self.numbers = itertools.count()
        self.in_branches = set()  # The numbers of those stages.
        self.open = 0  # How many of the sources' and stages' generators have yet to be closed.
        self.lock = threading.Lock()

    def chance(self, share):
        return self.random.random() < share

    @contextlib.contextmanager
    def counted(self):
        with self.lock:
            self.open += 1
        try:
            yield
        finally:
            with self.lock:
                self.open -= 1

    def parts(self, most, depth=0):
        kinds = [self.function, self.function, self.generator, self.model]
        kinds += [self.branches] * (depth < 2) + [self.whole] * (depth == 0)
        return in_turn(
            [self.random.choice(kinds)(depth) for _ in range(self.random.randint(0, most))]
        )

    def rule(self, fan_out):
        """Returns a stage's results for an item, of which the last may be a failure."""
        name, salt = next(self.numbers), self.random.randrange(1000)
        failing = self.errors and self.chance(0.5)

        def results_of(x):
            mixed = (x * 31 + salt) % 997
            values = [
                (mixed + i) % 997 for i in range((0, 1, 1, 2, 6)[mixed % 5] if fan_out else 1)
            ]
            return [*values[:-1], Failed(name, x)] if failing and mixed % 7 == 0 else values

        return results_of

    def staged(self, work):
        """The stage with random options. If it carries, stages around it check the value."""
        options = {"concurrency": self.random.choice([None, 1, 2, 5, 5])}
        options["timeout"] = self.random.choice([None, None, 1000])
        if self.chance(0.7):
            return [Stage(work, **options)]

        async def pack(x):
            return "value", x

        async def unpack(pair):
            assert pair[0] == "value"
            return pair[1]

        return [pack, Stage(work, carry=True, **options), unpack]

    def function(self, _depth):
        results_of = self.rule(fan_out=False)

        def plain(x):
            return given(*results_of(x))

        async def asynchronous(x):
            await dawdle(x)
            return plain(x)

        return Part(self.staged(self.random.choice([plain, asynchronous])), for_each(results_of))

    def generator(self, _depth):
        results_of = self.rule(fan_out=True)

        def plain(x):
            with self.counted():
                yield from map(given, results_of(x))

        async def asynchronous(x):
            with self.counted():
                for value in results_of(x):
                    await dawdle(x + len(repr(value)))
                    yield given(value)

        stages = self.staged(self.random.choice([plain, asynchronous]))
        return Part(stages, for_each(results_of), fans_out=True)

    def model(self, _depth):
        async def request(x):
            return quick(x)

        async def read(outputs):
            return number(outputs)

        return Part([request, *self.staged(self.session), read], list)

    def branches(self, depth):
        first = next(self.numbers)
        parts = {
            name: self.parts(3 - depth, depth + 1) for name in "abc"[: self.random.randint(1, 3)]
        }
        self.in_branches.update(range(first, next(self.numbers)))

        def results_of(x):
            each = {name: part.read([x]) for name, part in parts.items()}
            failures = [y for values in each.values() for y in values if type(y) is Failed]
            if failures:
                return failures[:1]
            return [flattened({k: ys if parts[k].fans_out else ys[0] for k, ys in each.items()})]

        both = Branches(**{name: part.stages for name, part in parts.items()})
        return Part([*self.staged(both), flattened], for_each(results_of))

    def whole(self, _depth):
        size = self.random.choice([1, 2, 5]) if self.ordered else self.random.choice([1, None])

        async def sums(items):
            with self.counted():
                group = []
                async for x in items:
                    await dawdle(x)
                    if len(group := [*group, x]) == size:
                        yield sum(group) % 997
                        group = []
                if group:
                    yield sum(group) % 997

        def read(items):
            results, group = [], []
            for x in items:
                if type(x) is Failed:
                    results.append(x)
                elif len(group := [*group, x]) == size:
                    results.append(sum(group) % 997)
                    group = []
            return results + [sum(group) % 997] * bool(group)

        return Part([Stage(sums, whole=True)], read)

    def source(self, items):
        def plain():
            with self.counted():
                yield from items

        async def asynchronous():
            with self.counted():
                for x in items:
                    await dawdle(x)
                    yield x

        return self.random.choice([plain, asynchronous])()


def given(value):
    if type(value) is Failed:
        raise Planned(value)
    return value


async def dawdle(x):
    for _ in range((0, 0, 1, 7)[x % 4]):
        await anyio.lowlevel.checkpoint()


async def check(seed, session):
    make = Maker(seed, session)
    count, ways = make.random.choice([0, 1, 10, 25]), make.random.choice([1, 1, 2, 3])
    sources = [make.source(range(i, count, ways)) for i in range(ways)]
    live, returning = make.chance(0.25), make.chance(0.6)
    ending = make.random.choice(["end", "end", "end", "raise", "cancel"])
    patience, part = make.random.randrange(30), make.parts(4)
    entered, got, raised, complete = [], [], None, False

    async def enter(x):  # Merging and dropping leave it open which items enter, and when.
        entered.append(x)
        return x

    async def cancel():
        for _ in range(patience * 3):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()

    stream = pipeline(
        merge(*sources) if ways > 1 else sources[0],
        enter,
        *part.stages,
        ordered=make.ordered,
        overflow="drop_oldest" if live else "wait",
        return_exceptions=returning,
    )
    with nothing_left(session):
        async with anyio.create_task_group() as tasks:
            if ending == "cancel":
                tasks.start_soon(cancel)
            try:
                async with stream as results:
                    async for result in results:
                        got.append(result.args[0] if type(result) is Planned else result)
                        await dawdle(len(got) * seed)
                        if ending == "raise" and len(got) > patience:
                            raise Left
                    complete = True
            except Planned as error:
                raised = error.args[0]
            except Left:
                pass
    assert make.open == 0

    for i in range(ways):
        own = [x for x in entered if x % ways == i]
        assert own == (sorted(set(own)) if live else list(range(i, count, ways))[: len(own)])
    if complete:
        assert len(entered) + results.dropped == count
    assert raised is None or not returning
    got += [raised] * (raised is not None)
    wanted = part.read(entered)
    if not returning:  # Of an item's errors in several branches, the quickest is raised.
        got, wanted = (
            ["branch" if type(y) is Failed and y.stage in make.in_branches else y for y in each]
            for each in (got, wanted)
        )
    if make.ordered:
        assert got == (wanted if complete else wanted[: len(got)])
    else:
        assert not collections.Counter(got) - collections.Counter(wanted)
        assert len(got) == len(wanted) or not complete


@pytest.mark.parametrize("first", range(0, SEEDS, 50))
async def test_nothing_is_lost_doubled_or_left(first):
    async with open_slow(workers=2) as session:
        for seed in range(first, first + 50):
            try:
                await check(seed, session)
            except BaseException as error:
                error.add_note(f"with seed {seed}")
                raise
