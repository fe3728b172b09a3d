from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from asyncnnfw._streaming.endpoint import Endpoint
from asyncnnfw._streaming.entering import StreamBlock
from asyncnnfw._streaming.sequence import Sequence
from asyncnnfw._streaming.stage import AnyStage, Branches, Stage, Unwrapped
from asyncnnfw._tensors.outputs import Outputs

if TYPE_CHECKING:
    from asyncnnfw._streaming.layout import PipelineResults

T = TypeVar("T")
Last = TypeVar("Last", bound=AnyStage)
Last_co = TypeVar("Last_co", covariant=True)
Source: TypeAlias = Iterable[Any] | AsyncIterable[Any]
_S: TypeAlias = AnyStage
Overflow: TypeAlias = Literal["wait", "drop_oldest"]


class _EndingIn(Protocol[Last_co]):
    """Tells a type checker what a pipeline gives, from its last stage."""

    @overload
    async def __aenter__(self: "_EndingIn[Endpoint | Sequence]") -> "PipelineResults[Outputs]": ...
    @overload
    async def __aenter__(self: "_EndingIn[Branches]") -> "PipelineResults[dict[str, Any]]": ...
    @overload
    async def __aenter__(
        self: "_EndingIn[Stage[T] | Unwrapped[T]]",
    ) -> "PipelineResults[T]": ...
    @overload
    async def __aenter__(self: "_EndingIn[Callable[[Any], T]]") -> "PipelineResults[T]": ...
    @overload
    async def __aenter__(self) -> "PipelineResults[Any]": ...
    async def __aexit__(self, *error: Any) -> bool | None: ...


class _Options(TypedDict, total=False):
    ordered: bool
    overflow: Overflow
    return_exceptions: Literal[False]


# There is one for each number of stages, because mypy 2.5 crashes on a variadic form with a suffix.
@overload
def pipeline(source: Source, last: Last, /, **options: Unpack[_Options]) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source, a: _S, last: Last, /, **options: Unpack[_Options]
) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source, a: _S, b: _S, last: Last, /, **options: Unpack[_Options]
) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source, a: _S, b: _S, c: _S, last: Last, /, **options: Unpack[_Options]
) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source, a: _S, b: _S, c: _S, d: _S, last: Last, /, **options: Unpack[_Options]
) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source, a: _S, b: _S, c: _S, d: _S, e: _S, last: Last, /, **options: Unpack[_Options]
) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source,
    a: _S,
    b: _S,
    c: _S,
    d: _S,
    e: _S,
    f: _S,
    last: Last,
    /,
    **options: Unpack[_Options],
) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source,
    a: _S,
    b: _S,
    c: _S,
    d: _S,
    e: _S,
    f: _S,
    g: _S,
    last: Last,
    /,
    **options: Unpack[_Options],
) -> _EndingIn[Last]: ...
@overload
def pipeline(
    source: Source,
    *stages: AnyStage,
    ordered: bool = True,
    overflow: Overflow = "wait",
    return_exceptions: bool = False,
) -> AbstractAsyncContextManager["PipelineResults[Any]"]: ...
def pipeline(
    source: Source,
    *stages: Any,
    ordered: bool = True,
    overflow: Overflow = "wait",
    return_exceptions: bool = False,
) -> Any:
    """Passes items through stages that all run at once. Use `async with`.

    It gives an async iterator of the results, whose `stats()` says where the time has gone.

    Args:
        source: The items. Each is copied as it is read, so the source may refill its buffer.
        stages: Each is one of our models, a sequence, `Branches`, an async function, a plain one,
            which gets a thread, or a `Stage`. A generator function gives none or many for one.
        ordered: Whether results keep the source's order. Otherwise they come as they finish.
        overflow: "wait" holds the source back while the stages are busy. "drop_oldest" never does.
            It lets the newest item in when that can pass without waiting, and drops older ones.
        return_exceptions: Whether an item's error is yielded in its place, and not raised.
    """
    from asyncnnfw._streaming import layout

    steps = layout.connect(source, stages, ordered, overflow, return_exceptions)
    return StreamBlock(steps, "pipeline(source, ...)")


pipeline.__module__ = "asyncnnfw"
