from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from asyncnnfw._errors import ModelError
from asyncnnfw._runtime.jobs import Job, run_job

Loaded = TypeVar("Loaded")
T = TypeVar("T", bound=AbstractAsyncContextManager[Any])


async def load_in_thread(load: Callable[[Job], Loaded]) -> Loaded:
    try:
        return await run_job(load)
    except (MemoryError, OSError) as error:
        cause = "out of memory" if isinstance(error, MemoryError) else error
        raise ModelError(f"cannot load the model: {cause}") from error


class Opener(Coroutine[Any, Any, T]):
    _NEEDS_ASYNC_WITH: ClassVar[str]  # The message for a plain `with`.

    def __init__(self, opening: Coroutine[Any, Any, T]) -> None:
        self._opening = opening

    def send(self, value: Any, /) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._opening.__await__()

    async def __aenter__(self) -> T:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *error: Any) -> None:
        await self._opened.__aexit__(*error)

    if not TYPE_CHECKING:

        def __enter__(self):
            self.close()
            raise TypeError(self._NEEDS_ASYNC_WITH)

        __exit__ = __enter__
