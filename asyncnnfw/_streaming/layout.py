"""Lays out a pipeline: a buffer, a meter and tasks for each stage."""

import dataclasses
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio

from asyncnnfw._errors import InputError
from asyncnnfw._options import require
from asyncnnfw._runtime.calls import running_loop
from asyncnnfw._runtime.opener import Closable
from asyncnnfw._streaming import branches
from asyncnnfw._streaming.buffers import Buffer, Signal
from asyncnnfw._streaming.endpoint import Endpoint, served_model
from asyncnnfw._streaming.ends import Results
from asyncnnfw._streaming.flow import Flow
from asyncnnfw._streaming.meters import Meter
from asyncnnfw._streaming.pacing import Pacer, Station
from asyncnnfw._streaming.sequence import Sequence
from asyncnnfw._streaming.slots import SessionSlots, Slots
from asyncnnfw._streaming.sources import Inlet, parts, read_into
from asyncnnfw._streaming.stage import Branches, Embeds, Generates, Stage, as_stage
from asyncnnfw._streaming.stats import PipelineStats, StageStats
from asyncnnfw._streaming.workers import AHEAD, AllItems, EachItem

T = TypeVar("T", covariant=True)

_STREAMS = 16  # How many items a generator's stage takes at once, as its `max_streams` would.
_TEXT_CALLS = 32  # The same for an embedder or a reranker, which fills their batches.
_BRANCH_AHEAD = 2  # Items that wait for each branch.


class _Layout:
    def __init__(self, flow: Flow, source: object, ordered: bool, live: bool) -> None:
        self._flow, self._ordered = flow, ordered
        # Trio's clock may be a virtual one. That of uvloop counts only milliseconds.
        self._clock = None if running_loop() else anyio.current_time
        self.changed = Signal() if live else None
        self.source = self.meter("the source", len(parts(source)) or 1)
        self.reader = self.meter("the reader", 1)
        self.stages: list[Meter] = []

    def meter(self, name: str, lanes: int) -> Meter:
        return Meter(name, lanes, self._clock, self.changed)

    def add(
        self, stage: Stage[Any], number: int, upstream: Buffer, errors_end: bool, prefix: str = ""
    ) -> tuple[Slots, Station]:
        """Adds a stage that takes from `upstream`, and returns the buffer of its results."""
        work = stage.function
        inner: list[list[Station]] = []
        if isinstance(work, Branches):
            slots, inner = self._branches(stage, work, number, upstream, prefix)
        elif isinstance(work, Endpoint):
            self._flow.forward(upstream, slots := self.session(stage, number, prefix))
        elif stage.whole and callable(work):
            meter, place = self._stage_meter(stage, number, prefix, 1)
            slots = Slots(place, AHEAD, meter, True, False)
            self._flow.add(slots, AllItems(work, upstream, slots).run)
        else:
            function, count, lanes = _calls_of(stage)
            in_hand = None
            if not (self._ordered or prefix or stage.concurrency) and _streams(work):
                # Callers share the stage, and each one's values still come out in order.
                count = _STREAMS
                in_hand = upstream.in_hand if isinstance(upstream, Slots) else None
            meter, place = self._stage_meter(stage, number, prefix, lanes)
            slots = Slots(place, 2 * count, meter, self._ordered, stage.carry)
            # A model keeps its own time, and can say where a request was when that ran out.
            how = (_is_async(work), stage.timeout) if callable(work) else (True, None)
            self._flow.add(slots, EachItem(function, *how, upstream, slots, in_hand).run, count)
        slots.errors_end = errors_end
        return slots, Station(slots.meter, _waiting_in(upstream), inner)

    def session(self, stage: Stage[Any], number: int, prefix: str = "") -> SessionSlots:
        assert isinstance(stage.function, Endpoint)
        workers = served_model(stage.function).workers
        lanes = min(workers, stage.concurrency or workers)
        meter, place = self._stage_meter(stage, number, prefix, lanes)
        return SessionSlots(place, meter, self._ordered, stage)

    def _stage_meter(
        self, stage: Stage[Any], number: int, prefix: str, lanes: int
    ) -> tuple[Meter, str]:
        work, taken = stage.function, {meter.name for meter in self.stages}
        own = _name_of(work) if callable(work) else type(work).__name__.lower()
        # A prefix that ends in a dot is that of a branch of several stages.
        name = base = stage.name or (prefix + own if prefix[-1:] in ("", ".") else prefix)
        copies = 1
        while name in taken:
            name = f"{base} {(copies := copies + 1)}"
        self.stages.append(meter := self.meter(name, lanes))
        return meter, f"stage {number} ({name})"

    def _branches(
        self, stage: Stage[Any], work: Branches, number: int, upstream: Buffer, prefix: str
    ) -> tuple[Slots, list[list[Station]]]:
        heads, inner, room = {}, [], 0
        prefix = stage.name or prefix.removesuffix(".")
        for name, stages in work.branches.items():
            self._flow.hold(tail := Buffer(name, _BRANCH_AHEAD))
            tail.writers = 1
            heads[name] = tail, not (stages and isinstance(stages[0].function, Endpoint))
            own = f"{prefix}." * bool(prefix) + name + "." * (len(stages) > 1)
            stations, held = [], tail.limit
            for each in stages:
                timeout = stage.timeout if each.timeout is None else each.timeout
                priority = each.priority or stage.priority
                each = dataclasses.replace(each, timeout=timeout, priority=priority)
                # It goes on after an error, since the other branches' items must still come out.
                tail, station = self.add(each, number, tail, False, own)
                stations.append(station)
                held += tail.limit
            self._flow.run(functools.partial(branches.join, tail))
            inner.append(stations)
            room = max(room, held)
        room = stage.concurrency or room
        name = stage.name or "branches"
        meter = self.meter(name, room)
        slots = Slots(f"stage {number} ({name})", room, meter, self._ordered, stage.carry)
        errors_end = not self._flow.return_exceptions
        self._flow.add(slots, functools.partial(branches.split, upstream, slots, heads, errors_end))
        return slots, inner


class PipelineResults(Results, Generic[T]):
    """The results of a pipeline. A cancelled wait for one loses nothing."""

    def __init__(self, flow: Flow, last: Buffer, layout: _Layout, inlet: Inlet | None) -> None:
        super().__init__(flow, last, meter=layout.reader)
        self._layout, self._inlet = layout, inlet

    @property
    def dropped(self) -> int:
        """How many of the source's items `overflow="drop_oldest"` has dropped so far."""
        return self._inlet.dropped if self._inlet else 0

    def stats(self) -> PipelineStats:
        """Says where each stage's time has gone so far. It works after the block too."""
        source, stages, reader = self._layout.source, self._layout.stages, self._layout.reader
        for meter in source, *stages, reader:
            meter.tick()
        busy = {meter.name: meter.working for meter in (*stages, reader)}
        # A live source is always being waited for, but is not what is slow if its items are lost.
        busy[source.name] = source.working * (1 - self.dropped / (source.ended or 1))
        return PipelineStats(
            tuple(
                StageStats(m.name, m.items, m.errors, m.working, m.starved, m.blocked)
                for m in stages
            ),
            max(busy, key=busy.__getitem__),
            max(m.working + m.starved + m.blocked for m in (*stages, reader)),
            self.dropped,
        )

    if TYPE_CHECKING:

        async def __anext__(self) -> T: ...


async def connect(
    source: object, given: Iterable[Any], ordered: bool, overflow: str, return_exceptions: bool
) -> AsyncIterator[PipelineResults[Any]]:
    require(overflow in ("wait", "drop_oldest"), "overflow", overflow, "'wait' or 'drop_oldest'")
    require(isinstance(ordered, bool), "ordered", ordered, "True or False")
    stages = list(enumerate(map(as_stage, given), 1))
    flow = Flow(return_exceptions)
    layout = _Layout(flow, source, ordered, overflow == "drop_oldest")
    last: Buffer
    if stages and not layout.changed and isinstance(stages[0][1].function, Endpoint):
        # Submitting copies each item, so the source needs no buffer of its own.
        inlet, last = None, layout.session(stages.pop(0)[1], 1)
        last.reads_source = True
        read_into(flow, source, last, layout.source)
    else:
        last = inlet = Inlet(flow, source, layout.source, layout.changed)
    stations = []
    for number, stage in stages:
        last, station = layout.add(stage, number, last, not return_exceptions)
        stations.append(station)
    if inlet and layout.changed:
        stations.append(Station(layout.reader, _waiting_in(last)))
        flow.run(Pacer(inlet, layout.source, stations, layout.changed).run)
    async with flow:
        try:
            yield PipelineResults(flow, last, layout, inlet)
        finally:
            layout.source.stop()
            layout.reader.stop()


def _calls_of(stage: Stage[Any]) -> tuple[Callable[[Any], Any], int, int]:
    """The function for each item, how many calls of it overlap, and how many really run at once."""
    work: Any = stage.function
    count = stage.concurrency
    options: dict[str, Any] = {"timeout": stage.timeout, "priority": stage.priority}
    if callable(work):
        return work, count or 1, count or 1
    if isinstance(work, Sequence):
        return functools.partial(work.run, **options), 1, 1
    if isinstance(work, Generates):
        return functools.partial(work.stream, **options), count or _STREAMS, 1

    async def embed(texts: Any) -> Any:
        if isinstance(texts, str):
            return (await work.embed([texts], **options))[0]
        return await work.embed(texts, **options)

    async def score(pair: Any) -> Any:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            got = type(pair).__name__
            raise InputError(f"a reranker's stage needs a pair, (query, passages), got {got}")
        return await work.score(*pair, **options)

    count = count or _TEXT_CALLS
    workers = sum(device.workers for device in work.stats().devices.values())
    return embed if isinstance(work, Embeds) else score, count, min(count, workers)


def _is_async(function: Callable[[Any], Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )


def _streams(work: object) -> bool:
    """Whether it is a generator, its `stream`, or an async generator function."""
    work = _without_partials(work)
    if not callable(work):
        return isinstance(work, Generates)
    owner = getattr(work, "__self__", None)
    if isinstance(owner, Closable) and isinstance(owner, Generates) and work == owner.stream:
        return True
    return any(map(inspect.isasyncgenfunction, (work, type(work).__call__)))


def _name_of(function: object) -> str:
    function = _without_partials(function)
    return str(getattr(function, "__name__", type(function).__name__))


def _without_partials(function: object) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _waiting_in(buffer: Buffer) -> Callable[[], int]:
    if isinstance(buffer, Slots):
        return lambda: buffer.waiting
    return buffer.entries.__len__  # An inlet has none, since its items have not entered.
