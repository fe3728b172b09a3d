"""What a user says of a pipeline's stages."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from inspect import iscoroutinefunction, isgeneratorfunction
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Protocol,
    TypeAlias,
    TypedDict,
    Unpack,
    overload,
    runtime_checkable,
)

from asyncnnfw._options import is_duration, require, whole
from asyncnnfw._runtime.opener import Closable
from asyncnnfw._streaming.endpoint import Endpoint
from asyncnnfw._streaming.sequence import Sequence
from asyncnnfw._tensors.outputs import Outputs

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T", covariant=True)


# Generators, embedders and rerankers are in later layers, so they are known by their methods.
@runtime_checkable
class Generates(Protocol[T]):
    def stream(
        self, prompt: Any, /, *, timeout: float | None, priority: int
    ) -> AbstractAsyncContextManager[AsyncIterator[T]]: ...


@runtime_checkable
class Embeds(Protocol[T]):
    async def embed(self, texts: Any, /, *, timeout: float | None, priority: int) -> T: ...


@runtime_checkable
class Scores(Protocol[T]):
    async def score(
        self, query: Any, passages: Any, /, *, timeout: float | None, priority: int
    ) -> T: ...


Model: TypeAlias = Generates[T] | Embeds[T] | Scores[T]
Unwrapped: TypeAlias = Callable[
    [Any],
    Awaitable[T] | Iterator[T] | AsyncIterator[T] | AbstractAsyncContextManager[AsyncIterator[T]],
]
"""A function whose results are inside what it returns."""
Work: TypeAlias = "Endpoint | Sequence | Model[Any] | Branches | Callable[[Any], Any]"


class _Options(TypedDict, total=False):
    name: str | None
    concurrency: int | None
    timeout: float | None
    priority: int
    whole: bool


@dataclass(frozen=True)
class Stage(Generic[T]):
    """A stage of a pipeline, with its options.

    Attributes:
        function: A session, a sequence, a generator, an embedder, a reranker, `Branches` or a
            function.
        concurrency: How many items it works on at once. The default is one for a function or a
            sequence. Any other model takes enough to fill its batches. With `ordered=False`, an
            async generator function takes 16, each from a different item of the source.
        carry: Whether each item is a pair, (value, input), which becomes (value, result).
        name: What errors, statistics and spans call it. By default, the function's own name.
        timeout: The seconds that it may spend on one item, which then fails with `DeadlineError`.
        priority: That of a model's requests. A higher one goes first.
        whole: Whether the function, an async generator, is called once with an async iterator of
            all the items. It can then group them, and yield what is left at the end.
    """

    __module__ = "asyncnnfw"

    function: Work
    _: KW_ONLY
    concurrency: int | None = None
    carry: bool = False
    name: str | None = None
    timeout: float | None = None
    priority: int = 0
    whole: bool = False

    if TYPE_CHECKING:  # These say what a stage gives. The first that fits counts.

        @overload
        def __init__(
            self: "Stage[Outputs]",
            function: Endpoint | Sequence,
            *,
            carry: Literal[False] = False,
            **options: Unpack[_Options],
        ) -> None: ...
        @overload
        def __init__(
            self,
            function: Model[T] | Unwrapped[T],
            *,
            carry: Literal[False] = False,
            **options: Unpack[_Options],
        ) -> None: ...
        @overload
        def __init__(
            self,
            function: Callable[[Any], T],
            *,
            carry: Literal[False] = False,
            **options: Unpack[_Options],
        ) -> None: ...
        @overload
        def __init__(
            self: "Stage[Any]", function: Work, *, carry: bool = False, **options: Unpack[_Options]
        ) -> None: ...
        def __init__(self, function: Any, **options: Any) -> None: ...

    def __post_init__(self) -> None:
        work, count = self.function, self.concurrency
        ours = isinstance(work, Closable) and isinstance(work, Generates | Embeds | Scores)
        usable = ours or callable(work) or isinstance(work, Endpoint | Sequence | Branches)
        require(usable, "a stage", work, "an open model, a sequence, Branches or a function")
        for option, value in ("carry", self.carry), ("whole", self.whole):
            require(isinstance(value, bool), option, value, "True or False")
        require(isinstance(self.name, str | None), "name", self.name, "a string or None")
        timed = self.timeout is None or is_duration(self.timeout)
        require(timed, "timeout", self.timeout, "seconds or None")
        ranked = hasattr(self.priority, "__index__") and abs(self.priority) < 1 << 63
        require(ranked, "priority", self.priority, "a 64-bit integer")
        if count is not None and whole("concurrency", count) > 1:
            require(not isinstance(work, Sequence), "concurrency", count, "1 for a sequence")
            require(not self.whole, "concurrency", count, "1 with whole=True")
        if self.whole:
            fits = callable(work) and not (isgeneratorfunction(work) or iscoroutinefunction(work))
            require(fits, "a stage with whole=True", work, "an async generator function")
            require(not self.carry, "carry", True, "False with whole=True, which sees the pairs")
            why = "None with whole=True, which is one call for all the items"
            require(self.timeout is None, "timeout", self.timeout, why)


AnyStage: TypeAlias = "Work | Stage[Any]"


def as_stage(stage: AnyStage) -> Stage[Any]:
    return stage if isinstance(stage, Stage) else Stage(stage)


class Branches:
    """A stage that sends each item down all its `branches` at once, and gives a dict by name.

    Each branch is a stage, or a list of stages. One with a generator in it gives a list of all
    that came of the item. An error in any branch takes the place of the whole dict.
    """

    __module__ = "asyncnnfw"

    def __init__(self, /, **branches: "AnyStage | list[Any] | tuple[AnyStage, ...]") -> None:
        require(bool(branches), "Branches", branches, "given a branch, as in Branches(name=stage)")
        self.branches = {
            name: tuple(map(as_stage, each if isinstance(each, list | tuple) else [each]))
            for name, each in branches.items()
        }
        for name, stages in self.branches.items():
            why = "False in a branch, whose results must each belong to one item"
            require(not any(stage.whole for stage in stages), f"whole in {name!r}", True, why)

    def __repr__(self) -> str:
        return f"<Branches {', '.join(self.branches)}>"
