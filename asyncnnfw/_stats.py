"""What a session has done so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from asyncnnfw._options import Batching


@dataclass(frozen=True)
class Histogram:
    """How many values fell at or under each bound, and above the bound before it."""

    __module__ = "asyncnnfw"

    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    total: float
    """The sum of the values."""

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    def __repr__(self) -> str:
        return f"<Histogram of {self.count} values with mean {self.mean:.3g}>"


@dataclass(frozen=True)
class _Work:
    completed: int
    batches: int
    """Calls of the engine, those that failed included."""
    mean_batch_size: float
    """In rows, without filler."""
    padding_share: float
    """The part of the engine's input that was padding or filler."""
    batch_size: Histogram
    queue_time: Histogram
    """Seconds from the call of `run` until a worker took the request."""
    compute_time: Histogram
    """Seconds in the engine, for each batch."""


@dataclass(frozen=True)
class DeviceStats(_Work):
    """One device's set-up, and its share of the work."""

    __module__ = "asyncnnfw"

    workers: int
    threads: int
    batching: Batching


@dataclass(frozen=True)
class Stats(_Work):
    """A snapshot of a session. Warm-up and verification are not counted."""

    __module__ = "asyncnnfw"

    failed: int
    expired: int
    """The failed requests that had a DeadlineError."""
    cancelled: int
    rejected: int
    """Calls that got a QueueFullError, and so were never requests."""
    queued: int
    """Requests waiting now, for a worker or for room."""
    devices: Mapping[str, DeviceStats]


Counters = Any  # As Pool.counters returns them: numbers, in nested sequences.


def add(a: Counters, b: Counters) -> Counters:
    return [add(x, y) for x, y in zip(a, b, strict=True)] if isinstance(a, Sequence) else a + b


def snapshot(counters: Counters, setups: Mapping[str, tuple[int, int, Batching]]) -> Stats:
    """`setups` has each device's workers, threads and batching."""
    (failed, expired, cancelled, rejected, queued), devices = counters
    return Stats(
        *_work(reduce(add, devices)),
        failed=failed,
        expired=expired,
        cancelled=cancelled,
        rejected=rejected,
        queued=queued,
        devices={
            name: DeviceStats(*_work(device), *setup)
            for (name, setup), device in zip(setups.items(), devices, strict=True)
        },
    )


def _work(device: Counters) -> tuple[int, int, float, float, Histogram, Histogram, Histogram]:
    completed, elements, padding, sizes, waits, runs = device
    size = _histogram(1, *sizes)
    share = padding / (elements + padding) if padding else 0.0
    times = _histogram(1e-6, *waits), _histogram(1e-6, *runs)
    return completed, size.count, size.mean, share, size, *times


def _histogram(unit: float, counts: Sequence[int], total: float) -> Histogram:
    """See csrc/scheduler/stats.h for the buckets."""
    bounds = [unit * 2**k for k in range(len(counts) - 1)]
    return Histogram((*bounds, math.inf), tuple(counts), total)
