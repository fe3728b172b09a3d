from collections.abc import Awaitable, Callable
from typing import Any, Protocol, Self

from asyncnnfw._streaming.buffers import Buffer
from asyncnnfw._streaming.tasks import Task

class _Flow(Protocol):
    buffers: list[Buffer]
    closed: bool
    return_exceptions: bool

async def feed(items: Any, buffer: Buffer, task: Task, live: bool, errors_end: bool) -> None: ...

class Results:
    def __init__(self, flow: _Flow, ordered: bool = True) -> None: ...
    @property
    def dropped(self) -> int: ...
    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> Any: ...

class Steps(Results):
    def __init__(
        self, flow: _Flow, ordered: bool, step: Callable[[Any], Awaitable[object]]
    ) -> None: ...
