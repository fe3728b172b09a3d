"""Gives the context managers of streams an error for the usual ways to misuse them."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

T = TypeVar("T")


class StreamBlock(AbstractAsyncContextManager[T]):
    """Runs `steps` as `asynccontextmanager` does. `call` is how a user's code spells the call."""

    def __init__(self, steps: AsyncIterator[T], call: str) -> None:
        self._manager, self._call = asynccontextmanager(lambda: steps)(), call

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
