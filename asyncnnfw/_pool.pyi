from collections.abc import Sequence
from typing import TypeAlias

from asyncnnfw._batching.plan import Layout, Plan
from asyncnnfw._calls import Call
from asyncnnfw._engine import Runner
from asyncnnfw._inputs import InputReader, Side

_Histogram: TypeAlias = tuple[list[int], float]
_Device: TypeAlias = tuple[int, int, int, _Histogram, _Histogram, _Histogram]

class Pool:
    successor: Pool | None
    def __init__(
        self,
        reader: InputReader,
        outputs: Side,
        layout: Layout,
        devices: Sequence[tuple[Plan, Sequence[Runner]]],
        *,
        max_queue: int,
        max_queue_bytes: int,
        reject: bool,
        cpus: int,
        source: object,
    ) -> None: ...
    def inherited(self) -> bool: ...
    def check_process(self) -> None: ...
    def submit(self, inputs: object, timeout: float | None, priority: int, copy: bool) -> Call: ...
    def close(self, drain: bool) -> None: ...
    def join(self) -> None: ...
    def counters(self) -> tuple[tuple[int, int, int, int, int], list[_Device]]: ...
