import asyncio
from collections.abc import Sequence
from typing import Any, Literal

import trio

from asyncnnfw._generation.constraints import Constraint
from asyncnnfw._generation.decoder import Decoder
from asyncnnfw._generation.settings import StreamSettings
from asyncnnfw._models.folders import PrivateFolder

class Scheduler:
    def __init__(
        self,
        decoder: Decoder,
        *,
        end_tokens: Sequence[int],
        max_streams: int,
        reuse_bytes: int,
        share_cache: bool,
        max_queue: int,
        reject: bool,
        threads: int,
        share_cpus: bool,
        folder: PrivateFolder | None,
    ) -> None: ...
    def inherited(self) -> bool: ...
    def check_process(self) -> None: ...
    def submit(
        self,
        tokens: Sequence[int],
        settings: StreamSettings,
        constraint: Constraint | None,
        max_tokens: int,
        timeout: float | None,
    ) -> Ticket: ...
    def close(self, drain: bool) -> None: ...
    def join(self) -> None: ...
    def counts(self) -> dict[str, Any]: ...

class Ticket:
    @property
    def exhausted(self) -> bool: ...
    @property
    def reused_tokens(self) -> int: ...
    def read(self) -> tuple[int, list[tuple[int, float]]] | None: ...
    def news(self) -> asyncio.Event | trio.Event: ...
    def outcome(self) -> Literal["stop", "length"] | Exception: ...
    def end_token(self) -> int | None: ...
    def seconds(self) -> tuple[float, float, float]: ...
    def leave(self, stopped: bool) -> None: ...
