"""`tune` and its results. The race itself is in _race.py, which is slow to import."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncnnfw._source import ModelLike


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

    @property
    def best(self) -> Trial | None:
        """The fastest trial that was not dropped. None if no set-up met `max_p99`."""
        kept = [trial for trial in self.trials if not trial.dropped]
        return max(kept, key=lambda trial: trial.requests_per_second, default=None)

    @property
    def options(self) -> dict[str, Any] | None:
        """The best trial's options."""
        return self.best.options if self.best else None


async def tune(
    model: "ModelLike",
    *,
    budget: float = 10.0,
    max_p99: float | None = None,
    examples: Sequence[object] | None = None,
    callers: int = 128,
    **options: Any,
) -> Tuning:
    """Races engines, devices, worker and thread splits and batch sizes on this machine.

    It takes about `budget` seconds, with `callers` closed-loop callers, or as many fewer as keep
    the 99th percentile of latency under `max_p99` seconds. `examples` are the requests to send,
    and to verify batching with. Any other option is for `open_session`, and is not raced.
    """
    from asyncnnfw._race import Race

    return await Race(model, budget, max_p99, examples, callers, options).run()
