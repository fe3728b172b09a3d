from dataclasses import dataclass, field
from typing import Any, Literal

from asyncnnfw._runtime.stats import Histogram

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool.

    Attributes:
        id: What the tool's answer gives as its "tool_call_id".
        name: The name of one of the tools.
        arguments: They fit the tool's schema if the tool was required or named.
    """

    __module__ = "asyncnnfw"

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any penalty, bias, schema or temperature.

    Attributes:
        id, bytes: The token, and its part of the text's UTF-8.
        value: The natural logarithm of its probability.
        top: The same for the likeliest tokens in its place.
    """

    __module__ = "asyncnnfw"

    id: int
    bytes: bytes
    value: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Token:
    """A token, and what it adds to the reply.

    Attributes:
        id: Its place in the vocabulary.
        text, reasoning: What it adds to the answer, and to the reasoning. Both are empty while a
            character, a stop string or a call may be forming.
        tool_calls: The calls that it completes.
        logprob: It is there if the stream asked for `logprobs`.
    """

    __module__ = "asyncnnfw"

    id: int
    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprob: Logprob | None = None


@dataclass(frozen=True)
class GenerationTiming:
    """Where a stream's time went, in seconds.

    Attributes:
        queued: How long it waited for a slot.
        first_token, total: From the call until its first token was computed, and until its end.
    """

    __module__ = "asyncnnfw"

    queued: float
    first_token: float
    total: float


@dataclass(frozen=True)
class Generation:
    """All that a stream gave.

    Attributes:
        text: The answer, without reasoning, calls or any stop string.
        ids: The tokens that were generated.
        finish_reason: "length" for a limit, "tool_calls" if it called tools, or else "stop".
        prompt_tokens: How many tokens the prompt had.
        reused_tokens: How many of those had their cache from an earlier stream.
        reasoning: What the model wrote to itself before it answered a chat.
        tool_calls: The calls that it made.
        logprobs: One for each of `ids`, if they were asked for.
        timing: Where its time went.
    """

    __module__ = "asyncnnfw"

    text: str
    ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    reused_tokens: int
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    timing: GenerationTiming | None = field(default=None, compare=False)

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
