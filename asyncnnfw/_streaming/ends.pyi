from collections.abc import Awaitable, Callable
from typing import Any, Self

from asyncnnfw._streaming.buffers import Buffer
from asyncnnfw._streaming.flow import Flow
from asyncnnfw._streaming.meters import Meter
from asyncnnfw._streaming.tasks import Task

async def feed(
    items: Any, source: str, buffer: Buffer, task: Task, meter: Meter | None, live: bool
) -> None: ...

class Results:
    def __init__(
        self, flow: Flow, buffer: Buffer, ordered: bool = True, meter: Meter | None = None
    ) -> None: ...
    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> Any: ...

class Steps(Results):
    def __init__(
        self, flow: Flow, buffer: Buffer, ordered: bool, step: Callable[[Any], Awaitable[object]]
    ) -> None: ...
