"""The plain values that a generator gives."""

from dataclasses import dataclass
from typing import Literal

from asyncnnfw._runtime.stats import Histogram

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Token:
    __module__ = "asyncnnfw"

    id: int
    text: str
    """What it adds to the text. It is empty while a character or a stop string may be forming."""


@dataclass(frozen=True)
class Generation:
    """All that a stream gave."""

    __module__ = "asyncnnfw"

    text: str
    ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    reused_tokens: int
    """Those of the prompt whose cache came from an earlier stream."""

    @property
    def generated_tokens(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class GeneratorStats:
    """A snapshot of a generator. The trials at open are not counted."""

    __module__ = "asyncnnfw"

    completed: int
    failed: int
    expired: int
    """The failed streams that had a DeadlineError."""
    cancelled: int
    rejected: int
    """Calls that got a QueueFullError, and so were never streams."""
    queued: int
    """Streams without a slot now."""
    running: int
    """Streams with a slot now."""
    prompt_tokens: int
    reused_tokens: int
    """Those of `prompt_tokens` that were not computed."""
    generated_tokens: int
    held_tokens: int
    """In the slots' cache now."""
    reuse_bytes: int
    """Kept now for later prompts that begin like recent ones."""
    batches: int
    """Calls of the engine, for prompts too."""
    mean_batch_size: float
    batch_size: Histogram
    queue_time: Histogram
    """Seconds until a stream first had a slot."""
    compute_time: Histogram
    """Seconds for each call of the engine."""
