from collections.abc import Mapping, Sequence

from asyncnnfw._engines.model import Runner
from asyncnnfw._generation.layout import Layout, Method
from asyncnnfw._tensors.dtypes import Array

class Decoder:
    slots: int
    def __init__(
        self, runner: Runner, layout: Layout, slots: int, most_tokens: int, threads: int
    ) -> None: ...
    def close(self) -> None: ...
    def start_over(self, method: Method) -> None: ...
    def step(self, tokens: Mapping[int, Sequence[int]]) -> Array: ...
