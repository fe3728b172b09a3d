from collections.abc import AsyncIterable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal

from asyncnnfw._streaming.entering import StreamBlock
from asyncnnfw._streaming.stage import Stage, StageFunction

if TYPE_CHECKING:
    from asyncnnfw._streaming.ends import Results


def pipeline(
    source: Iterable[Any] | AsyncIterable[Any],
    *stages: StageFunction | Stage,
    overflow: Literal["wait", "drop_oldest"] = "wait",
    return_exceptions: bool = False,
) -> AbstractAsyncContextManager["Results"]:
    """Passes items through stages that all run at once, and yields them in order. Use `async with`.

    Args:
        source: The items. Each is copied as it is read, so the source may refill its buffer.
        stages: Each is a session, a sequence, an async function, a plain one, which gets a thread,
            or a `Stage`. A generator function gives none or many items for one.
        overflow: "wait" holds the source back while the stages are busy. "drop_oldest" never does,
            and drops the items that the first stage was too late for.
        return_exceptions: Whether an item's error is yielded in its place, and not raised.
    """
    from asyncnnfw._streaming import streams

    steps = streams.connect(source, stages, overflow, return_exceptions)
    return StreamBlock(steps, "pipeline(source, ...)")


pipeline.__module__ = "asyncnnfw"
