import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from asyncnnfw._errors import ModelError
from asyncnnfw._runtime import tracing
from asyncnnfw._runtime.jobs import Job, run_job

Loaded = TypeVar("Loaded")
T = TypeVar("T", bound=AbstractAsyncContextManager[Any])


async def load_in_thread(load: Callable[[Job], Loaded], model: object = None) -> Loaded:
    with tracing.span("open", model=name_of(model)):
        try:
            return await run_job(load)
        except (MemoryError, OSError) as error:
            cause = "out of memory" if isinstance(error, MemoryError) else error
            raise ModelError(f"cannot load the model: {cause}") from error


def name_of(model: object) -> str | None:
    """Names a model in spans. It leaves out folders, which may be named after a person."""
    if isinstance(model, str | os.PathLike):
        path = os.fsdecode(model)
        name = path if path.startswith("hf://") else PurePath(path).name
        return name.encode(errors="replace").decode()
    return str(getattr(model, "__name__", type(model).__name__)) if callable(model) else None


class _AsyncOnly:
    _NEEDS_ASYNC_WITH: ClassVar[str]  # The message for a plain `with`.

    if not TYPE_CHECKING:  # A type checker should go on refusing it.

        def __enter__(self):
            if isinstance(self, Opener):
                self.close()
            raise TypeError(self._NEEDS_ASYNC_WITH)

        __exit__ = __enter__


class Closable(_AsyncOnly, ABC):
    @abstractmethod
    async def aclose(self, drain: bool = True) -> None: ...

    @abstractmethod
    def _close(self, drain: bool) -> object:
        """Begins to close, and does not wait."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            await self.aclose()
        else:
            self._close(drain=False)  # Cancellation, Ctrl-C and exit do not wait for a backlog.


class Opener(_AsyncOnly, Coroutine[Any, Any, T]):
    """Await it, or enter it with `async with`."""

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
