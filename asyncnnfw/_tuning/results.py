from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Trial:
    """One set-up that `tune` measured. Its figures are NaN if it was dropped before that.

    Attributes:
        options: The arguments for `open_session`.
        requests_per_second, callers: The throughput, and how many callers it was measured with.
        p50, p99: The median and the 99th percentile of latency, in seconds.
        dropped: Why it cannot win, or None if it can.
    """

    __module__ = "asyncnnfw"

    options: dict[str, Any]
    requests_per_second: float
    p50: float
    p99: float
    callers: int
    dropped: str | None


@dataclass(frozen=True)
class Tuning:
    """What `tune` found.

    Attributes:
        trials: The set-ups, in the order that they ran.
        inconclusive: If the likeliest rivals were not all raced, this says what budget would do.
            `best` is then no winner, but only the best of those that were measured.
    """

    __module__ = "asyncnnfw"

    trials: tuple[Trial, ...]
    inconclusive: str | None = None

    @property
    def best(self) -> Trial | None:
        """The fastest trial that was not dropped. None if no set-up met `max_p99`."""
        kept = [trial for trial in self.trials if not trial.dropped]
        return max(kept, key=lambda trial: trial.requests_per_second, default=None)

    @property
    def options(self) -> dict[str, Any] | None:
        return self.best.options if self.best else None
