"""What `tune` returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Trial:
    """One set-up, as measured. The figures are NaN if it was dropped before that."""

    __module__ = "asyncnnfw"

    options: dict[str, Any]
    """For `open_session`."""
    requests_per_second: float
    p50: float
    p99: float
    """In seconds, as is `p50`."""
    callers: int
    dropped: str | None
    """Why it cannot win, if so."""


@dataclass(frozen=True)
class Tuning:
    """The trials, in the order that they ran."""

    __module__ = "asyncnnfw"

    trials: tuple[Trial, ...]
    inconclusive: str | None = None
    """If the likeliest rivals were not all raced, says so and what budget would do.

    `best` is then no winner, but only the best of those that were measured.
    """

    @property
    def best(self) -> Trial | None:
        """The fastest trial that was not dropped. None if no set-up met `max_p99`."""
        kept = [trial for trial in self.trials if not trial.dropped]
        return max(kept, key=lambda trial: trial.requests_per_second, default=None)

    @property
    def options(self) -> dict[str, Any] | None:
        """The best trial's options."""
        return self.best.options if self.best else None
