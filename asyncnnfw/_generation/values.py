from dataclasses import dataclass
from typing import Literal

from asyncnnfw._runtime.stats import Histogram

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Token:
    """A token's `id`, and the `text` that it adds.

    The text is empty while a character or a stop string may be forming.
    """

    __module__ = "asyncnnfw"

    id: int
    text: str


@dataclass(frozen=True)
class Generation:
    """All that a stream gave.

    Attributes:
        text: The answer, without any stop string.
        ids: The tokens that were generated.
        finish_reason: "stop" for an end token or a stop string, or "length" for a limit.
        prompt_tokens: How many tokens the prompt had.
        reused_tokens: How many of those had their cache from an earlier stream.
    """

    __module__ = "asyncnnfw"

    text: str
    ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    reused_tokens: int

    @property
    def generated_tokens(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class GeneratorStats:
    """A snapshot of a generator. The trials at open are not counted.

    Attributes:
        completed, failed, cancelled: How many streams ended in each way.
        expired: The failed streams that had a DeadlineError.
        rejected: The calls that got a QueueFullError, and so were never streams.
        queued, running: The streams that wait for a slot now, and those that have one.
        prompt_tokens, generated_tokens: The totals over all streams.
        reused_tokens: How many of `prompt_tokens` did not have to be computed.
        held_tokens: The tokens in the slots' cache now.
        reuse_bytes: The memory that is kept now for prompts that begin like recent ones.
        batches: The calls of the engine, for prompts too.
        batch_size, mean_batch_size: The streams in each call.
        queue_time: The seconds until a stream first had a slot.
        compute_time: The seconds of each call.
        crashes: How often the worker process died or had to be killed.
    """

    __module__ = "asyncnnfw"

    completed: int
    failed: int
    expired: int
    cancelled: int
    rejected: int
    queued: int
    running: int
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    held_tokens: int
    reuse_bytes: int
    batches: int
    mean_batch_size: float
    batch_size: Histogram
    queue_time: Histogram
    compute_time: Histogram
    crashes: int = 0
