"""The public face of pipelines."""

from collections.abc import AsyncIterable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal

from asyncnnfw._streaming.stage import Stage, Work

if TYPE_CHECKING:
    from asyncnnfw._streaming.ends import Results


def pipeline(
    source: Iterable[Any] | AsyncIterable[Any],
    *stages: Work | Stage,
    overflow: Literal["wait", "drop_oldest"] = "wait",
    return_exceptions: bool = False,
) -> AbstractAsyncContextManager["Results"]:
    """Passes the source's items through stages that all run at once, and yields them in order.

    A stage is a session, a sequence, an async function, or a plain one, which gets a thread. A
    generator function gives none or many items for one. With `overflow="drop_oldest"` the source
    never waits, and items that the first stage was too late for are dropped.
    """
    from asyncnnfw._streaming import wiring

    return wiring.connect(source, stages, overflow, return_exceptions)


pipeline.__module__ = "asyncnnfw"
