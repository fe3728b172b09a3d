"""What `stream` and `pipeline` return, with errors for the usual ways to misuse it."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


class Unentered(AbstractAsyncContextManager[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T], call: str) -> None:
        self._manager, self._call = manager, call

    async def __aenter__(self) -> T:
        return await self._manager.__aenter__()

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._manager.__aexit__(*error)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self._call} must be entered first, so that leaving the block can stop its work:\n"
            f"    async with {self._call} as results:\n"
            "        async for result in results:"
        )

    if not TYPE_CHECKING:  # A type checker should go on refusing these.
        __aiter__ = __anext__ = __iter__ = __enter__ = __exit__ = _refuse


def entered_as(call: str) -> Callable[[Callable[P, AsyncIterator[T]]], Callable[P, Unentered[T]]]:
    """As `asynccontextmanager`. `call` is how a user's code would spell the call."""

    def decorate(function: Callable[P, AsyncIterator[T]]) -> Callable[P, Unentered[T]]:
        manager = asynccontextmanager(function)

        @functools.wraps(function)
        def make(*args: P.args, **options: P.kwargs) -> Unentered[T]:
            return Unentered(manager(*args, **options), call)

        return make

    return decorate
