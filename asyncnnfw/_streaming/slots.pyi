from typing import Any, Protocol

from asyncnnfw._streaming.buffers import Buffer, Failure
from asyncnnfw._streaming.meters import Meter
from asyncnnfw._streaming.stage import Stage

class _Fork(Protocol):
    def count(self, change: int) -> None: ...
    def fan_out(self, origin: Origin) -> None: ...
    def gather(self, origin: Origin, value: object) -> None: ...

class Origin:
    position: int
    carried: object
    fork: _Fork | None
    path: tuple[int, ...]
    def __init__(
        self,
        position: int,
        carried: object = None,
        fork: _Fork | None = None,
        path: tuple[int, ...] = (),
    ) -> None: ...

class Slot:
    origin: Origin
    entries: list[object]
    def unpack(self, item: object) -> Any: ...
    def give(self, value: object) -> None: ...
    def fail(self, error: BaseException | Failure) -> None: ...
    def finish(self, late: float = 0) -> None: ...

class Slots(Buffer):
    meter: Meter
    waiting: int
    in_hand: set[int]
    reads_source: bool
    def __init__(
        self, place: str, limit: int, meter: Meter, ordered: bool, carry: bool
    ) -> None: ...
    def begin(self, origin: Origin | int) -> Slot: ...

class SessionSlots(Slots):
    def __init__(self, place: str, meter: Meter, ordered: bool, stage: Stage[Any]) -> None: ...
