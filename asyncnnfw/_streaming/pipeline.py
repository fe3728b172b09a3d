"""The public face of pipelines."""

from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from asyncnnfw._options import require, whole
from asyncnnfw._session import Session
from asyncnnfw._streaming.sequence import Sequence

if TYPE_CHECKING:
    from asyncnnfw._ends import Results

Work: TypeAlias = Session | Sequence | Callable[[Any], Any]


@dataclass(frozen=True)
class Stage:
    """A stage that works on up to `concurrency` items at once, and still keeps their order.

    The default is one item, except for a session, which takes enough to fill its batches.
    """

    __module__ = "asyncnnfw"

    function: Work
    _: KW_ONLY
    concurrency: int | None = None

    def __post_init__(self) -> None:
        usable = isinstance(self.function, Session | Sequence) or callable(self.function)
        require(usable, "a stage", self.function, "an open session, a sequence or a function")
        if self.concurrency is not None:
            whole("concurrency", self.concurrency)
            in_turn = self.concurrency == 1 or not isinstance(self.function, Sequence)
            require(in_turn, "concurrency", self.concurrency, "1 for a sequence")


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
    from asyncnnfw._streaming import build

    return build.pipeline(source, stages, overflow, return_exceptions)


pipeline.__module__ = "asyncnnfw"
