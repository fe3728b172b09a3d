import asyncio
from collections.abc import Coroutine

from starlette.types import ASGIApp

from asyncnnfw.serve._http.connections import Connection
from asyncnnfw.serve._http.reader import Exchange
from asyncnnfw.serve._limits import Limits
from asyncnnfw.serve._repository import Repository

class Dispatcher:
    def __init__(
        self, repository: Repository, limits: Limits, app: ASGIApp, max_busy: int
    ) -> None: ...
    @property
    def tasks(self) -> set[asyncio.Task[None]]: ...
    def answer(self, connection: Connection, exchange: Exchange) -> None: ...
    def start(self, work: Coroutine[object, object, None]) -> None: ...
