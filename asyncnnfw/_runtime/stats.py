"""What a session has done so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from asyncnnfw._options import Batching


class DeviceSetup(NamedTuple):
    """What was decided for one device at open."""

    workers: int
    threads: int
    batching: Batching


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
    """For each worker, under load."""
    batching: Batching
    wide_batches: int = 0
    """Those that were given more threads than that, because cores were idle."""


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
    crashes: int = 0
    """With isolation="process", the times that a worker process died or had to be killed."""
