"""Where a pipeline's time has gone."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class StageStats:
    """One stage's part of a pipeline's statistics.

    Its three times are in seconds, and add up to as long as the stage has been running. If it can
    work on four items at once, a second with one of them is a quarter of a second of work.

    Attributes:
        name: The stage's name.
        items: How many items it has worked on, counting those that failed.
        errors: How many failed in this stage.
        working: The time that it had items to work on. For a model, that includes its queue.
        starved: The time that it waited for an item.
        blocked: The time that it waited for its results to be taken.
    """

    __module__ = "asyncnnfw"

    name: str
    items: int
    errors: int
    working: float
    starved: float
    blocked: float


@dataclass(frozen=True)
class PipelineStats:
    """A snapshot of a pipeline, which prints as a table. Index it by a stage's name or position.

    Attributes:
        stages: A record for each stage. In the place of `Branches` are the stages within it.
        bottleneck: The name of the busiest stage, or else "the source" or "the reader".
        seconds: How long the pipeline has been running.
        dropped: How many of the source's items `overflow="drop_oldest"` has dropped.
    """

    __module__ = "asyncnnfw"

    stages: tuple[StageStats, ...]
    bottleneck: str
    seconds: float
    dropped: int

    def __iter__(self) -> Iterator[StageStats]:
        return iter(self.stages)

    def __len__(self) -> int:
        return len(self.stages)

    def __getitem__(self, key: str | int) -> StageStats:
        if isinstance(key, str):
            return {stage.name: stage for stage in self.stages}[key]
        return self.stages[key]

    def __str__(self) -> str:
        width = max(map(len, ["stage", *(stage.name for stage in self.stages)]))
        row = f"{{:<{width}}}" + " {:>8}" * 5
        lines = [row.format("stage", "items", "errors", "working", "starved", "blocked")]
        for stage in self.stages:
            times = stage.working, stage.starved, stage.blocked
            shares = (f"{time / (self.seconds or 1):.0%}" for time in times)
            mark = "  <- bottleneck" * (stage.name == self.bottleneck)
            lines.append(row.format(stage.name, stage.items, stage.errors, *shares) + mark)
        dropped = f", with {self.dropped} dropped" * bool(self.dropped)
        lines.append(f"In {self.seconds:.2f} s{dropped}, the bottleneck was {self.bottleneck}.")
        return "\n".join(lines)
