from collections.abc import Sequence

from asyncnnfw._runtime.layout import BatchLayout, OutputRule
from asyncnnfw._tensors.dtypes import Array

def device_difference(rule: OutputRule, expected: Array, got: Array) -> str | None: ...

class Batch:
    rows: int
    inputs: list[Array]
    def __init__(
        self,
        layout: BatchLayout,
        requests: Sequence[Sequence[Array]],
        rows: int = 0,
        lengths: Sequence[int] = (),
    ) -> None: ...
    def split(self, outputs: Sequence[Array]) -> list[list[Array]]: ...
