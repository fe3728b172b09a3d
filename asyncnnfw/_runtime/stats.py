from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from asyncnnfw._options import Batching


class DeviceSetup(NamedTuple):
    workers: int
    threads: int
    batching: Batching


@dataclass(frozen=True)
class Histogram:
    """Counts of values in buckets.

    Attributes:
        bounds: The upper end of each bucket, which is included in it.
        counts: How many values fell in each bucket.
        total: The sum of the values.
    """

    __module__ = "asyncnnfw"

    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    total: float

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
    mean_batch_size: float
    padding_share: float
    batch_size: Histogram
    queue_time: Histogram
    compute_time: Histogram


@dataclass(frozen=True)
class DeviceStats(_Work):
    """One device's set-up, and its share of the work.

    Attributes:
        workers, threads: How many workers it has, and the threads of each under load.
        batching: What was decided for it at open.
        wide_batches: The batches that got more threads than that, because cores were idle.
        completed, batches, batch_size, mean_batch_size, padding_share, queue_time, compute_time:
            Its part of the figures in `Stats`.
    """

    __module__ = "asyncnnfw"

    workers: int
    threads: int
    batching: Batching
    wide_batches: int = 0


@dataclass(frozen=True)
class Stats(_Work):
    """A snapshot of a session. Warm-up and verification are not counted.

    Attributes:
        completed, failed, cancelled: How many requests ended in each way.
        expired: The failed requests that had a DeadlineError.
        rejected: The calls that got a QueueFullError, and so were never requests.
        queued: The requests that wait now, for a worker or for room.
        batches: The calls of the engine, including those that failed.
        batch_size, mean_batch_size: The rows in each batch, without filler.
        padding_share: The part of the engine's input that was padding or filler.
        queue_time: The seconds from the call of `run` until a worker took the request.
        compute_time: The seconds that each batch spent in the engine.
        devices: Each device's own figures, by its name.
        crashes: How often a worker process died or had to be killed.
    """

    __module__ = "asyncnnfw"

    failed: int
    expired: int
    cancelled: int
    rejected: int
    queued: int
    devices: Mapping[str, DeviceStats]
    crashes: int = 0
