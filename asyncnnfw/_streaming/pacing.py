"""Decides when a live pipeline takes its source's newest item.

An item that has entered is never dropped, so it must not enter until it can pass every stage
without waiting. Nor may it enter late, or the slowest stage would stand idle. So the pacer times
the stages, and lets an item in when it should reach each one just as that has a lane free.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from asyncnnfw._streaming.buffers import Signal
from asyncnnfw._streaming.meters import Meter
from asyncnnfw._streaming.sources import Inlet
from asyncnnfw._streaming.tasks import Task

_TICK = 1e-3  # Timers are no finer than this, so items are let in so much early.
_PATIENCE = 1.0  # Seconds for which an item in a stage that has never finished one is expected out.
_IDLE = 0.05  # The share of its time that a stage may lose so that no guess is needed.
_WAIT = 0.25  # The share of the stages' work that an item may wait, where their times vary.


@dataclass
class Station:
    """A stage, or the reader, as the pacer sees it."""

    meter: Meter
    waiting: Callable[[], int]  # How many items are ready for it.
    branches: Sequence[Sequence["Station"]] = ()
    work: float | None = None  # The usual seconds for an item.
    spread: float = 0
    _times: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    _seen: tuple[int, float] = 0, 0

    def learn(self) -> None:
        ended, served = self._seen
        if self.meter.ended > ended:
            self._times.append((self.meter.served - served) / (self.meter.ended - ended))
            self._seen = self.meter.ended, self.meter.served
            self.work = work = statistics.median_low(self._times)
            self.spread = statistics.median_low(abs(time - work) for time in self._times)


class _Arrival(NamedTuple):
    """How an item that entered now would reach a station."""

    ahead: float  # How many items would get there before it, from stages that have them now.
    lead: float  # The seconds that it would take.
    spread: float  # How far off that may be.
    visits: float  # How many items get there for each of the source's.


class _Forecast(NamedTuple):
    load: float  # The seconds of the station that each of the source's items takes up.
    wait: float  # How long the item would wait there.
    spread: float


class Pacer:
    def __init__(
        self, inlet: Inlet, source: Meter, stations: Sequence[Station], changed: Signal
    ) -> None:
        self._inlet, self._stations, self._changed = inlet, stations, changed
        self._source = Station(source, lambda: 0)

    async def run(self, task: Task) -> None:
        while not self._inlet.ended():
            delay = self._delay()
            self._inlet.is_open = delay <= 0
            if self._inlet.is_open:
                self._inlet.ready.notify()
                await task.pause(self._changed)
            else:
                with anyio.move_on_after(min(max(delay, _TICK), _PATIENCE)):
                    await task.pause(self._changed)

    def _delay(self) -> float:
        self._source.learn()
        period = (self._source.work or 0) / self._source.meter.lanes
        forecasts: list[_Forecast] = []
        end = _follow(self._stations, _Arrival(0, _TICK, 0, 1), period, forecasts)
        slowest, allowed = max(forecasts), _WAIT * end.lead
        # A wait that is allowed at the slowest stage is one that every item has. Elsewhere it is
        # rare, and avoiding it would starve the slowest.
        return max(
            each.wait - (min(2 * each.spread, allowed) if each is slowest else allowed)
            for each in forecasts
        )


def _follow(
    stations: Sequence[Station], arrival: _Arrival, period: float, forecasts: list[_Forecast]
) -> _Arrival:
    """Adds a forecast for each station. `period` is the time between the source's items."""
    for station in stations:
        station.learn()
        meter, work = station.meter, station.work
        ahead, lead, spread, visits = arrival
        ahead += station.waiting()
        now = meter.tick()
        spent = [now - began for began in meter.running.values()]
        if station.branches:
            start = arrival._replace(ahead=ahead)
            ends = [_follow(each, start, period, forecasts) for each in station.branches]
            _, lead, spread, _ = max(ends, key=lambda end: end.lead)
        else:
            load = (work or 0) * visits / meter.lanes
            wait = _wait(station, spent, ahead + len(meter.queued), lead)
            spread += station.spread
            forecasts.append(_Forecast(load, wait, spread))
            lead += work or 0
            period = max(period, load)
        # An item that is long overdue may never come out, and must not keep the others out too.
        overdue = _PATIENCE if work is None else 3 * work + _TICK
        ahead += len(meter.queued) + sum(time < overdue for time in spent)
        if (group := min(meter.groups, default=1)) > 1:  # It gives one result for several items.
            lead += (group - 1) * period / visits
        gain = 1 / group if group > 1 else max(meter.given / (meter.ended or math.inf), 1)
        arrival = _Arrival(ahead * gain, lead, spread, visits * gain)
    return arrival


def _wait(station: Station, spent: list[float], queued: float, lead: float) -> float:
    """How long an item would wait at the station, if it came in `lead` seconds after `queued`."""
    work, free = station.work, station.meter.lanes - len(spent)
    if queued < free:
        return 0
    if work is None or lead <= _IDLE * work:
        return math.inf  # Until a lane is really free.
    # A job that has overrun is expected to take as much longer again.
    left = sorted([0.0] * free + [abs(work - time) for time in spent])
    rounds, lane = divmod(int(queued), len(left))
    return left[lane] + rounds * work - lead
