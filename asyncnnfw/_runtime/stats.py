import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from asyncnnfw._options import Batching, require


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
        ranges: The least and the greatest value in each bucket, or None for an empty one.
    """

    __module__ = "asyncnnfw"

    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    total: float
    ranges: tuple[tuple[float, float] | None, ...] = ()

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    def quantile(self, q: float) -> float:
        """Estimates the value that the share `q` of the values do not exceed, or 0 with no values.

        The estimate lies in the same bucket as the true value. It is exact for 0 and 1, and where
        that bucket's values are all the same.
        """
        require(isinstance(q, Real) and 0 <= q <= 1, "q", q, "a number from 0 to 1, such as 0.99")
        before = max(math.ceil(round(q * self.count, 6)) - 1, 0)  # So many values come first.
        for k, count in enumerate(self.counts):
            if before < count:
                least, most = self._range(k)
                share = before / (count - 1) if count > 1 else 1
                return least * (1 - share) + most * share if least < most else most
            before -= count
        return 0.0

    def __repr__(self) -> str:
        return f"<Histogram of {self.count} values with mean {self.mean:.3g}>"

    def _range(self, k: int) -> tuple[float, float]:
        if self.ranges and (known := self.ranges[k]):
            return known
        below = self.bounds[k - 1] if k else 0.0
        return below, self.bounds[k] if self.bounds[k] < math.inf else below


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
